"""TFRecord framing: `uint64 length, uint32 crc(length), data, uint32 crc(data)`, little-endian."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from google_crc32c import value as crc32c

from stillhouse.data.codec.limits import MAX_IMAGE_BYTES
from stillhouse.data.codec.streams import (
    check_declared_size,
    get_max_decompressed_size,
    open_decompressed,
)

_HEADER = struct.Struct("<QI")
_CRC = struct.Struct("<I")


def is_record_header(content: bytes) -> bool:
    """Return whether `content` starts with a length and the CRC of that length."""
    if len(content) < _HEADER.size:
        return False
    _, length_crc = _HEADER.unpack_from(content)
    return length_crc == _compute_masked_crc(content[:8])


def frame_record(record: bytes) -> bytes:
    """Return `record` with its header and its trailing CRC."""
    return _encode_header(len(record)) + record + _CRC.pack(_compute_masked_crc(record))


def read_records(path: Path) -> Iterator[bytes]:
    """Yield the data of each record in a file, which may be compressed.

    Raises:
        StillhouseError: If a record is truncated, is too large, or fails either CRC.
    """
    with open_decompressed(path) as stream:
        available_bytes = get_max_decompressed_size(path)
        record_number = 0
        while header := stream.read(_HEADER.size):
            record_number += 1
            if len(header) < _HEADER.size:
                raise EOFError(f"record {record_number} is incomplete")
            length, _ = _HEADER.unpack(header)
            if header != _encode_header(length):
                raise ValueError(f"the length of record {record_number} fails its CRC")
            if length > available_bytes or length > MAX_IMAGE_BYTES:
                check_declared_size(path, length, available_bytes)
                raise ValueError(
                    f"record {record_number} exceeds the limit of {MAX_IMAGE_BYTES:,} bytes"
                )
            record = stream.read(length)
            record_crc = stream.read(_CRC.size)
            if len(record_crc) < _CRC.size:
                raise EOFError(f"record {record_number} is incomplete")
            if _CRC.unpack(record_crc)[0] != _compute_masked_crc(record):
                raise ValueError(f"record {record_number} fails its CRC")
            yield record


def _compute_masked_crc(content: bytes) -> int:
    crc = crc32c(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(4096)
def _encode_header(length: int) -> bytes:
    return _HEADER.pack(length, _compute_masked_crc(struct.pack("<Q", length)))
