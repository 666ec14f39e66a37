"""Reads Stillhouse's exports with another library, and compares every pixel and label.

    python read_exports.py LIBRARY DIRECTORY...

It runs without Stillhouse. benchmarks/interoperability.py writes the directories.
"""

import json
import pickle
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

# The images and the labels, once for each format that the library reads.
ReadResults = Iterator[tuple[Any, Any]]


def read_with_tensorflow(directory: Path, split: str) -> ReadResults:
    import tensorflow as tf

    shard_prefix = "validation" if split == "test" else split
    shard_files = sorted(tf.io.gfile.glob(f"{directory}/tfrecord/{shard_prefix}-*"))
    feature_spec = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }
    records = tf.data.TFRecordDataset(shard_files)
    examples = [tf.io.parse_single_example(record, feature_spec) for record in records]
    # Inception's input pipeline calls decode_jpeg, which also decodes PNG.
    images = [tf.image.decode_jpeg(example["image/encoded"]) for example in examples]
    labels = [int(example["image/class/label"]) - 1 for example in examples]
    yield images, labels


def read_with_torchvision(directory: Path, split: str) -> ReadResults:
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(directory / "imagefolder" / split)
    # ImageFolder sorts by class. Each file name ends with the image's original index.
    original_indices = [int(Path(path).stem.rpartition("-")[2]) for path, _ in dataset.samples]
    samples = [dataset[index] for index in np.argsort(original_indices)]
    # It always decodes to RGB.
    channel_count = np.load(directory / f"expected-{split}.npz")["images"].shape[3]
    images = [np.asarray(image)[..., :channel_count] for image, _ in samples]
    yield images, [label for _, label in samples]


def read_with_datasets(directory: Path, split: str) -> ReadResults:
    import datasets

    datasets.disable_progress_bars()
    dataset = datasets.load_dataset(str(directory / "parquet"))[split]
    expected_classes = json.loads((directory / "expected-classes.json").read_text())
    assert dataset.features["label"].names == expected_classes
    yield [np.asarray(row["image"]) for row in dataset], list(dataset["label"])


def read_with_pandas(directory: Path, split: str) -> ReadResults:
    import pandas

    table = pandas.read_csv(directory / "csv" / f"{split}.csv")
    yield table.drop(columns="label").to_numpy(), table["label"]


def read_with_numpy(directory: Path, split: str) -> ReadResults:
    assert np.__version__.startswith("1.")
    yield pickle.loads((directory / "pickle" / f"{split}.pkl").read_bytes())

    arrays = np.load(directory / "npz" / "data.npz")
    images = np.rint((arrays[f"{split}_x"] + 1) * 127.5)
    if images.ndim == 4:  # color images are stored as N×C×H×W
        images = images.transpose(0, 2, 3, 1)
    yield images, arrays[f"{split}_y"][:, 0]


READER_BY_LIBRARY = {
    "tensorflow": read_with_tensorflow,
    "torchvision": read_with_torchvision,
    "datasets": read_with_datasets,
    "pandas": read_with_pandas,
    "numpy": read_with_numpy,
}


def main(library: str, *directories: str) -> None:
    image_count = 0
    for directory in map(Path, directories):
        for split in ("train", "test"):
            expected = np.load(directory / f"expected-{split}.npz")
            for images, labels in READER_BY_LIBRARY[library](directory, split):
                np.testing.assert_array_equal(np.ravel(images), expected["images"].ravel())
                np.testing.assert_array_equal(labels, expected["labels"])
                image_count += len(labels)
    print(f"{library} {import_module(library).__version__}: {image_count:,} images read exactly")


if __name__ == "__main__":
    main(*sys.argv[1:])
