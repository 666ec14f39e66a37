"""Lossless PNG encoding of many images, with the fastest settings that still compress."""

import struct
import zlib
from collections.abc import Iterator

import imagecodecs
import numpy as np

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_FAST_PATH_MAX_PIXELS = 64 * 64  # up to this size, libpng's setup takes longer than compression
_IMAGES_PER_BLOCK = 256


def encode_pngs(images: np.ndarray) -> Iterator[bytes]:
    """Yield the bytes of a PNG file for each of the uint8 N×H×W×C `images`."""
    if images.shape[3] == 1 and images[0].size <= _FAST_PATH_MAX_PIXELS:
        return _encode_small_grayscale(images[..., 0])
    return map(_encode_with_libpng, images)


def _encode_with_libpng(pixels: np.ndarray) -> bytes:
    # imagecodecs requires canonical C strides, which an axis of length 1 need not have.
    contiguous_pixels = pixels.ravel().reshape(pixels.shape)
    content = imagecodecs.png_encode(
        contiguous_pixels, level=1, strategy=zlib.Z_RLE, filter=imagecodecs.PNG.FILTER.SUB
    )
    return bytes(content)


def _encode_small_grayscale(images: np.ndarray) -> Iterator[bytes]:
    """Assemble the PNG chunks of N×H×W images directly, without libpng."""
    image_count, height, width = images.shape
    header = _SIGNATURE + _encode_chunk(b"IHDR" + struct.pack(">IIB4x", width, height, 8))
    trailer = _encode_chunk(b"IEND")
    compress = imagecodecs.zlibng_encode
    for start in range(0, image_count, _IMAGES_PER_BLOCK):
        block = images[start : start + _IMAGES_PER_BLOCK]
        # Each scanline starts with its filter type, and 0 means no filter.
        for scanlines in np.pad(block, ((0, 0), (0, 0), (1, 0))):
            compressed = compress(scanlines.tobytes(), level=1)
            yield header + _encode_chunk(b"IDAT" + compressed) + trailer


def _encode_chunk(type_and_data: bytes) -> bytes:
    """Add the length prefix and the CRC to a 4-byte chunk type followed by its data."""
    data_length = len(type_and_data) - 4
    return data_length.to_bytes(4) + type_and_data + zlib.crc32(type_and_data).to_bytes(4)
