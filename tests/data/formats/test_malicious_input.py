"""Crafted and fuzzed files raise a clear error, execute no code and allocate little memory."""

import codecs
import gzip
import io
import os
import pickle
import random
import resource
import shutil
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from support.factories import (
    SINGLE_FILE_SUFFIXES,
    compute_masked_crc,
    frame_record,
    get_load_error,
    make_dataset,
    write_file,
)

import stillhouse
from stillhouse import StillhouseError

FUZZ_ROUND_COUNT = int(os.environ.get("STILLHOUSE_FUZZ_ROUNDS", 150))


class PickledCall:
    """Pickles as a call: the arguments are the return value of `__reduce__`."""

    def __init__(self, *reduce_value):
        self.reduce_value = reduce_value

    def __reduce__(self):
        return self.reduce_value


def test_pickle_executes_no_code(tmp_path):
    marker_path = tmp_path / "executed"
    call = PickledCall(os.mkdir, (str(marker_path),))

    error = get_load_error(write_file(tmp_path / "a.pkl", pickle.dumps((call, [0]))))

    assert error.reason == "unsafe_pickle"
    assert "mkdir" in str(error)
    assert not marker_path.exists()


def test_npz_object_array_executes_no_code(tmp_path):
    marker_path = tmp_path / "executed"
    np.savez(tmp_path / "a.npz", x=np.array([PickledCall(os.mkdir, (str(marker_path),))]))

    error = get_load_error(tmp_path / "a.npz")

    assert error.reason == "corrupt_file"
    assert "pickled objects" in str(error)
    assert not marker_path.exists()


def test_pickle_cannot_make_numpy_dereference_a_pointer(tmp_path):
    state = (1, (1,), np.dtype(object), False, b"\1" * 8)
    forged_array = PickledCall(np.ndarray, ((1,),), state)

    error = get_load_error(write_file(tmp_path / "a.pkl", pickle.dumps((forged_array, [0]))))

    assert error.reason == "corrupt_file"
    assert "dtype '|O8'" in str(error)


def encode_npz_without_data(shape):
    member = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(member, header)
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("x.npy", member.getvalue())
    return stream.getvalue()


LENGTH_4_GIB = struct.pack("<Q", 2**32)
SHAPE_4_GIB = (2**20, 64, 64)
FILES_WITH_OVERSTATED_SIZE = {
    "images-idx3-ubyte": struct.pack(">4I", 2051, *SHAPE_4_GIB),
    "images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 2051, *SHAPE_4_GIB)),
    "a.npz": encode_npz_without_data(SHAPE_4_GIB),
    "bytes.pkl": b"\x80\4" + pickle.BINBYTES8 + LENGTH_4_GIB,
    "bytearray.pkl": b"\x80\5" + pickle.BYTEARRAY8 + LENGTH_4_GIB,
    "frame.pkl": b"\x80\4" + pickle.FRAME + LENGTH_4_GIB,
    "memo.pkl": b"\x80\4N" + pickle.LONG_BINPUT + b"\xff\xff\xff\x1f",
    "a.tfrecord": LENGTH_4_GIB + compute_masked_crc(LENGTH_4_GIB),
}


@pytest.mark.parametrize("filename", FILES_WITH_OVERSTATED_SIZE)
def test_overstated_size_is_rejected_before_allocation(tmp_path, filename):
    path = write_file(tmp_path / filename, FILES_WITH_OVERSTATED_SIZE[filename])
    get_load_error(path)  # keeps lazy imports out of the measurement

    tracemalloc.start()
    try:
        error = get_load_error(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert error.reason == "truncated_file"
    assert peak_bytes < 2**20


@pytest.mark.parametrize("offset", [3, 9, 40, -1], ids=["length", "length_crc", "data", "data_crc"])
def test_flipped_tfrecord_bit_fails_a_crc(tmp_path, offset):
    path = tmp_path / "a.tfrecord"
    stillhouse.save(make_dataset(), path, "tfrecord")
    content = bytearray(path.read_bytes())
    content[offset] ^= 1

    error = get_load_error(write_file(path, bytes(content)))

    assert error.reason == "corrupt_file"
    assert "CRC" in str(error)


def iter_mutations(content):
    """Yield copies of `content` with bytes replaced, inserted, deleted or truncated."""
    rng = random.Random(0)
    for _ in range(FUZZ_ROUND_COUNT):
        mutated = content
        edit_count = rng.choice([1, 1, 2, 5])
        for _ in range(edit_count):
            offset = rng.randrange(len(mutated) + 1)
            inserted = rng.choice([b"", b"\0", b"\xff" * 4, b"9", b"-", b'"', rng.randbytes(1)])
            deleted_count = rng.choice([len(inserted)] * 6 + [0, 1, 10**6])
            mutated = mutated[:offset] + inserted + mutated[offset + deleted_count :]
        yield mutated


def assert_valid_dataset(dataset):
    for split in dataset.splits.values():
        assert split.images.dtype == np.uint8
        assert split.images.shape[3] in (1, 3)
        assert len(set(split.ids)) == len(split) > 0
        if split.labels is not None:
            assert len(split.labels) == len(split)
            assert 0 <= split.labels.min() <= split.labels.max() < len(dataset.classes)


def count_rejections(source, path, contents):
    """Write each of `contents` to `path`, load `source`, and count the `StillhouseError`s.

    Any other exception, or an invalid dataset, fails the test.
    """
    rejection_count = 0
    for content in contents:
        write_file(path, content)
        try:
            dataset = stillhouse.load(source)
        except StillhouseError:
            rejection_count += 1
        else:
            assert_valid_dataset(dataset)
    return rejection_count


@pytest.fixture
def small_dataset():
    return make_dataset(["ant", "bee"], (4, 4, 1), train=3, test=2)


@pytest.mark.parametrize("format_name", SINGLE_FILE_SUFFIXES)
def test_fuzzed_single_file_is_rejected_or_valid(tmp_path, small_dataset, format_name):
    path = tmp_path / f"out{SINGLE_FILE_SUFFIXES[format_name]}"
    stillhouse.save(small_dataset, path, format_name)

    rejection_count = count_rejections(path, path, iter_mutations(path.read_bytes()))

    assert rejection_count > 0


@pytest.mark.parametrize(
    ("format_name", "glob"),
    [
        ("idx", "train-images*"),
        ("idx", "train-labels*"),
        ("pickle", "train.pkl"),
        ("imagefolder", "train/ant/*0.png"),
        ("imagefolder", "stillhouse.json"),
        ("csv", "stillhouse.json"),
    ],
)
def test_directory_with_a_fuzzed_file_is_rejected_or_valid(
    tmp_path, small_dataset, format_name, glob
):
    directory = tmp_path / "out"
    stillhouse.save(small_dataset, directory, format_name)
    path = next(directory.glob(glob))

    rejection_count = count_rejections(directory, path, iter_mutations(path.read_bytes()))

    assert rejection_count > 0


def test_fuzzed_example_with_valid_crcs_is_rejected_or_valid(tmp_path):
    path = tmp_path / "a.tfrecord"
    stillhouse.save(make_dataset(2, (2, 2, 1), train=1), path, "tfrecord")
    record = path.read_bytes()[12:-4]

    rejection_count = count_rejections(path, path, map(frame_record, iter_mutations(record)))

    assert rejection_count > 0


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_fuzzed_archive_is_rejected_or_valid(tmp_path, small_dataset, archive_format):
    stillhouse.save(small_dataset, tmp_path / "out", "pickle")
    path = tmp_path / shutil.make_archive(tmp_path / "a", archive_format, tmp_path / "out")

    rejection_count = count_rejections(path, path, iter_mutations(path.read_bytes()))

    assert rejection_count > 0


def make_shared_tuple_tree(depth):
    """Return nested tuples with 2**depth leaves, which pickle in O(depth) bytes."""
    value = ()
    for _ in range(depth):
        value = (value, value)
    return value


IMAGES = np.zeros((1, 2, 2), np.uint8)
ENCODE_ARGUMENTS = ("a" * 100_000, "latin1")
PICKLE_BOMB_FACTORIES = {
    "shared_bytes": lambda: pickle.dumps((IMAGES, [b"a" * 100_000] * 200_000)),
    "shared_arguments": lambda: pickle.dumps(
        (IMAGES, [PickledCall(codecs.encode, ENCODE_ARGUMENTS) for _ in range(200_000)])
    ),
    "shared_arrays": lambda: pickle.dumps(
        ([np.zeros((256, 256), np.uint8)] * 200_000, [0] * 200_000)
    ),
    "shared_tuples": lambda: pickle.dumps((IMAGES, make_shared_tuple_tree(60))),
    "tuple_key": lambda: b"\x80\2}" + pickle.dumps(make_shared_tuple_tree(60), 2)[2:-1] + b"Ns.",
}


def limit_memory_and_cpu_time():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


@pytest.mark.parametrize("bomb_name", PICKLE_BOMB_FACTORIES)
def test_pickle_bomb_is_rejected_within_memory_and_time_limits(tmp_path, bomb_name):
    path = write_file(tmp_path / "a.pkl.gz", gzip.compress(PICKLE_BOMB_FACTORIES[bomb_name]()))
    command = [sys.executable, "-c", "from stillhouse.cli import main; main()", "inspect", path]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}

    process = subprocess.run(
        command, preexec_fn=limit_memory_and_cpu_time, env=env, capture_output=True, text=True
    )

    # The command prints the message, not the reason code.
    expected_text = "dict key" if bomb_name == "tuple_key" else "the same data repeatedly"
    assert expected_text in process.stderr
