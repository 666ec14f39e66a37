"""Resizing images from the dataset's size to a model's input size. This needs no torch."""

import numpy as np
from PIL import Image


def resize_images(images: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize uint8 images (N, H, W, C) to `size` (H, W, ...), bilinearly with antialiasing.

    Training, evaluation and `predict` all use this function, so a model sees the same pixels in
    each. Images that already have the size are returned without a copy.
    """
    height, width = size[:2]
    if images.shape[1:3] == (height, width):
        return images
    channels = images.shape[3]
    resized_images = np.empty((len(images), height, width, channels), np.uint8)
    for index, pixels in enumerate(images):
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        resized_images[index] = np.atleast_3d(np.asarray(image))
    return resized_images
