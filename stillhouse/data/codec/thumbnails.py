"""Grayscale thumbnails of the original images, the input to near-duplicate detection."""

from functools import cache

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 24
SMALL_IMAGE_MAX_SIDE = 64  # up to this side every pixel is significant, as in a digit

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_IMAGES_PER_BLOCK = 1024


def make_thumbnails(images: np.ndarray) -> np.ndarray:
    """Resize uint8 N×H×W×C images to uint8 N×`THUMBNAIL_SIDE`×`THUMBNAIL_SIDE`."""
    _, height, width, channels = images.shape
    if max(height, width) > SMALL_IMAGE_MAX_SIDE:
        return np.array([_resize_with_pillow(pixels) for pixels in images])

    # For small images, two matrix products per block are faster than a Pillow call per image.
    row_weights = _get_resize_matrix(height)
    column_weights = _get_resize_matrix(width).T
    thumbnails = np.empty((len(images), THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
    for start in range(0, len(images), _IMAGES_PER_BLOCK):
        block = images[start : start + _IMAGES_PER_BLOCK]
        luma = block[..., 0].astype(np.float32) if channels == 1 else block @ _LUMA_WEIGHTS
        resized = row_weights @ luma @ column_weights
        thumbnails[start : start + _IMAGES_PER_BLOCK] = np.rint(resized).clip(0, 255)
    return thumbnails


def _resize_with_pillow(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    return image.convert("L").resize(size, Image.Resampling.BILINEAR, reducing_gap=4)


@cache
def _get_resize_matrix(length: int) -> np.ndarray:
    """Return Pillow's bilinear resize of one axis as a `THUMBNAIL_SIDE`×`length` matrix."""
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    return np.asarray(identity.resize((length, THUMBNAIL_SIDE), Image.Resampling.BILINEAR))
