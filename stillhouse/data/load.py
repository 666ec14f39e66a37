"""`stillhouse.load`: any supported source as one `Dataset`."""

import os
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.artifacts.sharded_array import ShardedImageArray
from stillhouse.config.base import MAX_IMAGE_SIDE
from stillhouse.config.data import FitMode, ReadOptions, UnreadablePolicy
from stillhouse.data.preprocessing import DecodeOptions, ImageSize, ImageStatistics
from stillhouse.data.reader import build_read_options, open_source
from stillhouse.utils.errors import StillhouseError


class LoadResult(NamedTuple):
    dataset: Dataset
    statistics: ImageStatistics


def load(
    source: str | os.PathLike[str],
    *,
    size: ImageSize = None,
    fit: FitMode = "crop",
    channels: int | None = None,
    unreadable: UnreadablePolicy = "fail",
    digests: bool = False,
    table: str | None = None,
    column: str | int | None = None,
    pattern: str | None = None,
    depth: int | None = None,
) -> Dataset:
    """Read a file, directory, archive or URL in any supported format into memory.

    Args:
        size: A side or (height, width) resizes each image as it is decoded. None keeps the
            images' size, which must be the same for all. "auto" keeps a common size of at most
            64, and otherwise resizes to 32×32.
        fit: "crop" scales the short side and crops the centre; "resize" stretches.
        channels: 1 or 3 converts to grayscale or RGB. By default, one RGB image makes all RGB.
        unreadable: "skip" lists corrupt images in `Dataset.unreadable` instead of raising.
        digests: Also hash each image before it is resized, into `Split.digests`.
        table: The label table's path within the source, or "none" to use no table.
        column: The label column of that table.
        pattern: A regular expression whose group captures the label in each file name.
        depth: The number of bits in use, in files of 16 bits or more that do not state it.

    Raises:
        StillhouseError: If an argument is invalid, or the source is unreadable or ambiguous.
    """
    _check_choice("fit", fit, get_args(FitMode))
    _check_choice("channels", channels, (None, 1, 3))
    _check_choice("unreadable", unreadable, get_args(UnreadablePolicy))
    read_options = build_read_options(table=table, column=column, pattern=pattern, depth=depth)
    decode_options = DecodeOptions(_parse_size(size), fit, channels, compute_digests=digests)
    return load_source(source, decode_options, read_options, unreadable=unreadable).dataset


def load_source(
    source: str | os.PathLike[str],
    decode_options: DecodeOptions,
    read_options: ReadOptions,
    *,
    unreadable: UnreadablePolicy = "fail",
    read_labels: bool = True,
    max_sample_bytes: int | None = None,
    offload_directory: Path | None = None,
) -> LoadResult:
    """Collect all batches of a source into a dataset. See `open_source` for the other arguments.

    Args:
        offload_directory: An empty directory for the pixels, which are then not kept in memory.
            Each split's `images` is a `ShardedImageArray` of files there.
    """
    image_batches: list[Any] = []
    with open_source(
        source,
        decode_options,
        read_options,
        unreadable=unreadable,
        read_labels=read_labels,
        max_sample_bytes=max_sample_bytes,
        is_streaming=offload_directory is not None,
    ) as reader:
        for batch in reader.iter_batches():
            if offload_directory is None:
                image_batches.append(batch.images)
            else:
                shard_path = offload_directory / f"{len(image_batches)}.npy"
                image_batches.append(ShardedImageArray.from_array(batch.images, shard_path))
        metadata = reader.resolve_metadata()

    channels = max(images.shape[3] for images in image_batches)
    splits = {}
    for split_name, split in metadata.splits.items():
        split_batches = [image_batches[index] for index in split.batch_indices]
        splits[split_name] = Split(
            images=_concatenate_image_batches(split_batches, channels),
            labels=split.labels,
            ids=split.ids,
            soft_labels=split.soft_labels,
            digests=split.digests,
            files=split.files,
            thumbnails=split.thumbnails,
        )
    dataset = Dataset(
        metadata.classes, splits, metadata.format, metadata.unreadable, metadata.notes
    )
    return LoadResult(dataset, reader.statistics)


def _check_choice(parameter_name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise StillhouseError(
            f"{parameter_name} is {value!r}. Use {' or '.join(map(repr, choices))}.",
            reason="invalid_argument",
        )


def _parse_size(size: Any) -> ImageSize:
    if size is None or size == "auto":
        return size
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    are_valid = all(
        isinstance(side, int | np.integer) and 0 < side <= MAX_IMAGE_SIDE for side in sides
    )
    if len(sides) != 2 or not are_valid:
        raise StillhouseError(
            f"size is {size!r}. Use 'auto', a side, or a height and a width, "
            f"from 1 to {MAX_IMAGE_SIDE}.",
            reason="invalid_argument",
        )
    return int(sides[0]), int(sides[1])


def _concatenate_image_batches(image_batches: list[Any], channels: int) -> Any:
    """Concatenate sharded arrays, or arrays into one contiguous, writable (N, H, W, channels)."""
    first_batch = image_batches[0]
    if isinstance(first_batch, ShardedImageArray):
        return ShardedImageArray.concatenate(image_batches)
    if len(image_batches) == 1 and first_batch.shape[3] == channels:
        return np.require(first_batch, requirements=["C", "W"])  # copies only if necessary

    # Broadcasting converts grayscale batches to RGB.
    blocks = [np.broadcast_to(images, (*images.shape[:3], channels)) for images in image_batches]
    image_count = sum(len(block) for block in blocks)
    output = np.empty((image_count, *blocks[0].shape[1:]), np.uint8)
    return np.concatenate(blocks, out=output)
