"""Converting arrays of any numeric dtype and axis layout to uint8 N×H×W×C images."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stillhouse.data.codec.bit_depth import check_assumed_bit_depth
from stillhouse.data.codec.images import remove_alpha
from stillhouse.data.codec.limits import check_size_limits
from stillhouse.data.codec.records import RecordBatch
from stillhouse.utils.errors import StillhouseError

BLOCK_SIZE = 2**17  # values converted at a time, few enough to stay in the CPU cache
_SCALE_SAMPLE_SIZE = 2**20  # approximate count of values that the scale is inferred from
_RANGE_TOLERANCE = 1e-3


class PixelScale(NamedTuple):
    """The affine map `pixel = value * multiplier + offset` from stored values to [0, 255]."""

    multiplier: float
    offset: float = 0


IDENTITY_SCALE = PixelScale(1)
SIGNED_UNIT_SCALE = PixelScale(127.5, 127.5)  # for values in [-1, 1]


@dataclass(frozen=True)
class LazyArray:
    """An array that is read from its file in blocks, as floats take 4× the memory of uint8."""

    shape: tuple[int, ...]
    dtype: np.dtype
    iter_blocks: Callable[[], Iterator[np.ndarray]]  # yields the values, flattened in C order

    def __len__(self) -> int:
        return self.shape[0]


def convert_to_images(batches: list[RecordBatch], bit_depth: int | None) -> list[RecordBatch]:
    """Convert the `images` array of each batch to uint8 N×H×W×C, and drop empty batches.

    Args:
        batches: All batches of one dataset, because one pixel scale is inferred for them all.
        bit_depth: The significant bits of the values, or None to infer their range.

    Raises:
        StillhouseError: If an array is not images, is too large, or has an ambiguous range.
    """
    for batch in batches:
        _check_image_array(batch)
    batches = [batch for batch in batches if len(batch)]
    unscaled_batches = [batch for batch in batches if batch.images.dtype != np.uint8]
    scale = _infer_scale(unscaled_batches, bit_depth) if unscaled_batches else IDENTITY_SCALE
    return [
        replace(batch, images=_to_channels_last(to_uint8(batch.images, scale), batch.path))
        for batch in batches
    ]


def to_uint8(array: np.ndarray | LazyArray, scale: PixelScale) -> np.ndarray:
    """Apply `scale`, round and clip to [0, 255]. A uint8 array is returned unchanged."""
    if isinstance(array, np.ndarray) and array.dtype == np.uint8:
        return array
    pixels = np.empty(math.prod(array.shape), np.uint8)
    start = 0
    for block in _iter_blocks(array):
        scaled = np.multiply(block, scale.multiplier, dtype=np.float32)
        scaled += scale.offset + 0.5  # the cast to uint8 truncates, so this rounds
        pixels[start : start + len(block)] = scaled.clip(0, 255, out=scaled)
        start += len(block)
    return pixels.reshape(array.shape)


def _check_image_array(batch: RecordBatch) -> None:
    shape = batch.images.shape
    dtype = batch.images.dtype
    if dtype.kind not in "biuf" or not 2 <= len(shape) <= 4 or 0 in shape[1:]:
        raise StillhouseError(
            f"{batch.path} holds an array of dtype {dtype} and shape {shape}, which is not "
            "images. Save a numeric array of shape N×H×W or N×H×W×C.",
            reason="invalid_image_array",
        )
    check_size_limits(batch.path, math.prod(shape), shape[0])


def _iter_blocks(array: np.ndarray | LazyArray) -> Iterator[np.ndarray]:
    if isinstance(array, LazyArray):
        return array.iter_blocks()
    values = array.reshape(-1)
    return (values[start : start + BLOCK_SIZE] for start in range(0, len(values), BLOCK_SIZE))


def _infer_scale(batches: list[RecordBatch], bit_depth: int | None) -> PixelScale:
    sample = _sample_values(batches)
    min_value = sample.min()
    max_value = sample.max()
    if bit_depth and 0 <= min_value <= max_value < 2**bit_depth:
        return PixelScale(255 / (2**bit_depth - 1))

    path = batches[0].path
    dtype = batches[0].images.dtype
    if dtype.kind == "u" and max_value > 255:
        check_assumed_bit_depth(path, int(max_value))
    if dtype.kind in "iu":
        scale = _infer_integer_scale(min_value, max_value, dtype)
    else:
        scale = _infer_float_scale(min_value, max_value, sample)
    if scale is None:
        raise StillhouseError(
            f"{path} has pixels from {min_value:.4g} to {max_value:.4g}. If they are standardised, "
            "their mean and standard deviation cannot be inferred: undo the standardisation, and "
            "save values from 0 to 255, 0 to 1 or -1 to 1.",
            reason="ambiguous_pixel_range",
        )
    return scale


def _sample_values(batches: list[RecordBatch]) -> np.ndarray:
    """Return a strided float64 sample of the values that includes their minimum and maximum."""
    value_count = sum(math.prod(batch.images.shape) for batch in batches)
    stride = (value_count // _SCALE_SAMPLE_SIZE) | 1  # odd, and so at least 1
    block_samples = [
        np.append(block[::stride], [block.min(), block.max()]).astype(np.float64)
        for batch in batches
        for block in _iter_blocks(batch.images)
    ]
    return np.concatenate(block_samples)


def _infer_integer_scale(min_value: float, max_value: float, dtype: np.dtype) -> PixelScale | None:
    if min_value >= 0 and max_value <= 255:
        return IDENTITY_SCALE
    if dtype.kind == "u" and dtype.itemsize == 2:
        return PixelScale(1 / 257)  # maps 65535 to 255
    return None


def _infer_float_scale(min_value: float, max_value: float, sample: np.ndarray) -> PixelScale | None:
    """Return the most likely scale, preferring one that maps `sample` onto integers."""

    def compute_rounding_error(scale: PixelScale) -> float:
        pixels = sample * scale.multiplier + scale.offset
        return np.abs(pixels - np.rint(pixels)).max()

    if min_value >= -_RANGE_TOLERANCE and max_value <= 1 + _RANGE_TOLERANCE:
        # Pixels are stored as k/255 or, less often, as k/256.
        error_255 = compute_rounding_error(PixelScale(255))
        error_256 = compute_rounding_error(PixelScale(256))
        return PixelScale(256) if error_256 < min(error_255, 0.02) else PixelScale(255)

    if min_value >= -1 - _RANGE_TOLERANCE and max_value <= 1 + _RANGE_TOLERANCE:
        for scale in (SIGNED_UNIT_SCALE, PixelScale(128, 128)):
            if compute_rounding_error(scale) < 0.07:
                return scale
        # Values that lie on neither grid and reach neither bound may be mean-centred instead.
        reaches_bound = min_value < -0.99 or max_value > 0.99
        return SIGNED_UNIT_SCALE if reaches_bound else None

    is_in_byte_range = min_value >= 0 and max_value <= 255
    if is_in_byte_range and (max_value > 32 or compute_rounding_error(IDENTITY_SCALE) == 0):
        return IDENTITY_SCALE
    return None


def _to_channels_last(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Return N×H×W×C with 1 or 3 channels from N×(H*W), N×H×W, N×H×W×C or N×C×H×W."""
    if pixels.ndim == 2:
        side = math.isqrt(pixels.shape[1])
        if side * side != pixels.shape[1]:
            raise StillhouseError(
                f"{path} has rows of {pixels.shape[1]:,} pixels, which do not form a square "
                "grayscale image. Save arrays as N×H×W×C, and name a table's columns ROWxCOLUMN "
                "or ROWxCOLUMNxCHANNEL, from 1x1.",
                reason="invalid_image_array",
            )
        return pixels.reshape(-1, side, side, 1)
    if pixels.ndim == 3:
        return pixels[..., None]
    if pixels.shape[3] in (1, 3):
        return pixels
    if pixels.shape[1] in (1, 3):
        return pixels.transpose(0, 2, 3, 1)
    if pixels.shape[3] in (2, 4):
        return np.array([remove_alpha(image) for image in pixels])
    raise StillhouseError(
        f"{path} holds an array of shape {pixels.shape}, with no axis of 1 or 3 channels. "
        "Save grayscale or RGB images.",
        reason="invalid_image_array",
    )
