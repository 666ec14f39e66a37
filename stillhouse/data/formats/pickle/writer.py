"""Writing `(x, y)` pickles that load under both numpy 1 and numpy 2.

The opcodes are written directly, because numpy 2's own pickles refer to `numpy._core`, which most
releases of numpy 1 lack.
"""

import pickle
import struct
from pathlib import Path
from typing import IO, Any

import numpy as np

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.data.codec.manifest import Manifest

SINGLE_FILE_SUFFIXES = (".pkl", ".pickle")


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Write SPLIT.pkl files into a directory, or one file with every split and the manifest."""
    if path.is_dir():
        for split_name, split in dataset.splits.items():
            _write_pickle([split], path / f"{split_name}.pkl")
    else:
        manifest_json = Manifest.from_dataset(dataset, "pickle").to_bytes()
        _write_pickle(list(dataset.splits.values()), path, trailer=manifest_json)


def _write_pickle(splits: list[Split], path: Path, trailer: bytes = b"") -> None:
    """Write one pair, or a tuple of pairs, and then `trailer`, which `pickle.load` ignores."""
    with path.open("wb") as stream:
        stream.write(pickle.PROTO + bytes([4]))
        if len(splits) > 1:
            stream.write(pickle.MARK)
        for split in splits:
            _write_pair(split, stream)
        if len(splits) > 1:
            stream.write(pickle.TUPLE)
        stream.write(pickle.STOP + trailer)


def _write_pair(split: Split, stream: IO[bytes]) -> None:
    is_grayscale = split.images.shape[3] == 1
    _write_array(split.images[..., 0] if is_grayscale else split.images, stream)
    if split.labels is None:
        stream.write(pickle.NONE)
    else:
        _write_array(split.labels, stream)
    stream.write(pickle.TUPLE2)


def _write_array(array: np.ndarray, stream: IO[bytes]) -> None:
    """Write `ndarray(0).__setstate__((shape, dtype, False, data))` without copying the data."""
    stream.write(pickle.GLOBAL + b"numpy\nndarray\n" + _encode_value((0,)) + pickle.REDUCE)
    stream.write(pickle.MARK + _encode_value(array.shape) + _encode_value(array.dtype))
    stream.write(pickle.NEWFALSE)
    stream.write(pickle.BINBYTES8 + struct.pack("<Q", array.nbytes))
    stream.write(np.ascontiguousarray(array).data)
    stream.write(pickle.TUPLE + pickle.BUILD)


def _encode_value(value: Any) -> bytes:
    """Return the opcodes that push `value`: its pickle without PROTO and STOP."""
    return pickle.dumps(value, protocol=2)[2:-1]
