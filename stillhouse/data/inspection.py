"""Notes on a loaded dataset, for `stillhouse inspect`, `init` and the prepare stage."""

from collections import defaultdict

import numpy as np

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.codec.thumbnails import SMALL_IMAGE_MAX_SIDE
from stillhouse.data.preprocessing import ImageStatistics

DOMINANT_SHAPE_FRACTION = 0.9

_MAX_NAMES_PER_DUPLICATE_GROUP = 4
_NO_LABEL = -1


def collect_notes(dataset: Dataset) -> list[str]:
    """Return `dataset.notes`, followed by notes on identical images. It must have digests."""
    splits = dataset.splits.values()
    digests = np.concatenate([np.asarray(split.digests) for split in splits])
    names = np.concatenate([split.ids if split.files is None else split.files for split in splits])
    labels = np.concatenate([_get_labels(split) for split in splits])

    consistent_groups = []
    conflicting_groups = []
    for indices in _group_duplicates(digests):
        labelled_indices = [index for index in indices if labels[index] != _NO_LABEL]
        if len(set(labels[labelled_indices])) > 1:
            descriptions = [
                f"{names[index]} ({dataset.classes[labels[index]]})"
                for index in labelled_indices[:_MAX_NAMES_PER_DUPLICATE_GROUP]
            ]
            conflicting_groups.append(" = ".join(descriptions))
        else:
            consistent_groups.append(" = ".join(names[indices[:_MAX_NAMES_PER_DUPLICATE_GROUP]]))

    notes = list(dataset.notes)
    if conflicting_groups:
        examples = format_truncated_list(conflicting_groups, max_items=10)
        notes.append(f"Identical images with different labels: {examples}.")
    if consistent_groups:
        notes.append(f"Identical images: {format_truncated_list(consistent_groups)}.")
    return notes


def is_mostly_small_grayscale(statistics: ImageStatistics) -> bool:
    """Return whether most images are like digits, in which every pixel is significant."""
    small_count = sum(
        count
        for (height, width, channels), count in statistics.shape_counts.items()
        if max(height, width) <= SMALL_IMAGE_MAX_SIDE and channels == 1
    )
    return 2 * small_count > statistics.shape_counts.total()


def find_dominant_shape(statistics: ImageStatistics) -> tuple[int, ...] | None:
    """Return the (H, W, C) of at least `DOMINANT_SHAPE_FRACTION` of the images, if there is one."""
    ((shape, count),) = statistics.shape_counts.most_common(1)
    is_dominant = count >= DOMINANT_SHAPE_FRACTION * statistics.shape_counts.total()
    return shape if is_dominant else None


def describe_shape_outliers(statistics: ImageStatistics) -> list[str]:
    """Return a note that names images which differ from the dominant shape, or no notes."""
    dominant_shape = find_dominant_shape(statistics)
    if dominant_shape is None:
        return []
    examples = [
        f"{image_name} ({_format_shape(shape)})"
        for shape, image_name in statistics.first_image_names.items()
        if shape != dominant_shape
    ]
    if not examples:
        return []
    outlier_count = statistics.shape_counts.total() - statistics.shape_counts[dominant_shape]
    return [
        f"Images that are not {_format_shape(dominant_shape)} like the rest: {outlier_count:,}, "
        f"such as {format_truncated_list(examples)}."
    ]


def _get_labels(split: Split) -> np.ndarray:
    return np.full(len(split), _NO_LABEL) if split.labels is None else split.labels


def _group_duplicates(digests: np.ndarray) -> list[list[int]]:
    """Return the indices of each digest that occurs more than once, by first occurrence."""
    _, group_ids, group_sizes = np.unique(digests, return_inverse=True, return_counts=True)
    indices_by_group: dict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(group_sizes[group_ids] > 1).tolist():
        indices_by_group[group_ids[index]].append(index)
    return list(indices_by_group.values())


def _format_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
