"""A reader's input (`SourceFiles`) and output (`RecordBatch`), and sharding for writers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stillhouse.artifacts.dataset import Split
from stillhouse.config.data import ReadOptions
from stillhouse.data.codec.split_names import infer_split

# Readers of encoded images end a batch at whichever limit they reach first.
MAX_BATCH_RECORDS = 2048
MAX_BATCH_BYTES = 2**25


class OriginalImage(NamedTuple):
    """A readable image as the source stores it."""

    content: bytes | np.ndarray  # an encoded file, or uint8 (H, W, C) pixels
    shape: tuple[int, ...]  # (H, W, C)


@dataclass(frozen=True, eq=False)
class RecordBatch:
    """N records of one file and one split, as columns, with the labels as the file stores them.

    Attributes:
        path: The file or directory that the records come from.
        split: The canonical split name, or None if the source does not specify one.
        images: An array of N images, or a list of N encoded images, arrays or read errors.
        labels: N numbers or N strings. `resolve_labels` converts them to class indices.
        ids: N strings that identify the images.
        soft_labels: N×classes float32 probabilities.
        label_names: N class names, where the file stores one with each numeric label.
        digests: N uint64 hashes of the pixels before resizing.
        thumbnails: N grayscale thumbnails of the images before resizing.
        originals: N `OriginalImage`s, if the consumer requested them.
        files: N relative paths, where each image is a file of its own.
        classes: The class names, if the source declares them.
        label_offset: The label of the first class by the format's convention: 0 or 1.
        start_index: The index of the first record within `path`.
    """

    path: Path
    split: str | None
    images: Any
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None
    soft_labels: np.ndarray | None = None
    label_names: np.ndarray | None = None
    digests: np.ndarray | None = None
    thumbnails: np.ndarray | None = None
    files: np.ndarray | None = None
    classes: list[str] | None = None
    label_offset: int = 0
    start_index: int = 0
    originals: list[OriginalImage] | None = None

    def __len__(self) -> int:
        return len(self.images)

    def get_array_columns(self) -> dict[str, np.ndarray]:
        """Return the fields that hold a numpy array, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def take(self, indices: np.ndarray) -> RecordBatch:
        """Return a batch of the records at the integer `indices`."""
        columns: dict[str, Any] = {
            name: column[indices] for name, column in self.get_array_columns().items()
        }
        if isinstance(self.images, list):
            columns["images"] = [self.images[index] for index in indices]
        return replace(self, **columns)


@dataclass(frozen=True)
class SourceFiles:
    """The files of one format under a directory, and the options for reading them.

    Attributes:
        root: The directory that the paths are relative to.
        relative_paths: The files of the format, sorted.
        other_paths: The files that belong to no format, such as label tables.
        options: The user's read options.
        read_labels: If False, image files are read as unlabelled, whatever their layout.
        max_sample_bytes: If the image files total more than this, only every n-th one is read.
        notes: Messages that the reader appends to say how it interpreted the files.
    """

    root: Path
    relative_paths: list[str]
    other_paths: list[str] = field(default_factory=list)
    options: ReadOptions = field(default_factory=ReadOptions)
    read_labels: bool = True
    max_sample_bytes: int | None = None
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[Path, str | None]]:
        """Yield each file's path, and the split inferred from its relative path."""
        for relative_path in self.relative_paths:
            yield self.root / relative_path, infer_split(relative_path)


def to_object_array(values: Any) -> np.ndarray:
    """Return `values` with dtype object, so that strings are not padded to a common length."""
    return np.array(values, dtype=object)


def make_default_ids(split_name: str, start: int, count: int) -> list[str]:
    """Return ids such as "train-0" for `count` images that have none, numbered from `start`."""
    return [f"{split_name}-{index}" for index in range(start, start + count)]


def iter_shards(split: Split, shard_bytes: int) -> Iterator[tuple[str, Split]]:
    """Yield a name such as "00000-of-00008" and a shard of about `shard_bytes` of pixels."""
    shard_count = min(len(split), math.ceil(split.images.nbytes / shard_bytes))
    for shard_index in range(shard_count):
        start = len(split) * shard_index // shard_count
        stop = len(split) * (shard_index + 1) // shard_count
        yield f"{shard_index:05}-of-{shard_count:05}", split.take(slice(start, stop))
