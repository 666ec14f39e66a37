"""A subset of the prepared images at one model's input size, in any view."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.config.training import AugmentationConfig
from stillhouse.models.devices import DeviceContext
from stillhouse.models.resizing import resize_images
from stillhouse.training.augmentation import AugmentationParams, TensorLike

MAX_RESIDENT_BYTES = 600_000_000  # of pixels; a larger subset is read from disk on demand
MAX_CHUNK_BYTES = 2**25  # of pixels
MAX_CHUNK_IMAGES = 2**12  # a small image's features can take ten times the bytes of its pixels


class ImageSource:
    """Renders views of `images[indices]`. Its methods index that subset, from 0."""

    def __init__(
        self,
        images: Any,
        indices: np.ndarray,
        input_shape: tuple[int, ...],
        device_context: DeviceContext,
        augmentation: AugmentationParams,
    ) -> None:
        """
        Args:
            images: All stored images, uint8 N×H×W×C, in memory or on disk.
            input_shape: The model's (height, width, ...).
            augmentation: The parameters for `images[indices]`.
        """
        self._size = (input_shape[0], input_shape[1])
        self._device_context = device_context
        self._augmentation = augmentation
        self._unaugmented = _ResizedImages(images, indices, self._size)

        stored_bytes = math.prod(images.shape[1:])
        resized_bytes = math.prod(self._unaugmented.shape[1:])
        images_per_chunk = MAX_CHUNK_BYTES // max(stored_bytes, resized_bytes)
        self._chunk_size = max(1, min(MAX_CHUNK_IMAGES, images_per_chunk))

        # grid_sample does not antialias, so views are sampled from a copy that is downscaled
        # until an average crop has the model's input size.
        zoom = (1 - augmentation.config.crop / 2) ** -0.5
        downscaled_size = tuple(
            min(stored_side, round(input_side * zoom))
            for stored_side, input_side in zip(images.shape[1:3], self._size, strict=True)
        )
        self._downscaled = _ResizedImages(images, indices, downscaled_size)

    def __len__(self) -> int:
        return len(self._unaugmented)

    def render(self, view_index: int, indices: np.ndarray) -> Tensor:
        """Return a view of some images as uint8 N×H×W×C. View 0 is unaugmented."""
        if view_index == 0:
            return self._unaugmented[indices]
        return self._augmentation.render(
            view_index, self._augmentation_input, self._device_context, indices, self._size
        )

    def iter_chunks(self, view_index: int) -> Iterator[Tensor]:
        """Yield a view of all images, in the chunks of `split_indices`."""
        return (self.render(view_index, indices) for indices in self.split_indices())

    def split_indices(self) -> list[np.ndarray]:
        """Return `range(len(self))` in consecutive chunks of bounded memory."""
        boundaries = range(self._chunk_size, len(self), self._chunk_size)
        return np.split(np.arange(len(self)), boundaries)

    @cached_property
    def _augmentation_input(self) -> TensorLike:
        if math.prod(self._downscaled.shape) > MAX_RESIDENT_BYTES:
            return self._downscaled
        resident = torch.cat([self._downscaled[indices] for indices in self.split_indices()])
        return self._device_context.cache_on_device(resident.numpy(), MAX_RESIDENT_BYTES // 2)


class _ResizedImages:
    """`images[indices]` as a `TensorLike` that reads and resizes rows on demand."""

    device = torch.device("cpu")

    def __init__(self, images: Any, indices: np.ndarray, size: tuple[int, ...]) -> None:
        self._images = images
        self._indices = indices
        self.shape = (len(indices), *size, images.shape[3])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, indices: Any) -> Tensor:
        stored = self._images[self._indices[indices]]
        return torch.from_numpy(resize_images(stored, self.shape[1:3]))


def iter_unaugmented(
    images: Any, indices: np.ndarray, input_shape: tuple[int, ...], device_context: DeviceContext
) -> Iterator[Tensor]:
    """Yield `images[indices]` at the size `input_shape`, in uint8 chunks of N×H×W×C."""
    no_views = AugmentationParams.sample(AugmentationConfig(), view_count=0, image_count=0, seed=0)
    return ImageSource(images, indices, input_shape, device_context, no_views).iter_chunks(0)
