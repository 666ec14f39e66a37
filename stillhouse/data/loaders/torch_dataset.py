"""A split as a `torch.utils.data.Dataset`."""

import torch

from stillhouse.artifacts.dataset import Dataset
from stillhouse.utils.errors import StillhouseError

Item = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class TorchDataset(torch.utils.data.Dataset[Item]):
    """A map-style dataset of `(image, label)` items. Images are (C, H, W), in [0, 1].

    `ids[i]` identifies item i, and `classes[label]` is the name of a label.

    Args:
        center_crop: A side or (height, width), no larger than the images.
        labels: Whether items have a label; if not, an item is the image alone. The default is
            whether the split has labels.
    """

    def __init__(
        self,
        data: Dataset,
        split: str = "train",
        *,
        center_crop: int | tuple[int, int] | None = None,
        labels: bool | None = None,
        dtype: torch.dtype = torch.float32,
        label_dtype: torch.dtype = torch.int64,
    ) -> None:
        samples = data[split]
        if labels and samples.labels is None:
            raise StillhouseError(
                f"The {split} split has no labels. Pass labels=False.", reason="invalid_argument"
            )
        if not dtype.is_floating_point:
            raise StillhouseError(
                f"dtype is {dtype}, but images in [0, 1] need a floating-point type.",
                reason="invalid_argument",
            )
        self.classes = data.classes
        self.ids = list(samples.ids)
        self.dtype = dtype
        row_slice, column_slice = _compute_crop_slices(samples.images.shape[1:3], center_crop)
        self._images = samples.images[:, row_slice, column_slice]
        self._labels = None
        if samples.labels is not None and labels is not False:
            self._labels = torch.tensor(samples.labels, dtype=label_dtype)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Item:
        pixels = torch.from_numpy(self._images[index].transpose(2, 0, 1).copy())
        image = pixels.to(self.dtype) / 255
        return image if self._labels is None else (image, self._labels[index])


def _compute_crop_slices(
    image_size: tuple[int, ...], center_crop: int | tuple[int, int] | None
) -> tuple[slice, slice]:
    """Return the row and column slices of a centre crop."""
    height, width = image_size
    if center_crop is None:
        crop_size = (height, width)
    elif isinstance(center_crop, int):
        crop_size = (center_crop, center_crop)
    else:
        crop_size = center_crop
    if len(crop_size) != 2 or not (0 < crop_size[0] <= height and 0 < crop_size[1] <= width):
        raise StillhouseError(
            f"Cannot crop {height}×{width} images to center_crop={center_crop}. "
            "Use a smaller crop, or load the images at a larger size.",
            reason="invalid_argument",
        )
    crop_height, crop_width = crop_size
    top = round((height - crop_height) / 2)
    left = round((width - crop_width) / 2)
    return slice(top, top + crop_height), slice(left, left + crop_width)
