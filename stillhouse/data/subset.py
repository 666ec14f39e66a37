"""Deterministic stratified subsets of a dataset."""

from dataclasses import replace

import numpy as np

from stillhouse.artifacts.dataset import Dataset, Split


def sample_stratified(dataset: Dataset, limit: int | None) -> Dataset:
    """Return about `limit` images in total, in the same split and class proportions.

    Each class of each split keeps its first images, and at least one. None keeps all images.
    """
    image_count = sum(len(split) for split in dataset.splits.values())
    if limit is None or limit >= image_count:
        return dataset
    fraction = limit / image_count
    splits = {name: _sample_split(split, fraction) for name, split in dataset.splits.items()}
    return replace(dataset, splits=splits)


def _sample_split(split: Split, fraction: float) -> Split:
    labels = np.zeros(len(split), int) if split.labels is None else split.labels
    class_boundaries = np.cumsum(np.bincount(labels))[:-1]
    indices_by_class = np.split(np.argsort(labels, kind="stable"), class_boundaries)
    selected = [indices[: max(1, round(len(indices) * fraction))] for indices in indices_by_class]
    return split.take(np.sort(np.concatenate(selected)))
