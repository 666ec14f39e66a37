"""Reading .npz files, and directories of .npy files."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from stillhouse.data.codec.array_keys import is_known_key, read_keyed_arrays
from stillhouse.data.codec.manifest import MANIFEST_FILENAME, Manifest, parse_manifest
from stillhouse.data.codec.pixels import (
    BLOCK_SIZE,
    SIGNED_UNIT_SCALE,
    LazyArray,
    convert_to_images,
    to_uint8,
)
from stillhouse.data.codec.records import RecordBatch, SourceFiles
from stillhouse.data.codec.split_names import infer_split
from stillhouse.data.codec.streams import (
    check_declared_size,
    get_max_decompressed_size,
    open_decompressed,
    read_exactly,
    read_header,
    wrap_read_errors,
)

FILENAME_PATTERN = re.compile(r"\.np[yz]$", re.IGNORECASE)


def matches_header(header: bytes) -> bool:
    """Return whether `header` starts a .npy file, or a zip file whose first member is one."""
    if not header.startswith(b"PK\3\4"):
        return header.startswith(npy.MAGIC_PREFIX)
    # A zip local file header has the name's length at offset 26 and the name at offset 30.
    name_length = int.from_bytes(header[26:28], "little")
    return header[30 : 30 + name_length].endswith(b".npy")


def read_batches(source: SourceFiles) -> list[RecordBatch]:
    """Return one batch for each split of each .npz file, or directory of .npy files."""
    npy_paths = []
    npz_paths = []
    for relative_path in source.relative_paths:
        if read_header(source.root / relative_path).startswith(npy.MAGIC_PREFIX):
            npy_paths.append(Path(relative_path))
        else:
            npz_paths.append(relative_path)

    batches = []
    for directory in sorted({path.parent for path in npy_paths}):
        paths = [source.root / path for path in npy_paths if path.parent == directory]
        batches += _read_npy_files(source.root / directory, paths, infer_split(str(directory)))

    # The archives stay open until `convert_to_images` has consumed their lazy arrays.
    with ExitStack() as stack:
        for relative_path in npz_paths:
            path = source.root / relative_path
            stream = stack.enter_context(open_decompressed(path))
            reader = _NpzReader(path, zipfile.ZipFile(stream))
            batches += reader.read_batches(infer_split(relative_path))
        return convert_to_images(batches, source.options.depth)


def _read_npy_files(directory: Path, paths: list[Path], split: str | None) -> list[RecordBatch]:
    """Read the .npy files of `directory` like the members of one .npz file."""
    path_by_key = {path.stem.replace("-", "_"): path for path in paths}
    if len(path_by_key) == 1:
        [(only_key, only_path)] = path_by_key.items()
        if not is_known_key(only_key):
            path_by_key = {"x": only_path}

    def load_array(key: str) -> np.ndarray:
        with wrap_read_errors(path_by_key[key]):
            # Memory mapping checks the declared shape against the file's size.
            return np.load(path_by_key[key], mmap_mode="r")

    return read_keyed_arrays(directory, split, path_by_key, load_array, load_array)


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


@dataclass
class _NpzReader:
    """Reads one .npz file. Unlike `np.load`, it validates a header before it allocates memory."""

    path: Path
    archive: zipfile.ZipFile

    def read_batches(self, default_split: str | None) -> list[RecordBatch]:
        member_names = self.archive.namelist()
        keys = [name.removesuffix(".npy") for name in member_names if name.endswith(".npy")]
        batches = read_keyed_arrays(
            self.path, default_split, keys, self._load_array, self._load_images
        )
        manifest = self._read_manifest()
        if manifest is None:
            return batches
        return [
            replace(batch, images=_restore_pixels(batch.images, manifest), classes=manifest.classes)
            for batch in batches
        ]

    def _read_manifest(self) -> Manifest | None:
        if MANIFEST_FILENAME in self.archive.namelist():
            content = self.archive.read(MANIFEST_FILENAME)
        else:
            content = self.archive.comment
        return parse_manifest(content, self.path) if content.startswith(b"{") else None

    def _load_array(self, key: str) -> np.ndarray:
        with self.archive.open(f"{key}.npy") as member:
            header = self._read_array_header(key, member)
            content = read_exactly(member, math.prod(header.shape) * header.dtype.itemsize)
        values = content.view(header.dtype)
        return values.reshape(header.shape, order="F" if header.fortran_order else "C")

    def _load_images(self, key: str) -> np.ndarray | LazyArray:
        with self.archive.open(f"{key}.npy") as member:
            header = self._read_array_header(key, member)
        if header.fortran_order or header.dtype == np.uint8:
            return self._load_array(key)
        return LazyArray(header.shape, header.dtype, lambda: self._iter_blocks(key))

    def _iter_blocks(self, key: str) -> Iterator[np.ndarray]:
        with wrap_read_errors(self.path), self.archive.open(f"{key}.npy") as member:
            shape, _, dtype = self._read_array_header(key, member)
            for remaining_count in range(math.prod(shape), 0, -BLOCK_SIZE):
                value_count = min(remaining_count, BLOCK_SIZE)
                content = member.read(value_count * dtype.itemsize)
                yield np.frombuffer(content, dtype, value_count)

    def _read_array_header(self, key: str, member: IO[bytes]) -> _ArrayHeader:
        """Read and validate the header, leaving `member` positioned at the array's data."""
        if npy.read_magic(member) == (1, 0):
            header = _ArrayHeader(*npy.read_array_header_1_0(member))
        else:
            header = _ArrayHeader(*npy.read_array_header_2_0(member))
        shape, _, dtype = header
        if dtype.hasobject:
            raise ValueError(f"{key} holds pickled objects; save it with a numeric or string dtype")

        declared_bytes = math.prod(shape) * dtype.itemsize
        member_info = self.archive.getinfo(f"{key}.npy")
        available_bytes = member_info.file_size
        if member_info.compress_type == zipfile.ZIP_STORED:
            available_bytes = min(available_bytes, get_max_decompressed_size(self.path))
        # The size limit applies to the uint8 pixels that floats are converted to.
        bytes_per_pixel = dtype.itemsize if dtype.kind == "f" else 1
        check_declared_size(self.path, declared_bytes, available_bytes, bytes_per_pixel)
        if min(shape, default=0) < 0 or member.tell() + declared_bytes != member_info.file_size:
            raise ValueError(f"the size of {key} disagrees with its header")
        return header


def _restore_pixels(array: np.ndarray | LazyArray, manifest: Manifest) -> np.ndarray:
    """Convert the writer's channels-first floats in [-1, 1] back to uint8 N×H×W×C."""
    height, width, channels = manifest.image_shape
    pixels = to_uint8(array, SIGNED_UNIT_SCALE).reshape(len(array), channels, height, width)
    return pixels.transpose(0, 2, 3, 1)
