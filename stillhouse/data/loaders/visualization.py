"""Image grids, as arrays and as image files."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError

Images = np.ndarray | Sequence[np.ndarray]

_CHANNEL_COUNTS = (1, 3, 4)  # grayscale, RGB and RGBA


def make_grid(images: Images, per_row: int = 8, padding: int = 2, pad_value: int = 0) -> np.ndarray:
    """Arrange one image, a list or a batch in a grid, and return it as uint8 (H, W, C).

    Args:
        images: Each is (H, W) or (H, W, C), with integers in 0..255 or floats in [0, 1]. A 3-D
            array is one image if its last axis has length 1, 3 or 4, and otherwise a batch of
            grayscale images. The images of a list may differ in shape.
        per_row: The number of images in each row.
        padding: The number of pixels between the images and around the grid.
        pad_value: The gray level of the padding.
    """
    if per_row < 1 or padding < 0 or not 0 <= pad_value <= 255:
        raise StillhouseError(
            "A grid needs per_row >= 1, padding >= 0 and pad_value in 0..255; "
            f"got {per_row=}, {padding=} and {pad_value=}.",
            reason="invalid_argument",
        )
    tiles = [_convert_to_uint8(image) for image in _to_image_list(images)]
    if not tiles:
        raise StillhouseError("A grid needs at least one image.", reason="invalid_argument")

    cell_height = max(tile.shape[0] for tile in tiles) + padding
    cell_width = max(tile.shape[1] for tile in tiles) + padding
    channels = max(tile.shape[2] for tile in tiles)
    column_count = min(per_row, len(tiles))
    row_count = math.ceil(len(tiles) / per_row)
    grid_shape = (row_count * cell_height + padding, column_count * cell_width + padding, channels)
    grid = np.full(grid_shape, pad_value, np.uint8)
    if channels == 4:
        grid[..., 3] = 255  # opaque, except where a tile has its own alpha channel

    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        top = padding + row * cell_height
        left = padding + column * cell_width
        height, width, tile_channels = tile.shape
        # A grayscale tile is broadcast to the colour channels, but not to alpha.
        grid[top : top + height, left : left + width, : max(3, tile_channels)] = tile
    return grid


def save_image(
    images: Images, path: str | Path, per_row: int = 8, padding: int = 2, pad_value: int = 0
) -> None:
    """Save `make_grid`'s result in the format of `path`'s suffix. One image gets no padding."""
    image_list = _to_image_list(images)
    grid = make_grid(image_list, per_row, padding if len(image_list) > 1 else 0, pad_value)
    grid_image = Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid)
    try:
        with write_atomically(Path(path)) as temp_path:
            grid_image.save(temp_path)
    except (KeyError, OSError, ValueError) as error:
        raise StillhouseError(
            f"Cannot save {path}: {error}. Choose a writable path that ends in .png.",
            reason="write_failed",
        ) from None


def _to_image_list(images: Images) -> list[np.ndarray]:
    if isinstance(images, list | tuple):
        return list(images)
    array = np.asarray(images)
    is_single_image = array.ndim < 3 or (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS)
    return [array] if is_single_image else list(array)


def _convert_to_uint8(image: np.ndarray) -> np.ndarray:
    """Validate one image, and return it as uint8 (H, W, C)."""
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS or not pixels.size:
        raise StillhouseError(
            f"An image has the shape {pixels.shape}; expected H×W, or H×W×C with 1, 3 or 4 "
            "channels.",
            reason="invalid_argument",
        )
    scaled = pixels if pixels.dtype.kind in "iu" else np.rint(pixels.astype(np.float32) * 255)
    is_in_range = scaled.min() >= 0 and scaled.max() <= 255  # False for NaN
    if not is_in_range:
        raise StillhouseError(
            f"An image has values from {pixels.min():g} to {pixels.max():g}; "
            "expected integers in 0..255 or floats in [0, 1].",
            reason="invalid_argument",
        )
    return scaled.astype(np.uint8)
