"""Opening files with transparent decompression, and diagnosing those that cannot be read."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from stillhouse.data.codec.limits import check_size_limits
from stillhouse.utils.errors import StillhouseError

READ_CHUNK_BYTES = 2**20
COMPRESSION_SUFFIX_PATTERN = r"(\.(gz|bz2|xz))?$"  # appended to a format's filename pattern

_HEADER_BYTES = 4096
# What a failed download or checkout leaves in place of the data, and its description.
_INVALID_CONTENT_DESCRIPTIONS = {
    rb"\Z": "is empty. Download or copy it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"\s*<(!doctype|html|head|\?xml)": "is a web page, not data: {text!r}. Download it again",
    rb"(\d{3}:? )?(not found|forbidden|service unavailable)": (
        "holds an HTTP error response, not data: {text!r}. Check its URL and download it again"
    ),
}


class _ZlibReader(io.RawIOBase):
    """A file object for a bare zlib stream, which the standard library lacks."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._decompressor = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._file.read(2**16)
            content = self._decompressor.decompress(compressed, len(buffer))
            if content:
                buffer[: len(content)] = content
                return len(content)
            if not compressed:
                raise EOFError("its compressed stream ends early")
        return 0

    def close(self) -> None:
        self._file.close()
        super().close()


def _open_zlib(path: Path, _mode: str) -> IO[bytes]:
    return io.BufferedReader(_ZlibReader(path))


class _Compression(NamedTuple):
    open: Callable[[Path, str], Any]
    max_ratio: int  # upper bound on decompressed bytes per compressed byte


_UNCOMPRESSED = _Compression(open, 1)
_ZLIB = _Compression(_open_zlib, 1032)
_COMPRESSION_BY_SIGNATURE = {
    b"\x1f\x8b\x08": _Compression(gzip.open, 1032),
    b"BZh": _Compression(bz2.open, 2**26),
    b"\xfd7z": _Compression(lzma.open, 2**14),
}


@contextmanager
def wrap_read_errors(path: object) -> Iterator[None]:
    """Convert any exception that a parser raises to a `StillhouseError` that names `path`.

    The reason is `truncated_file` for an `EOFError`, `unreadable_file` if the file cannot be
    opened, and `corrupt_file` otherwise. A `StillhouseError` propagates unchanged.
    """
    try:
        yield
    except StillhouseError:
        raise
    except EOFError as error:
        cause = str(error) or "unexpected end of file"
        raise StillhouseError(
            f"{path} is truncated ({cause}). Download or copy it again.", reason="truncated_file"
        ) from error
    except (PermissionError, FileNotFoundError) as error:
        raise StillhouseError(
            f"Cannot open {path}: {error.strerror}.", reason="unreadable_file"
        ) from error
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise StillhouseError(
            f"{path} is corrupt ({cause}). Download or write it again.", reason="corrupt_file"
        ) from error


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for binary reading, decompressing gzip, bzip2, xz or zlib content.

    Compression is detected from the content, not the suffix. The body of the `with` statement
    runs under `wrap_read_errors`.
    """
    with wrap_read_errors(path), _detect_compression(path).open(path, "rb") as stream:
        yield stream


def get_max_decompressed_size(path: Path) -> int:
    """Return an upper bound on the bytes that `open_decompressed` can read from `path`."""
    return path.stat().st_size * _detect_compression(path).max_ratio


def read_header(path: Path) -> bytes:
    """Return the first 4 KiB of the decompressed content, for format detection."""
    with open_decompressed(path) as stream:
        return stream.read(_HEADER_BYTES)


def detect_invalid_content(header: bytes) -> str | None:
    """Recognize an empty file, a Git LFS pointer, a web page or an HTTP error response.

    Returns:
        The cause and the remedy, worded to follow the filename ("is empty. Download ..."),
        or None if `header` is none of these.
    """
    for pattern, description in _INVALID_CONTENT_DESCRIPTIONS.items():
        if re.match(pattern, header, re.IGNORECASE):
            markup = header[:_HEADER_BYTES].decode(errors="replace")
            words = re.sub(r"<[^>]*>", " ", markup).split()
            return description.format(text=" ".join(words)[:80])
    return None


def check_declared_size(
    path: Path, declared_bytes: int, available_bytes: int, itemsize: int = 1
) -> None:
    """Validate a size from a file's header before memory is allocated for it.

    Raises:
        EOFError: If `declared_bytes` exceeds `available_bytes`.
        StillhouseError: If `declared_bytes // itemsize` exceeds `limits.MAX_BYTES`.
    """
    if declared_bytes > available_bytes:
        raise EOFError(f"a header declares {declared_bytes:,} bytes, more than the file holds")
    check_size_limits(path, declared_bytes // itemsize)


def read_exactly(stream: Any, byte_count: int) -> np.ndarray:
    """Read `byte_count` bytes into a uint8 array, or raise `EOFError`.

    Memory pages are touched only as data arrives, so an overstated count commits no memory.
    """
    content = np.empty(byte_count, np.uint8)
    offset = 0
    while offset < byte_count:
        bytes_read = stream.readinto(content[offset : offset + READ_CHUNK_BYTES].data)
        if not bytes_read:
            raise EOFError(f"{byte_count - offset:,} bytes are missing")
        offset += bytes_read
    return content


def _detect_compression(path: Path) -> _Compression:
    with path.open("rb") as file:
        header = file.read(1024)
    if _is_zlib_stream(header):
        return _ZLIB
    return _COMPRESSION_BY_SIGNATURE.get(header[:3], _UNCOMPRESSED)


def _is_zlib_stream(header: bytes) -> bool:
    """Decompress 16 bytes as a trial, because text can start with zlib's first byte, "x"."""
    if not header.startswith(b"x"):
        return False
    try:
        return len(zlib.decompressobj().decompress(header, 16)) == 16
    except zlib.error:
        return False
