"""An image array that is stored in several files and read on demand."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


class ShardedImageArray:
    """A read-only uint8 N×H×W×C array: the concatenation of `.npy` shards along the first axis.

    Indexing with an integer, a slice or an integer array returns an `np.ndarray`. Grayscale shards
    are broadcast to the largest channel count of any shard.

    Args:
        files: The shards, in order.
        shapes: The shape of each shard. All have the same height and width.
    """

    dtype = np.dtype(np.uint8)
    ndim = 4

    def __init__(self, files: Sequence[Path], shapes: Sequence[tuple[int, ...]]) -> None:
        self.files = [file.absolute() for file in files]
        self.shapes = list(shapes)
        self._shard_starts = np.cumsum([0, *(shape[0] for shape in shapes)])
        image_count = int(self._shard_starts[-1])
        height, width = shapes[0][1:3]
        channel_count = max(shape[3] for shape in shapes)
        self.shape = (image_count, height, width, channel_count)
        self.nbytes = int(np.prod(self.shape))

    @classmethod
    def from_array(cls, images: np.ndarray, path: Path) -> "ShardedImageArray":
        """Write `images` to the `.npy` file `path`, and return an array with that one shard."""
        np.save(path, np.ascontiguousarray(images))
        return cls([path], [images.shape])

    @classmethod
    def concatenate(cls, arrays: Sequence["ShardedImageArray"]) -> "ShardedImageArray":
        """Return an array over the shards of all `arrays`. No pixels are copied."""
        files = [file for array in arrays for file in array.files]
        shapes = [shape for array in arrays for shape in array.shapes]
        return cls(files, shapes)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:]

    def __getitem__(self, key: Any) -> np.ndarray:
        indices = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        images = np.empty((indices.size, *self.shape[1:]), np.uint8)
        if indices.size:
            self._read_images(indices.reshape(-1), images)
        return images.reshape(*indices.shape, *self.shape[1:])

    def _read_images(self, indices: np.ndarray, output: np.ndarray) -> None:
        """Copy the images at `indices` into `output`, mapping each shard at most once."""
        shard_indices = self._shard_starts.searchsorted(indices, "right") - 1
        order = shard_indices.argsort(kind="stable")
        group_starts = np.flatnonzero(np.diff(shard_indices[order])) + 1
        for output_indices in np.split(order, group_starts):
            shard_index = shard_indices[output_indices[0]]
            indices_in_shard = indices[output_indices] - self._shard_starts[shard_index]
            output[output_indices] = self._map_shard(shard_index)[indices_in_shard]

    def _map_shard(self, shard_index: int) -> np.ndarray:
        """Memory-map a shard. The map is not cached, so its pages do not stay resident."""
        file = self.files[shard_index]
        shape = self.shapes[shard_index]
        header_size = file.stat().st_size - int(np.prod(shape))
        return np.memmap(file, dtype=np.uint8, mode="r", offset=header_size, shape=shape)


def concatenate_images(arrays: Sequence[Any]) -> Any:
    """Concatenate either `np.ndarray`s or `ShardedImageArray`s into an array of the same type."""
    if isinstance(arrays[0], ShardedImageArray):
        return ShardedImageArray.concatenate(arrays)
    return np.concatenate(arrays)
