"""Scaling images with more than 8 bits per sample, which Pillow would clip or truncate."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image
from PIL.ExifTags import Base as TiffTag

from stillhouse.utils.errors import StillhouseError

_MAX_UINT16 = 65535
_PNG_BIT_DEPTH_OFFSET = 24  # in the IHDR chunk, from the start of the file
_TIFF_INTERLEAVED = 1  # a value of PlanarConfiguration
_TIFF_WHITE_IS_ZERO = 0  # a value of PhotometricInterpretation
# A dataset whose maximum is below this has at most 14 significant bits, or is nearly black.
_MIN_PLAUSIBLE_16_BIT_MAX = 2**14


def read_high_depth_samples(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Return the unscaled H×W or H×W×3 samples, or None if Pillow's 8-bit decoding applies.

    Args:
        image: The file as Pillow opened it.
        content: The bytes of the same file.
    """
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if image.mode != "RGB":
        return None
    if image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16:
        return imagecodecs.png_decode(content)[..., :3]
    if _get_tiff_tag(image, TiffTag.BitsPerSample) != 16:
        return None
    if _get_tiff_tag(image, TiffTag.PlanarConfiguration) in (None, _TIFF_INTERLEAVED):
        return imagecodecs.tiff_decode(content)[..., :3]
    return None


def scale_to_8_bit(
    samples: np.ndarray, image: Image.Image, content: bytes, bit_depth: int | None
) -> tuple[np.ndarray, int | None]:
    """Scale the result of `read_high_depth_samples` to uint8.

    The full-scale value is the one that the file declares, else that of `bit_depth`, else 65535.
    Without `bit_depth`, floats are taken to lie in [0, 1].

    Returns:
        The pixels, and the maximum sample if 16 bits had to be assumed (otherwise None).

    Raises:
        ValueError: If a sample is negative or above the full-scale value.
    """
    min_value = samples.min()
    max_value = samples.max()
    known_full_scale: int | None
    if samples.dtype.kind == "f" and not bit_depth:
        known_full_scale = 1
    else:
        known_full_scale = _get_declared_full_scale(image, content, max_value)
    full_scale = known_full_scale or 2 ** (bit_depth or 16) - 1
    if not 0 <= min_value <= max_value <= full_scale:
        raise ValueError(
            f"its pixels range from {min_value:g} to {max_value:g}; expected 0 to {full_scale}"
        )

    if samples.ndim == 3 and full_scale == _MAX_UINT16:
        pixels = (samples >> 8).astype(np.uint8)  # matches Pillow's decoding of 16-bit RGB
    else:
        pixels = np.rint(samples * np.float32(255 / full_scale)).astype(np.uint8)
    if _get_tiff_tag(image, TiffTag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        pixels = 255 - pixels

    if known_full_scale or bit_depth:
        return pixels, None
    return pixels, int(max_value)


def check_assumed_bit_depth(source: Path, max_value: int) -> None:
    """Raise a `StillhouseError` if assuming 16 bits would make a dataset nearly black.

    Args:
        source: The dataset, for the message.
        max_value: The maximum sample over the images that declare no bit depth; 0 if none.
    """
    if 0 < max_value < _MIN_PLAUSIBLE_16_BIT_MAX:
        bits = next(bits for bits in (8, 10, 12, 14) if max_value < 2**bits)
        raise StillhouseError(
            f"{source} has images of 16 bits or more whose maximum value is only {max_value:,}, "
            f"so they would be nearly black. If they are {bits}-bit data, set `--depth {bits}`, "
            f"`depth={bits}` or `data.depth: {bits}`. If they really are that dark, set it to 16.",
            reason="ambiguous_bit_depth",
        )


def _get_declared_full_scale(image: Image.Image, content: bytes, max_value: float) -> int | None:
    """Return the sample value of white according to the file's metadata, or None."""
    if image.format == "PNG":
        sbit_offset = content.find(b"sBIT", 0, content.find(b"IDAT"))
        if sbit_offset > 0:
            # PNG requires the samples to be scaled up to 16 bits, which many cameras omit.
            full_scale = 2 ** content[sbit_offset + 4] - 1
            return full_scale if max_value <= full_scale else _MAX_UINT16
    if _get_tiff_tag(image, TiffTag.BitsPerSample) == 12:
        return 4095
    declared_max = int(
        _get_tiff_tag(image, TiffTag.MaxSampleValue)
        or _get_tiff_tag(image, TiffTag.SMaxSampleValue)
        or 0
    )
    # Some tools store each image's own maximum in these tags. A full scale is 2**n - 1.
    is_all_ones = declared_max & (declared_max + 1) == 0
    if is_all_ones and 255 <= declared_max < _MAX_UINT16 and max_value <= declared_max:
        return declared_max
    return _MAX_UINT16 if image.format == "PPM" else None


def _get_tiff_tag(image: Image.Image, tag: int) -> int | None:
    """Return the tag's first value, or None if it is absent or `image` is not a TIFF."""
    value = getattr(image, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) else value
