"""The content of `stillhouse inspect`: a source's images as they are, before any resizing."""

from collections import Counter
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.config.data import ReadOptions
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.example_grid import Example, ExampleCollector
from stillhouse.data.inspection import (
    collect_notes,
    describe_shape_outliers,
    is_mostly_small_grayscale,
)
from stillhouse.data.preparation.near_duplicates import (
    compute_perceptual_hashes,
    find_duplicate_groups,
)
from stillhouse.data.preprocessing import DecodeOptions
from stillhouse.data.reader import SourceMetadata, SplitMetadata, open_source

# The resized pixels are discarded. With "auto", small images are not resized at all.
_DECODE_OPTIONS = DecodeOptions(
    size="auto", compute_digests=True, compute_thumbnails=True, keep_originals=True
)


class SourceSummary(NamedTuple):
    content: dict[str, Any]  # the output of `stillhouse inspect --json`
    examples: dict[str, list[Example]]  # by class name; empty unless requested


def summarize_source(
    source: str, read_options: ReadOptions, *, collect_examples: bool = False
) -> SourceSummary:
    """Read `source` once. Unreadable images are listed in the result, and raise no error."""
    batch_shape_counts = []
    collector = ExampleCollector(read_options.depth)
    with open_source(source, _DECODE_OPTIONS, read_options, unreadable="skip") as reader:
        for batch in reader.iter_batches():
            batch_shape_counts.append(Counter(image.shape for image in batch.originals or ()))
            if collect_examples:
                collector.add_batch(batch)
        metadata = reader.resolve_metadata()

    split_summaries = {}
    for name, split in metadata.splits.items():
        shape_counts: Counter[tuple[int, ...]] = Counter()
        for index in split.batch_indices:
            shape_counts.update(batch_shape_counts[index])
        split_summaries[name] = _summarize_split(split, shape_counts, metadata.classes)
    digests = {name: np.asarray(split.digests) for name, split in metadata.splits.items()}
    near_duplicate_counts, near_duplicate_notes = _find_near_duplicates(
        metadata.splits, is_mostly_small_grayscale(reader.statistics)
    )
    content = {
        "format": metadata.format,
        "classes": metadata.classes,
        "splits": split_summaries,
        "duplicates_across_splits": {
            f"{first}/{second}": int(np.isin(digests[second], digests[first]).sum())
            for first, second in combinations(digests, 2)
        },
        "near_duplicates_across_splits": near_duplicate_counts,
        "unreadable": metadata.unreadable,
        "notes": [
            *collect_notes(_to_dataset_without_pixels(metadata)),
            *describe_shape_outliers(reader.statistics),
            *near_duplicate_notes,
        ],
    }
    return SourceSummary(content, collector.group_by_class(metadata))


def _summarize_split(
    split: SplitMetadata, shape_counts: Counter[tuple[int, ...]], class_names: list[str]
) -> dict[str, Any]:
    class_counts = None
    if split.labels is not None:
        counts = np.bincount(split.labels, minlength=len(class_names)).tolist()
        class_counts = dict(zip(class_names, counts, strict=True))
    ((common_shape, common_shape_count),) = shape_counts.most_common(1)
    shapes_by_area = sorted(shape_counts, key=lambda shape: (shape[0] * shape[1], shape))
    return {
        "images": len(split),
        "shape": list(common_shape),
        "images_with_shape": common_shape_count,
        "smallest_shape": list(shapes_by_area[0]),
        "largest_shape": list(shapes_by_area[-1]),
        "class_counts": class_counts,
        "duplicates": len(split) - len(np.unique(np.asarray(split.digests))),
        "soft_labels": split.soft_labels is not None,
    }


def _find_near_duplicates(
    splits: dict[str, SplitMetadata], is_small_grayscale: bool
) -> tuple[dict[str, int], list[str]]:
    """Compare the images as the prepare stage does.

    Returns:
        By "FIRST/SECOND", the number of images of the second split that have a near-duplicate,
        but no identical image, in the first; and notes that name examples.
    """
    if len(splits) < 2:
        return {}, []
    thumbnails = np.concatenate([np.asarray(split.thumbnails) for split in splits.values()])
    digests = np.concatenate([np.asarray(split.digests) for split in splits.values()])
    ids = np.concatenate([split.ids for split in splits.values()])
    names = np.concatenate(
        [split.ids if split.files is None else split.files for split in splits.values()]
    )
    split_names = np.repeat(list(splits), [len(split) for split in splits.values()])
    group_ids, is_too_similar = find_duplicate_groups(
        thumbnails, compute_perceptual_hashes(thumbnails), digests, ids, is_small_grayscale
    )

    counts = {}
    example_pairs = []
    for first, second in combinations(splits, 2):
        is_first = split_names == first
        name_by_group = dict(zip(group_ids[is_first], names[is_first], strict=True))
        is_near_duplicate = (
            (split_names == second)
            & np.isin(group_ids, group_ids[is_first])
            & ~np.isin(digests, digests[is_first])
        )
        counts[f"{first}/{second}"] = int(is_near_duplicate.sum())
        for index in np.flatnonzero(is_near_duplicate):
            example_pairs.append(f"{names[index]} ~ {name_by_group[group_ids[index]]}")

    notes = []
    if example_pairs:
        notes.append(f"Near-duplicate images: {format_truncated_list(example_pairs)}.")
    if is_too_similar.any():
        notes.append(
            f"{is_too_similar.sum():,} images are too similar to detect near-duplicates among them."
        )
    return counts, notes


def _to_dataset_without_pixels(metadata: SourceMetadata) -> Dataset:
    splits = {
        name: Split(
            images=np.empty((len(split), 0, 0, 1), np.uint8),
            labels=split.labels,
            ids=split.ids,
            digests=split.digests,
            files=split.files,
        )
        for name, split in metadata.splits.items()
    }
    return Dataset(metadata.classes, splits, metadata.format, metadata.unreadable, metadata.notes)
