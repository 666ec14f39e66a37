"""Any source as a stream of decoded batches, which `load`, `prepare` and `predict` all consume.

Class indices and ids depend on the whole source, so they are resolved after the last batch:

    with open_source(source, DecodeOptions(size=32), ReadOptions()) as reader:
        outputs = [model(batch.images) for batch in reader.iter_batches()]
        metadata = reader.resolve_metadata()
    test_outputs = metadata.splits["test"].gather(outputs)
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.config.data import ReadOptions, UnreadablePolicy
from stillhouse.data import integrity
from stillhouse.data.codec.bit_depth import check_assumed_bit_depth
from stillhouse.data.codec.labels import resolve_labels
from stillhouse.data.codec.manifest import find_export_manifest
from stillhouse.data.codec.records import (
    RecordBatch,
    SourceFiles,
    make_default_ids,
    to_object_array,
)
from stillhouse.data.codec.strings import (
    deduplicate_names,
    format_file_errors,
    format_truncated_list,
)
from stillhouse.data.detect import detect_format
from stillhouse.data.formats.registry import FORMATS
from stillhouse.data.locate import open_local_path
from stillhouse.data.preprocessing import DecodeOptions, ImagePreprocessor, ImageStatistics
from stillhouse.utils.errors import StillhouseError


@dataclass(frozen=True, eq=False)
class SplitMetadata:
    """The columns of a `Split`, without its images."""

    batch_indices: list[int]  # the positions of this split's batches in the stream
    labels: np.ndarray | None
    ids: np.ndarray
    soft_labels: np.ndarray | None
    digests: np.ndarray | None
    files: np.ndarray | None
    thumbnails: np.ndarray | None

    def __len__(self) -> int:
        return len(self.ids)

    def gather(self, batch_outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return this split's rows, aligned with `ids`, given one array per batch of the stream."""
        return np.concatenate([batch_outputs[index] for index in self.batch_indices])


@dataclass(frozen=True, eq=False)
class SourceMetadata:
    """The fields of a `Dataset`, without its images."""

    classes: list[str]
    splits: dict[str, SplitMetadata]
    format: str
    unreadable: dict[str, str]
    notes: list[str]


def build_read_options(**options: Any) -> ReadOptions:
    """Build `ReadOptions` from a user's arguments; an invalid value raises `StillhouseError`."""
    try:
        return ReadOptions(**options)
    except ValueError as error:
        raise StillhouseError(f"{error}.", reason="invalid_argument") from None


@contextmanager
def open_source(
    source: str | os.PathLike[str],
    decode_options: DecodeOptions,
    read_options: ReadOptions,
    *,
    unreadable: UnreadablePolicy = "fail",
    read_labels: bool = True,
    max_sample_bytes: int | None = None,
    is_streaming: bool = True,
) -> Iterator[SourceReader]:
    """Open a file, directory, archive or URL for one pass over its images.

    Args:
        unreadable: "fail" raises after the last batch if an image could not be decoded. "skip"
            lists such images in `SourceMetadata.unreadable`.
        read_labels: If False, all image files are unlabelled, so no directory layout is rejected.
        max_sample_bytes: If the image files total more, read an evenly spaced sample of this size.
        is_streaming: Pass False to keep every batch's pixels in memory. The memory limit then
            applies to the whole source.
    """
    with open_local_path(source) as path:
        format_name, source_files = detect_format(path)
        source_files = replace(
            source_files,
            options=read_options,
            read_labels=read_labels,
            max_sample_bytes=max_sample_bytes,
        )
        preprocessor = ImagePreprocessor(
            decode_options, read_options.depth, is_streaming=is_streaming
        )
        yield SourceReader(path, format_name, source_files, preprocessor, unreadable)


class SourceReader:
    """One pass over a source, valid inside `open_source`. It retains metadata but no pixels."""

    def __init__(
        self,
        path: Path,
        format_name: str,
        source_files: SourceFiles,
        preprocessor: ImagePreprocessor,
        unreadable_policy: UnreadablePolicy,
    ) -> None:
        self._path = path
        self._format_name = format_name
        self._source_files = source_files
        self._preprocessor = preprocessor
        self._unreadable_policy = unreadable_policy
        self._metadata_batches: list[RecordBatch] | None = None  # set after the last batch

    @property
    def statistics(self) -> ImageStatistics:
        return self._preprocessor.statistics

    def iter_batches(self) -> Iterator[RecordBatch]:
        """Yield non-empty batches whose `images` are uint8 (N, H, W, C), all with one H and W.

        A batch's `labels` are the file's raw values; `resolve_metadata` has the class indices.

        Raises:
            StillhouseError: If a file is invalid or, after the last batch, if the source is
                incomplete, has no images, or has unreadable images under the "fail" policy.
        """
        metadata_batches = []
        for batch in self._preprocessor.process_batches(self._read_record_batches()):
            # An array without pixels preserves the batch's length.
            empty_images = np.empty((len(batch), 0), np.uint8)
            metadata_batches.append(replace(batch, images=empty_images, originals=None))
            yield batch

        unreadable = self._preprocessor.unreadable
        if unreadable and (self._unreadable_policy == "fail" or not metadata_batches):
            raise _build_unreadable_error(self._path, unreadable)
        if not metadata_batches:
            raise StillhouseError(f"{self._path} contains no images.", reason="no_images")
        check_assumed_bit_depth(self._path, self.statistics.max_value or 0)
        self._metadata_batches = metadata_batches

    def resolve_metadata(self) -> SourceMetadata:
        """Resolve the classes, and each split's labels and ids, once `iter_batches` has ended.

        Raises:
            StillhouseError: If the labels are invalid, or a split's files do not belong together.
        """
        if self._metadata_batches is None:
            raise RuntimeError("resolve_metadata() requires that iter_batches() is exhausted.")
        class_names, batches = resolve_labels(self._metadata_batches)
        splits = {}
        for split_name in SPLIT_NAMES:
            batch_indices = [
                index
                for index, batch in enumerate(batches)
                if (batch.split or "train") == split_name
            ]
            if batch_indices:
                splits[split_name] = _build_split_metadata(split_name, batches, batch_indices)
        return SourceMetadata(
            classes=class_names,
            splits=splits,
            format=self._format_name,
            unreadable=self._preprocessor.unreadable,
            notes=self._source_files.notes,
        )

    def _read_record_batches(self) -> Iterator[RecordBatch]:
        """Yield the format reader's undecoded batches, and check that the source is complete."""
        source_files = self._source_files
        # Completeness is not checked for an image directory, which users edit, or for a single
        # file, which is read without its siblings.
        checked_paths = []
        if self._format_name != "imagefolder":
            self._reject_label_options()
            source_files.notes.append(
                f"Labels and splits: read from the {self._format_name} files and their names."
            )
            if self._path.is_dir():
                checked_paths = [path for path, _ in source_files]
        integrity.check_shards_complete(checked_paths)

        find_manifest = cache(find_export_manifest)
        image_counts: Counter[Path] = Counter()
        for batch in FORMATS[self._format_name].read_batches(source_files):
            integrity.check_column_lengths(batch)
            image_counts[batch.path] += len(batch)
            manifest = find_manifest(batch.path) if batch.classes is None else None
            if manifest:
                batch = replace(batch, classes=manifest.classes)
            if batch.labels is None or batch.split == "unlabelled":
                batch = replace(batch, split="unlabelled", labels=None)
            yield batch

        integrity.check_exports_complete(checked_paths, image_counts)
        if source_files.other_paths:
            ignored_files = format_truncated_list(source_files.other_paths)
            source_files.notes.append(f"Ignored files: {ignored_files}.")

    def _reject_label_options(self) -> None:
        options = self._source_files.options
        if options.pattern or options.column or options.table not in (None, "none"):
            raise StillhouseError(
                f"{self._path} contains {self._format_name} files, which have their own labels. "
                "The options table, column and pattern apply only to image files: omit them.",
                reason="inapplicable_option",
            )


def _build_unreadable_error(path: Path, unreadable: dict[str, str]) -> StillhouseError:
    details = "".join(f"\n  {line}" for line in format_file_errors(unreadable))
    subject = "1 image" if len(unreadable) == 1 else f"{len(unreadable):,} images"
    return StillhouseError(
        f"{subject} in {path} cannot be read:{details}\nRepair or remove them, or skip them "
        'with `--unreadable skip`, `unreadable="skip"` or `data.unreadable: skip`.',
        reason="unreadable_images",
    )


def _build_split_metadata(
    split_name: str, all_batches: list[RecordBatch], batch_indices: list[int]
) -> SplitMetadata:
    batches = [all_batches[index] for index in batch_indices]
    integrity.check_single_series(split_name, batches)
    return SplitMetadata(
        batch_indices=batch_indices,
        labels=_concatenate_column(batches, "labels"),
        ids=_build_unique_ids(batches, split_name),
        soft_labels=_concatenate_column(batches, "soft_labels"),
        digests=_concatenate_column(batches, "digests"),
        files=_concatenate_column(batches, "files"),
        thumbnails=_concatenate_column(batches, "thumbnails"),
    )


def _concatenate_column(batches: list[RecordBatch], column_name: str) -> np.ndarray | None:
    """Concatenate a column that every batch has, or return None if no batch has it."""
    incomplete_batches = [batch for batch in batches if getattr(batch, column_name) is None]
    if len(incomplete_batches) == len(batches):
        return None
    if incomplete_batches:
        raise StillhouseError(
            f"{incomplete_batches[0].path} lacks the {column_name.replace('_', ' ')} that the "
            "rest of its split has. Write the whole split again.",
            reason="inconsistent_columns",
        )
    return np.concatenate([getattr(batch, column_name) for batch in batches])


def _build_unique_ids(batches: list[RecordBatch], split_name: str) -> np.ndarray:
    """Return the source's ids, with defaults for missing ones and suffixes for duplicates."""
    if all(batch.ids is None for batch in batches):
        image_count = sum(len(batch) for batch in batches)
        return to_object_array(make_default_ids(split_name, 0, image_count))

    source_ids: list[str | None] = []
    for batch in batches:
        source_ids += [None] * len(batch) if batch.ids is None else batch.ids.tolist()
    ids = [
        source_id or make_default_ids(split_name, index, 1)[0]
        for index, source_id in enumerate(source_ids)
    ]
    if len(set(ids)) < len(ids):
        ids = deduplicate_names(ids)
    return to_object_array(ids)
