"""Seeded mini-batches of images, labels and soft labels."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from stillhouse.artifacts.dataset import Dataset
from stillhouse.data.loaders.arrays import ArrayTransform, Layout
from stillhouse.utils.errors import StillhouseError


class Batch(NamedTuple):
    images: np.ndarray
    labels: np.ndarray | None
    soft_labels: np.ndarray | None


class Batches:
    """An iterable of mini-batches. Each loop over it runs `epochs` epochs; None never ends.

    An epoch yields every image once, so its last batch may be smaller than `batch_size`. Its order
    depends only on `seed` and on `epochs_completed`, which may be set to resume training.
    `layout`, `scale`, `one_hot` and `dtype` are as in `to_arrays`.
    """

    def __init__(
        self,
        data: Dataset,
        split: str = "train",
        *,
        batch_size: int = 128,
        epochs: int | None = 1,
        shuffle: bool = True,
        seed: int = 0,
        layout: Layout = "channels_last",
        scale: tuple[float, float] = (0, 1),
        one_hot: bool = False,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if batch_size < 1 or seed < 0 or (epochs is not None and epochs < 0):
            raise StillhouseError(
                "Batches needs batch_size >= 1, seed >= 0 and epochs >= 0; "
                f"got {batch_size=}, {seed=} and {epochs=}.",
                reason="invalid_argument",
            )
        if not len(data[split]):
            raise StillhouseError(f"The {split} split has no images.", reason="empty_split")
        self.split = data[split]
        self.batch_size = batch_size
        self.epochs = epochs
        self.shuffle = shuffle
        self.seed = seed
        self.epochs_completed = 0
        self._transform = ArrayTransform(len(data.classes), layout, scale, one_hot, dtype)

    def __len__(self) -> int:
        if self.epochs is None:
            raise TypeError("Batches with epochs=None has no length.")
        return self.epochs * math.ceil(len(self.split) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        epoch_indices = itertools.count() if self.epochs is None else range(self.epochs)
        for _ in epoch_indices:
            yield from self._iter_epoch()

    def _iter_epoch(self) -> Iterator[Batch]:
        indices = np.arange(len(self.split))
        if self.shuffle:
            np.random.default_rng([self.seed, self.epochs_completed]).shuffle(indices)
        for start in range(0, len(indices), self.batch_size):
            stop = start + self.batch_size
            samples = self.split.take(indices[start:stop])
            images, labels = self._transform(samples)
            # Counted before the yield, so that the count is current during the last batch.
            if stop >= len(indices):
                self.epochs_completed += 1
            yield Batch(images, labels, samples.soft_labels)
