"""Loading the two fetched sources at one image shape, as the `data` section specifies."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from stillhouse.artifacts.dataset import Dataset
from stillhouse.config.data import DataConfig, ReadOptions
from stillhouse.data.codec.strings import format_file_errors
from stillhouse.data.inspection import describe_shape_outliers, find_dominant_shape
from stillhouse.data.load import LoadResult, load_source
from stillhouse.data.preparation.fetched_data import load_fetched_data
from stillhouse.data.preprocessing import (
    AUTO_FALLBACK_SIZE,
    AUTO_MAX_SIDE,
    DecodeOptions,
    ImageSize,
    ImageStatistics,
)
from stillhouse.data.sources.snapshot import FetchRecord
from stillhouse.utils.errors import StillhouseError

# `data.unreadable: auto` skips one image of a source, or more within both of these limits.
MAX_AUTO_SKIPPED_COUNT = 10
MAX_AUTO_SKIPPED_FRACTION = 0.01


@dataclass(frozen=True)
class SourceLoader:
    """Loads `data.source` and `data.unlabelled` with digests, thumbnails and EXIF times.

    The methods append their messages for the user to the argument `notes`.
    """

    config: DataConfig
    records: dict[str, FetchRecord]
    raw_directory: Path
    temp_directory: Path | None

    def load_labelled(self, notes: list[str]) -> LoadResult:
        """Load `data.source`, and load it again if a few outliers determined the image shape."""
        config = self.config
        result = self._load("source", config.size, config.channels, notes)
        if result is None or not _has_training_images(result.dataset, config):
            raise _build_no_training_images_error(result.dataset if result else None, config)
        size_notes = _check_stored_size(result, config)

        dominant_shape = find_dominant_shape(result.statistics)
        outlier_notes = describe_shape_outliers(result.statistics)
        if dominant_shape and outlier_notes:
            height, width, dominant_channels = dominant_shape
            size = (height, width) if config.size == "auto" else config.size
            channels = config.channels or dominant_channels
            if size != config.size or channels != _get_channel_count(result.dataset):
                notes.clear()  # the second load adds its own
                result = self._load("source", size, channels, notes) or result
        notes += outlier_notes + size_notes
        return result

    def load_unlabelled(self, labelled_dataset: Dataset, notes: list[str]) -> LoadResult:
        """Load `data.unlabelled` at the shape of `labelled_dataset`. It may have no images."""
        size = _get_stored_size(labelled_dataset)
        unreadable = {}
        try:
            result = self._load("unlabelled", size, _get_channel_count(labelled_dataset), notes)
        except StillhouseError as error:
            # The reader rejects a source without a readable image, but this source may be empty.
            record = self.records["unlabelled"]
            files = record.files or {}
            is_skippable = self.config.unreadable != "fail" and error.reason == "unreadable_images"
            if not (is_skippable and len(files) == 1 and Path(record.source).is_dir()):
                raise
            result = None
            unreadable = dict.fromkeys(files, "it cannot be decoded")
        return result or LoadResult(Dataset([], {}, unreadable=unreadable), ImageStatistics())

    def _load(
        self, source_key: str, size: ImageSize, channels: int | None, notes: list[str]
    ) -> LoadResult | None:
        """Load "source" or "unlabelled", or return None if it has no files."""
        is_labelled = source_key == "source"
        read_options = self.config if is_labelled else ReadOptions(depth=self.config.depth)
        decode_options = DecodeOptions(
            size=size,
            fit=self.config.fit,
            channels=channels,
            compute_digests=True,
            compute_thumbnails=True,
            read_exif_times=True,
            use_jpeg_draft=True,
        )

        def load_path(path: Path) -> LoadResult:
            offload_directory = None
            if self.temp_directory:
                offload_directory = Path(mkdtemp(dir=self.temp_directory))
            result = load_source(
                path,
                decode_options,
                read_options,
                unreadable="fail" if self.config.unreadable == "fail" else "skip",
                read_labels=is_labelled,
                offload_directory=offload_directory,
            )
            if self.config.unreadable == "auto":
                _check_few_unreadable(path, result.dataset)
            return result

        download_directory = self.raw_directory / source_key
        return load_fetched_data(self.records[source_key], download_directory, load_path, notes)


def _has_training_images(dataset: Dataset, config: DataConfig) -> bool:
    if config.splits == "redraw":
        return any(split.labels is not None for split in dataset.splits.values())
    return "train" in dataset.splits


def _build_no_training_images_error(dataset: Dataset | None, config: DataConfig) -> StillhouseError:
    content = f"only {' and '.join(dataset.splits)} images" if dataset else "no files"
    if dataset and any(split.labels is not None for split in dataset.splits.values()):
        remedy = "Add a train split, or set `data.splits: redraw` to draw all splits from these"
    else:
        remedy = (
            "Give each class a subdirectory, add a table of file names and labels next to the "
            "images, or extract the labels from the file names with data.pattern"
        )
    return StillhouseError(
        f"{config.source} has no labelled training images: it has {content}. {remedy}.",
        reason="no_training_images",
    )


def _check_few_unreadable(path: Path, dataset: Dataset) -> None:
    """Raise if `dataset` has more unreadable images than `data.unreadable: auto` skips."""
    unreadable_count = len(dataset.unreadable)
    image_count = unreadable_count + sum(map(len, dataset.splits.values()))
    limit = max(1, min(MAX_AUTO_SKIPPED_COUNT, int(MAX_AUTO_SKIPPED_FRACTION * image_count)))
    if unreadable_count <= limit:
        return
    details = "".join(f"\n  {line}" for line in format_file_errors(dataset.unreadable))
    raise StillhouseError(
        f"{unreadable_count:,} of the {image_count:,} images in {path} cannot be read, and "
        f"`data.unreadable: auto` skips at most {limit}:{details}\n"
        "Repair or remove them, or set `data.unreadable: skip`.",
        reason="unreadable_images",
    )


def _check_stored_size(result: LoadResult, config: DataConfig) -> list[str]:
    """Return a note if `data.size` reduces photographs to the size of digits.

    Raises:
        StillhouseError: If `data.size: auto` would do so.
    """
    shapes = np.array(list(result.statistics.shape_counts.elements()))  # (image count, 3)
    height, width = np.median(shapes[:, :2], axis=0).astype(int)
    stored_height, stored_width = _get_stored_size(result.dataset)
    if max(height, width) <= AUTO_MAX_SIDE or max(stored_height, stored_width) > AUTO_MAX_SIDE:
        return []
    if config.size != "auto":
        return [
            f"data.size reduces images of about {height}×{width} to "
            f"{stored_height}×{stored_width}. For photographs, the preset `photos` keeps more."
        ]
    raise StillhouseError(
        f"{config.source} has images of about {height}×{width}, which `data.size: auto` would "
        f"reduce to {stored_height}×{stored_width}, as for digits. For photographs, create a "
        "workspace with the preset `photos`: `stillhouse init DIR --source SOURCE --preset "
        "photos`. To keep this workspace's models, choose a size, such as "
        f"`data.size: {AUTO_FALLBACK_SIZE[0]}`.",
        reason="photos_need_size",
    )


def _get_stored_size(dataset: Dataset) -> tuple[int, int]:
    _, height, width, _ = next(iter(dataset.splits.values())).images.shape
    return height, width


def _get_channel_count(dataset: Dataset) -> int:
    return max(split.images.shape[3] for split in dataset.splits.values())
