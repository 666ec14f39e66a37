"""The IDX format of MNIST, QMNIST and EMNIST.

A file is `00 00 type ndim`, then `ndim` big-endian uint32 sizes, then the big-endian values.
Images and labels are separate files, which are paired by name.
"""

import math
import re
import struct
from pathlib import Path, PurePosixPath

import numpy as np

from stillhouse.artifacts.dataset import Dataset
from stillhouse.data.codec.emnist import apply_emnist_conventions
from stillhouse.data.codec.labels import to_label_vector
from stillhouse.data.codec.pixels import convert_to_images
from stillhouse.data.codec.records import RecordBatch, SourceFiles
from stillhouse.data.codec.split_names import infer_split
from stillhouse.data.codec.streams import (
    COMPRESSION_SUFFIX_PATTERN,
    check_declared_size,
    get_max_decompressed_size,
    open_decompressed,
    read_exactly,
)
from stillhouse.utils.errors import StillhouseError

SINGLE_FILE_SUFFIXES = ()
FILENAME_PATTERN = re.compile(
    rf"[-._]idx\d?([-._][a-z]+)?{COMPRESSION_SUFFIX_PATTERN}", re.IGNORECASE
)

_DTYPE_BY_TYPE_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ROLE_PATTERN = re.compile(r"(?P<prefix>.*)(?P<role>image|label)s?", re.IGNORECASE)


def matches_header(header: bytes) -> bool:
    if len(header) < 4 or not header.startswith(b"\0\0"):
        return False
    type_code, ndim = header[2:4]
    return type_code in _DTYPE_BY_TYPE_CODE and 1 <= ndim <= 4


def read_batches(source: SourceFiles) -> list[RecordBatch]:
    """Return one batch for each images file, with the labels of its paired file."""
    image_files, label_files = _pair_files(source)
    batches = []
    for pair_key, relative_path in image_files.items():
        path = source.root / relative_path
        split = infer_split(relative_path)
        labels = None
        if pair_key in label_files:
            labels = _read_labels(source.root / label_files[pair_key])
        elif label_files and split != "unlabelled":
            raise StillhouseError(
                f"{path} has no labels file in its directory. Restore that file.",
                reason="missing_labels_file",
            )
        batches.append(RecordBatch(path, split, read_array(path), labels))

    unpaired_keys = label_files.keys() - image_files.keys()
    if unpaired_keys:
        path = source.root / label_files[min(unpaired_keys)]
        raise StillhouseError(
            f"{path} holds only labels. Pass a directory that also has the images file.",
            reason="missing_images_file",
        )
    batches = convert_to_images(batches, source.options.depth)
    return [apply_emnist_conventions(batch) for batch in batches]


def write_dataset(dataset: Dataset, directory: Path) -> None:
    """Write an images file and a labels file for each split, under MNIST's official names."""
    if len(dataset.classes) <= 256:
        label_dtype, label_type_name = "u1", "ubyte"
    else:
        label_dtype, label_type_name = ">i4", "int"
    for split_name, split in dataset.splits.items():
        prefix = "t10k" if split_name == "test" else split_name
        images = split.images[..., 0] if split.images.shape[3] == 1 else split.images
        write_array(images, directory / f"{prefix}-images-idx{images.ndim}-ubyte")
        if split.labels is not None:
            labels = split.labels.astype(label_dtype)
            write_array(labels, directory / f"{prefix}-labels-idx1-{label_type_name}")


def read_array(path: Path) -> np.ndarray:
    """Read one IDX file, which may be compressed, keeping its big-endian dtype.

    Raises:
        StillhouseError: If the header is invalid or disagrees with the file's length.
    """
    with open_decompressed(path) as stream:
        magic = read_exactly(stream, 4).tobytes()
        if not matches_header(magic):
            raise ValueError(f"it starts with {magic.hex(' ')}, which is not an IDX header")
        type_code, ndim = magic[2:]
        shape = read_exactly(stream, 4 * ndim).view(">u4").tolist()
        dtype = np.dtype(_DTYPE_BY_TYPE_CODE[type_code])
        byte_count = math.prod(shape) * dtype.itemsize
        check_declared_size(path, byte_count, get_max_decompressed_size(path))
        array = read_exactly(stream, byte_count).view(dtype).reshape(shape)
        if stream.read(1):
            raise ValueError("it holds more data than its header declares")
        return array


def write_array(array: np.ndarray, path: Path) -> None:
    """Write one uncompressed IDX file. A multi-byte dtype must already be big-endian."""
    type_code = next(code for code, dtype in _DTYPE_BY_TYPE_CODE.items() if array.dtype == dtype)
    with path.open("wb") as stream:
        stream.write(struct.pack(f">xxBB{array.ndim}I", type_code, array.ndim, *array.shape))
        stream.write(np.ascontiguousarray(array).data)


def _read_labels(path: Path) -> np.ndarray:
    labels = read_array(path)
    is_qmnist = labels.shape[1:] == (8,) and labels.dtype == ">i4"  # column 0 is the class
    return labels[:, 0] if is_qmnist else to_label_vector(labels, path)


def _pair_files(source: SourceFiles) -> tuple[dict[str, str], dict[str, str]]:
    """Return the relative paths of the images files and of the labels files, by pair key."""
    image_files: dict[str, str] = {}
    label_files: dict[str, str] = {}
    for relative_path in source.relative_paths:
        pair_key, role = _parse_filename(relative_path)
        files = label_files if role == "label" else image_files
        files.setdefault(pair_key, relative_path)

    if len(source.relative_paths) == 1:
        # The source is a single file, so look for its labels among its siblings.
        for path in sorted(source.root.iterdir()):
            pair_key, role = _parse_filename(path.name)
            if role == "label" and pair_key in image_files and FILENAME_PATTERN.search(path.name):
                label_files.setdefault(pair_key, path.name)
    return image_files, label_files


def _parse_filename(relative_path: str) -> tuple[str, str]:
    """Return the key that both files of a pair share, and the role: "image" or "label"."""
    path = PurePosixPath(relative_path)
    match = _ROLE_PATTERN.match(path.name)
    if not match:
        return relative_path, "image"
    directory = path.parent
    if FILENAME_PATTERN.search(directory.name):
        # 7-Zip extracts each file into a directory of the same name.
        directory = directory.parent
    return f"{directory}/{match['prefix']}", match["role"].lower()
