"""Selecting a preset and a stored image shape from a sample of a source's images."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from stillhouse.config import editing
from stillhouse.config.data import ReadOptions, is_descriptor
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.inspection import collect_notes, describe_shape_outliers
from stillhouse.data.load import LoadResult, load_source
from stillhouse.data.locate import SourceUnavailableError
from stillhouse.data.preprocessing import AUTO_FALLBACK_SIZE, AUTO_MAX_SIDE, DecodeOptions
from stillhouse.data.sources.credentials import resolve_url_reference
from stillhouse.data.sources.descriptor import load_source_spec
from stillhouse.data.sources.mirrors import download_from_mirrors
from stillhouse.utils.errors import StillhouseError

MAX_PHOTO_SIDE = 192  # the largest height and width at which photographs are stored
MAX_SAMPLE_BYTES = 2**28  # of image files; a larger source is sampled evenly
MAX_IGNORED_COLOR_FRACTION = 0.1  # with more colour images than this, all are stored in colour

_REQUESTED_REASON = "as requested"


class PresetSelection(NamedTuple):
    preset: str
    shape_params: dict[str, Any]  # `data.size` and `data.channels`, if the images were read
    messages: list[str]


def select_preset(
    source: str, requested_preset: str | None, read_options: ReadOptions
) -> PresetSelection:
    """Select `digits` for small grayscale images and `photos` otherwise, unless one is requested.

    An unavailable source is not an error, because it may be there by the first run.
    """
    try:
        sample = _load_sample(source, read_options)
    except SourceUnavailableError as error:
        preset = requested_preset or "photos"
        reason = _REQUESTED_REASON if requested_preset else "because the images are unknown"
        messages = [f"Could not inspect the images: {error}", _describe_preset(preset, reason)]
        return PresetSelection(preset, {}, messages)
    if sample is None:
        return PresetSelection(requested_preset or "digits", {}, [])

    height, width, channels = _estimate_typical_shape(sample.statistics.shape_counts)
    color_mode = "colour" if channels == 3 else "grayscale"
    is_small = max(height, width) <= AUTO_MAX_SIDE
    if requested_preset:
        preset = requested_preset
        reason = _REQUESTED_REASON
    else:
        preset = "digits" if is_small and channels == 1 else "photos"
        reason = f"because the images are {color_mode} and about {height}×{width}"

    if preset == "photos":
        height = min(height, MAX_PHOTO_SIDE)
        width = min(width, MAX_PHOTO_SIDE)
    elif not is_small:
        height, width = AUTO_FALLBACK_SIZE
    # Parsed from text, so that params.yaml gets the list on one line.
    size = height if height == width else editing.load_yaml(f"[{height}, {width}]")
    summary = (
        f"{_describe_preset(preset, reason)} "
        f"Images will be stored at {height}×{width}, in {color_mode}."
    )
    shape_params = {"size": size, "channels": channels}
    return PresetSelection(preset, shape_params, [*_describe_sample(sample), summary])


def _load_sample(source: str, read_options: ReadOptions) -> LoadResult | None:
    """Read a sample of the images, or return None for a built-in dataset."""
    with TemporaryDirectory(prefix="stillhouse-") as temp_directory:
        if is_descriptor(source):
            descriptor_path = Path(source)
            if not descriptor_path.exists():  # one of the template's descriptors
                return None
            spec = load_source_spec(descriptor_path)
            if spec.built_in:
                return None
            if spec.url:
                source = resolve_url_reference(spec.url)
            else:
                source = _download_files(descriptor_path, Path(temp_directory, "files"))
        # Only the original shapes and the digests are used, so the decoded size is minimal.
        decode_options = DecodeOptions(size=(8, 8), fit="resize", compute_digests=True)
        return load_source(
            source,
            decode_options,
            read_options,
            unreadable="skip",
            max_sample_bytes=MAX_SAMPLE_BYTES,
        )


def _download_files(descriptor_path: Path, output_directory: Path) -> str:
    """Download a descriptor's files, and return the only file or else their directory."""
    try:
        download_from_mirrors(descriptor_path, output_directory)
    except StillhouseError as error:
        raise SourceUnavailableError(str(error), reason=error.reason) from None
    files = list(output_directory.glob("*"))
    return str(files[0] if len(files) == 1 else output_directory)


def _estimate_typical_shape(shape_counts: Counter[tuple[int, ...]]) -> tuple[int, int, int]:
    """Return the median height and width, and the channel count that suits the images."""
    shapes = np.array(list(shape_counts.elements()))  # (image count, 3): height, width, channels
    height, width = np.median(shapes[:, :2], axis=0)
    color_fraction = (shapes[:, 2] == 3).mean()
    channels = 3 if color_fraction > MAX_IGNORED_COLOR_FRACTION else 1
    return round(height), round(width), channels


def _describe_sample(sample: LoadResult) -> list[str]:
    dataset = sample.dataset
    counts = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
    class_list = format_truncated_list(dataset.classes, 10)
    messages = [
        f"Read {counts} images in {len(dataset.classes):,} classes: {class_list}.",
        *collect_notes(dataset),
        *describe_shape_outliers(sample.statistics),
    ]
    if dataset.unreadable:
        messages.append(f"Unreadable: {format_truncated_list(dataset.unreadable)}.")
    return messages


def _describe_preset(preset: str, reason: str) -> str:
    return f"Preset: {preset}, {reason} (--preset selects another)."
