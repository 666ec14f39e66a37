"""Conversion of a split to the input and target arrays of a model."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.utils.errors import StillhouseError

Layout = Literal["channels_last", "channels_first", "flat"]


@dataclass(frozen=True)
class ArrayTransform:
    """Converts a split's uint8 pixels and labels to new input and target arrays."""

    class_count: int
    layout: Layout
    scale: tuple[float, float]  # the outputs for the pixel values 0 and 255
    one_hot: bool
    dtype: DTypeLike

    def __post_init__(self) -> None:
        if self.layout not in get_args(Layout):
            raise StillhouseError(
                f"Unknown layout {self.layout!r}. The layouts are: {', '.join(get_args(Layout))}.",
                reason="invalid_argument",
            )
        if np.dtype(self.dtype).kind != "f":
            raise StillhouseError(
                f"dtype is {np.dtype(self.dtype)}, but must be a floating-point type. "
                "Split.images has the uint8 pixels.",
                reason="invalid_argument",
            )

    def __call__(self, split: Split) -> tuple[np.ndarray, np.ndarray | None]:
        return self._transform_images(split.images), self._transform_labels(split.labels)

    def _transform_images(self, images: np.ndarray) -> np.ndarray:
        if self.layout == "channels_first":
            images = images.transpose(0, 3, 1, 2)
        elif self.layout == "flat":
            # An explicit size, since -1 cannot be inferred for zero images.
            images = images.reshape(len(images), np.prod(images.shape[1:]))
        low, high = self.scale
        scaled = np.array(images, self.dtype, order="C")
        scaled /= 255
        if (low, high) != (0, 1):
            scaled *= high - low
            scaled += low
        return scaled

    def _transform_labels(self, labels: np.ndarray | None) -> np.ndarray | None:
        if labels is None:
            return None
        if self.one_hot:
            return (labels[:, None] == np.arange(self.class_count)).astype(self.dtype)
        return np.array(labels)


def to_arrays(
    data: Dataset,
    split: str = "train",
    *,
    limit: int | None = None,
    layout: Layout = "channels_last",
    scale: tuple[float, float] = (0, 1),
    one_hot: bool = False,
    dtype: DTypeLike = np.float32,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return new arrays of a split's images and labels. An unlabelled split's labels are None.

    Args:
        limit: Convert only the first `limit` images.
        layout: "channels_last" is (N, H, W, C), "channels_first" is (N, C, H, W), and "flat" is
            (N, H * W * C).
        scale: The outputs for the pixel values 0 and 255.
        one_hot: Return labels as (N, classes) floats instead of (N,) int64.
        dtype: The floating-point type of the images and of one-hot labels.
    """
    if limit is not None and limit < 0:
        raise StillhouseError(
            f"limit is {limit}. Specify a number of images, or None for all.",
            reason="invalid_argument",
        )
    transform = ArrayTransform(len(data.classes), layout, scale, one_hot, dtype)
    return transform(data[split].take(slice(limit)))
