"""Building the prepared dataset from the fetched labelled and unlabelled sources."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES, Dataset, Split
from stillhouse.artifacts.prepared import NO_LABEL, PreparedDataset
from stillhouse.artifacts.sharded_array import concatenate_images
from stillhouse.config.data import DataConfig
from stillhouse.data.inspection import collect_notes, is_mostly_small_grayscale
from stillhouse.data.preparation.capture_times import resolve_capture_times
from stillhouse.data.preparation.caveats import find_close_capture_times, find_fixed_camera
from stillhouse.data.preparation.groups import check_group_coverage, compute_group_keys
from stillhouse.data.preparation.near_duplicates import (
    compute_perceptual_hashes,
    find_duplicate_groups,
)
from stillhouse.data.preparation.source_loading import SourceLoader
from stillhouse.data.preparation.split_checks import check_splits
from stillhouse.data.preparation.splits import (
    LABELLED_SPLIT_IDS,
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    ImageRelations,
    assign_splits,
)
from stillhouse.data.sources.snapshot import load_fetch_records

_ASSUMED_BIT_DEPTH = 16  # of files with over 8 bits, if neither they nor data.depth state it


def prepare_dataset(
    data_config: DataConfig, raw_directory: Path, temp_directory: Path | None = None
) -> PreparedDataset:
    """Load the fetched sources at one image shape, and assign each image to a split.

    Args:
        raw_directory: The output directory of the fetch stage.
        temp_directory: If given, the pixels are kept in files there instead of in memory. It must
            outlive the result.

    Raises:
        StillhouseError: If a source cannot be read, or has too few labelled images for the splits.
    """
    records = load_fetch_records(raw_directory)
    loader = SourceLoader(data_config, records, raw_directory, temp_directory)
    notes: list[str] = []
    dataset, statistics = loader.load_labelled(notes)
    unlabelled_dataset, unlabelled_statistics = loader.load_unlabelled(dataset, notes)
    prepared = assemble_dataset(
        dataset,
        unlabelled_dataset,
        data_config,
        notes=[*notes, *collect_notes(dataset)],
        is_small_grayscale=is_mostly_small_grayscale(statistics),
        exif_times=unlabelled_statistics.exif_times | statistics.exif_times,
    )
    bit_depth = data_config.depth
    if bit_depth is None and statistics.max_value is not None:
        bit_depth = _ASSUMED_BIT_DEPTH
    return replace(prepared, bit_depth=bit_depth)


def assemble_dataset(
    dataset: Dataset,
    unlabelled_dataset: Dataset,
    data_config: DataConfig,
    notes: list[str],
    is_small_grayscale: bool = True,
    exif_times: Mapping[int, datetime] | None = None,
) -> PreparedDataset:
    """Concatenate two datasets that have digests and thumbnails, and assign the splits.

    Args:
        unlabelled_dataset: Additional images, whose labels and splits are ignored.
        notes: The notes so far, which precede those of this function in the result.
        is_small_grayscale: See `find_duplicate_groups`.
        exif_times: The capture times in the files' EXIF metadata, by image digest.
    """
    splits = list(dataset.splits.values())
    splits += [replace(split, labels=None) for split in unlabelled_dataset.splits.values()]
    source_split_ids = _build_source_split_ids(dataset, unlabelled_dataset)
    is_labelled = source_split_ids != UNLABELLED
    notes = list(notes)
    if data_config.splits == "redraw" and (source_split_ids[is_labelled] != TRAIN).any():
        source_split_ids[is_labelled] = TRAIN
        notes.append("The source's own splits are pooled and drawn again, as data.splits says.")

    images = concatenate_images([split.images for split in splits])
    source_labels = np.concatenate([_get_labels(split) for split in splits])
    ids = np.concatenate([split.ids for split in splits])
    files = np.concatenate([split.ids if split.files is None else split.files for split in splits])
    digests = np.concatenate([np.asarray(split.digests) for split in splits])
    thumbnails = np.concatenate([np.asarray(split.thumbnails) for split in splits])

    perceptual_hashes = compute_perceptual_hashes(thumbnails)
    duplicate_group_ids, is_too_similar = find_duplicate_groups(
        thumbnails, perceptual_hashes, digests, ids, is_small_grayscale
    )
    if similar_count := is_too_similar.sum():
        notes.append(
            f"{similar_count:,} images are too similar to detect near-duplicates among them."
        )
    capture_times, time_notes = resolve_capture_times(files, digests, exif_times or {})
    notes += time_notes
    group_keys = compute_group_keys(data_config.group, ids, digests, capture_times, is_labelled)
    is_train = source_split_ids == TRAIN
    is_grouped = group_keys != digests
    notes += check_group_coverage(data_config.group, ids[is_train], is_grouped[is_train])

    relations = ImageRelations(digests, duplicate_group_ids, group_keys, capture_times)
    split_ids, split_notes = assign_splits(
        source_split_ids, source_labels, ids, relations, data_config
    )
    notes += split_notes
    notes += check_splits(split_ids, source_split_ids, source_labels, dataset.classes, data_config)

    caveats = find_fixed_camera(
        thumbnails[is_labelled], is_too_similar[is_labelled], is_small_grayscale
    )
    caveats += find_close_capture_times(
        test_times=capture_times[split_ids == TEST],
        train_times=capture_times[(split_ids == TRAIN) | (split_ids == UNLABELLED)],
        config=data_config,
        has_source_splits=TEST in source_split_ids or VALIDATION in source_split_ids,
    )

    visible_labels = np.where(np.isin(split_ids, LABELLED_SPLIT_IDS), source_labels, NO_LABEL)
    return PreparedDataset(
        classes=dataset.classes,
        samples=Split(images, visible_labels, ids, digests=digests, files=files),
        split_ids=split_ids,
        source_split_sizes={name: len(split) for name, split in dataset.splits.items()},
        source_labels=source_labels,
        duplicate_group_ids=duplicate_group_ids,
        perceptual_hashes=perceptual_hashes,
        group_keys=group_keys if data_config.group else None,
        is_small_grayscale=is_small_grayscale,
        fit=data_config.fit,
        notes=notes,
        caveats=caveats,
        unreadable=dataset.unreadable | unlabelled_dataset.unreadable,
    )


def _build_source_split_ids(dataset: Dataset, unlabelled_dataset: Dataset) -> np.ndarray:
    split_ids = [SPLIT_NAMES.index(name) for name in dataset.splits]
    split_ids += [UNLABELLED] * len(unlabelled_dataset.splits)
    splits = [*dataset.splits.values(), *unlabelled_dataset.splits.values()]
    return np.repeat(np.array(split_ids, np.int8), [len(split) for split in splits])


def _get_labels(split: Split) -> np.ndarray:
    return np.full(len(split), NO_LABEL) if split.labels is None else split.labels
