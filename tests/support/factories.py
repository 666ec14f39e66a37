"""Factories for small datasets, and for files that are encoded without Stillhouse's writers."""

import io
import struct

import google_crc32c
import numpy as np
import pytest
from PIL import Image

import stillhouse
from stillhouse import Dataset, Split, StillhouseError

SINGLE_FILE_SUFFIXES = {
    "npz": ".npz",
    "pickle": ".pkl",
    "tfrecord": ".tfrecord",
    "csv": ".csv",
    "parquet": ".parquet",
}


def make_random_images(*shape, seed=0):
    """Return uniform uint8 noise of any shape."""
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def make_dataset(classes=10, shape=(28, 28, 1), **split_sizes):
    """Return random images whose labels cycle through `classes`, a count or a list of names."""
    class_names = [str(label) for label in range(classes)] if isinstance(classes, int) else classes
    split_sizes = split_sizes or {"train": 24, "test": 12}
    splits = {}
    for seed, (split_name, image_count) in enumerate(split_sizes.items()):
        images = make_random_images(image_count, *shape, seed=seed)
        labels = None if split_name == "unlabelled" else np.arange(image_count) % len(class_names)
        ids = np.array([f"{split_name}-{index}" for index in range(image_count)], dtype=object)
        splits[split_name] = Split(images, labels, ids)
    return Dataset(class_names, splits)


def write_file(path, content):
    """Write str or bytes, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def encode_image(pixels, format="PNG", **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, format, **options)
    return stream.getvalue()


def create_image_tree(root, *names):
    """Write a distinct 4×4 PNG at each relative path in `names`, and return `root`."""
    for seed, name in enumerate(names):
        write_file(root / name, encode_image(make_random_images(4, 4, seed=seed)))
    return root


def encode_idx(array, type_code=0x08):
    magic = bytes([0, 0, type_code, array.ndim])
    dimensions = struct.pack(f">{array.ndim}I", *array.shape)
    big_endian_array = array.astype(array.dtype.newbyteorder(">"))
    return magic + dimensions + big_endian_array.tobytes()


def compute_masked_crc(content):
    """Return TFRecord's masked CRC-32C as 4 little-endian bytes."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def frame_record(record):
    length = struct.pack("<Q", len(record))
    return length + compute_masked_crc(length) + record + compute_masked_crc(record)


def _encode_varint(value):
    value %= 2**64
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _encode_field(field_number, content):
    """Encode a length-delimited protobuf field."""
    return bytes([field_number << 3 | 2]) + _encode_varint(len(content)) + content


def encode_example(features):
    """Return a framed tf.train.Example of bytes and int features, encoded without protobuf."""
    entries = b""
    for key, value in features.items():
        if isinstance(value, bytes):
            feature = _encode_field(1, _encode_field(1, value))  # bytes_list
        else:
            feature = _encode_field(3, _encode_field(1, _encode_varint(value)))  # int64_list
        entries += _encode_field(1, _encode_field(1, key.encode()) + _encode_field(2, feature))
    return frame_record(_encode_field(1, entries))


def get_label_names(dataset, split="train"):
    """Return the class name of each image in `split`."""
    return [dataset.classes[label] for label in dataset[split].labels]


def get_load_error(source, **options):
    """Return the `StillhouseError` that loading `source` must raise."""
    with pytest.raises(StillhouseError) as exc_info:
        stillhouse.load(source, **options)
    return exc_info.value
