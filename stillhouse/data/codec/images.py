"""Decoding image files to uint8 pixels, and fitting pixels to a size and channel count."""

import io
import re
import struct
from functools import cache
from importlib import import_module

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stillhouse.config.data import FitMode
from stillhouse.data.codec.bit_depth import read_high_depth_samples, scale_to_8_bit
from stillhouse.data.codec.limits import MAX_IMAGE_PIXELS
from stillhouse.data.codec.streams import detect_invalid_content

_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_ALL_FORMATS = (*_PILLOW_FORMATS, "HEIF")
_HEIF_PATTERN = re.compile(rb"....ftyp(hei|hev|m[is]f1)", re.DOTALL)
# 8-bit grayscale or RGB, not interlaced, with no chunk between IHDR and IDAT.
_SIMPLE_PNG_PATTERN = re.compile(
    rb"\x89PNG.{8}IHDR(\0\0..\0\0..)\x08[\0\x02]\0\0\0.{8}IDAT", re.DOTALL
)
_FAST_PATH_MAX_PIXELS = 2**18  # above this, Pillow's per-call overhead is negligible
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIGHT_FOREGROUND_LUMA = 192  # a foreground with a higher mean luma is invisible on white
_PIXEL_LIMIT_MESSAGE = f"over the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down"


class MissingDecoderError(ValueError):
    """The file may be valid, but the optional package that decodes its format is not installed."""


def fit_image(
    pixels: np.ndarray,
    size: tuple[int, int] | None,
    fit: FitMode = "crop",
    channels: int | None = None,
) -> np.ndarray:
    """Resize one uint8 H×W×C image and convert its channels, for training and inference alike.

    Args:
        pixels: The image. It is returned without a copy if it already has the target shape.
        size: The target (height, width), or None to keep the size.
        fit: "crop" scales the short side and crops the centre; "resize" stretches.
        channels: 1 or 3, or None to keep the channel count.
    """
    height, width = size or pixels.shape[:2]
    channels = channels or pixels.shape[2]
    if pixels.shape == (height, width, channels):
        return pixels
    image = _to_pil_image(pixels)
    if pixels.shape[2] != channels:  # `convert` copies even if the mode is unchanged
        image = image.convert("L" if channels == 1 else "RGB")
    if fit == "crop":
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    else:
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def fit_images(images: np.ndarray, shape: tuple[int, int, int], fit: FitMode) -> np.ndarray:
    """Apply `fit_image` to N×H×W×C images. `shape` is the target (height, width, channels)."""
    if images.shape[1:] == shape:
        return images
    fitted_images = (fit_image(pixels, shape[:2], fit, shape[2]) for pixels in images)
    return np.fromiter(fitted_images, np.dtype((np.uint8, shape)), len(images))


def decode_image(content: bytes) -> np.ndarray:
    """Decode an image file to uint8 H×W×1 or H×W×3, with EXIF orientation and alpha applied."""
    pixels, _ = decode_image_with_max_value(content, bit_depth=None)
    return pixels


def decode_image_with_max_value(
    content: bytes, bit_depth: int | None, min_side: int | None = None
) -> tuple[np.ndarray, int | None]:
    """Decode as `decode_image` does, and report the range of an image of unknown bit depth.

    Args:
        content: The bytes of the image file.
        bit_depth: The significant bits of a file that has more than 8 and declares none.
        min_side: If given, a JPEG is decoded at 1/2, 1/4 or 1/8 scale, provided that both
            sides stay at least this many pixels.

    Returns:
        The pixels, and the maximum sample if 16 bits had to be assumed (otherwise None).

    Raises:
        ValueError: If `content` is not an image, or would decode to over `MAX_IMAGE_PIXELS`.
            Decoders raise other types for corrupt files.
        MissingDecoderError: If it is a HEIF file, and the extra `heic` is not installed.
    """
    if match := _SIMPLE_PNG_PATTERN.match(content):
        width, height = struct.unpack(">II", match[1])
        if width * height <= _FAST_PATH_MAX_PIXELS and b"eXIf" not in content:
            return imagecodecs.png_decode(content).reshape(height, width, -1), None

    image = _open_image(content)
    width, height = image.size
    if min_side:
        image.draft(None, (min_side, min_side))
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ValueError(f"it is {height:,}×{width:,}, {_PIXEL_LIMIT_MESSAGE}")
    transpose = _TRANSPOSE_BY_EXIF_ORIENTATION.get(_read_exif_orientation(image))
    max_value = None
    samples = read_high_depth_samples(image, content)
    if samples is not None:
        pixels, max_value = scale_to_8_bit(samples, image, content, bit_depth)
        image = _to_pil_image(np.atleast_3d(pixels))
    if transpose is not None:
        image = image.transpose(transpose)
    return _to_pixels(image), max_value


def read_image_size(content: bytes) -> tuple[int, int]:
    """Return the header's (height, width), before EXIF orientation, or (0, 0) if unreadable."""
    try:
        width, height = _open_image(content).size
    except Exception:  # decoding the file reports the error
        return 0, 0
    return height, width


def is_jpeg(content: object) -> bool:
    return isinstance(content, bytes) and content.startswith(b"\xff\xd8")


def remove_alpha(pixels: np.ndarray) -> np.ndarray:
    """Composite H×W×2 or H×W×4 pixels on a solid background, giving H×W×1 or H×W×3."""
    return _to_pixels(_to_pil_image(pixels))


def _open_image(content: bytes) -> Image.Image:
    is_heif = _HEIF_PATTERN.match(content) is not None
    has_heif_decoder = is_heif and _register_heif_decoder()
    formats = _ALL_FORMATS if has_heif_decoder else _PILLOW_FORMATS
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except Image.DecompressionBombError:
        raise ValueError(f"it is {_PIXEL_LIMIT_MESSAGE}") from None
    except UnidentifiedImageError:
        # Raised only now, because AVIF files, which Pillow reads, may have a HEIF signature.
        if is_heif and not has_heif_decoder:
            raise MissingDecoderError(
                "it is a HEIC file, and the optional decoder is not installed. Run `pip install "
                "pillow-heif` (the extra `heic`; its wheels are under the GPL, version 2), or "
                "convert the HEIC files to JPEG"
            ) from None
        cause = detect_invalid_content(content) or f"is not an image ({', '.join(_ALL_FORMATS)})"
        raise ValueError(f"it {cause}") from None


@cache
def _register_heif_decoder() -> bool:
    """Register pillow-heif's plugin with Pillow, and return whether that package is installed."""
    try:
        import_module("pillow_heif").register_heif_opener()
    except ImportError:
        return False
    return True


def _read_exif_orientation(image: Image.Image) -> int:
    """Read only the orientation tag, because cameras often write malformed values in others."""
    image.load()  # loading a TIFF applies its orientation and removes the tag
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _to_pil_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _to_pixels(image: Image.Image) -> np.ndarray:
    mode = "L" if _is_grayscale(image) else "RGB"
    if image.has_transparency_data:
        image = _composite_on_background(image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    return np.atleast_3d(np.asarray(image))


def _is_grayscale(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in ("1", "L", "LA")


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite an RGBA image on white, or on black if its foreground is nearly white."""
    histogram = image.convert("L").histogram(mask=image.getchannel("A"))
    luma_sum = np.dot(histogram, np.arange(256))
    is_light = luma_sum > _LIGHT_FOREGROUND_LUMA * sum(histogram)
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(background, image)
