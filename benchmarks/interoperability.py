"""Checks that TensorFlow, torchvision, Hugging Face datasets, pandas and numpy 1 read our exports.

`make consumers` runs it. Each library runs baselines/read_exports.py in its own environment.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.commands import BASELINES_DIRECTORY, build_baseline_env
from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.data.load import load
from stillhouse.data.save import save

FORMAT_NAMES = ("tfrecord", "imagefolder", "parquet", "pickle", "npz", "csv")
SPLIT_SIZES = {"train": 120, "test": 36}
MAX_SOURCE_IMAGES = 1000  # in each split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline_python", help="has the packages in baselines/requirements.txt")
    parser.add_argument("numpy1_python", help="has numpy 1")
    parser.add_argument("source", nargs="?", help="a dataset whose first images are also checked")
    options = parser.parse_args()

    color_dataset = make_random_dataset(["zebra", "T-shirt/top", "ant"], (20, 30, 3))
    datasets = {
        "grayscale": make_random_dataset([str(label) for label in range(12)], (28, 28, 1)),
        "color": add_random_soft_labels(color_dataset),
    }
    if options.source:
        source = load(options.source)
        splits = {name: source[name].take(slice(MAX_SOURCE_IMAGES)) for name in SPLIT_SIZES}
        datasets["source"] = Dataset(source.classes, splits)
    python_by_library = {
        "tensorflow": options.baseline_python,
        "torchvision": options.baseline_python,
        "datasets": options.baseline_python,
        "pandas": options.baseline_python,
        "numpy": options.numpy1_python,
    }

    failed_libraries = []
    with TemporaryDirectory() as temp_directory:
        directories = [Path(temp_directory, name) for name in datasets]
        for dataset, directory in zip(datasets.values(), directories, strict=True):
            write_exports(dataset, directory)
        env = os.environ | build_baseline_env(Path(temp_directory, "cache"))
        for library, python in python_by_library.items():
            command = [python, BASELINES_DIRECTORY / "read_exports.py", library, *directories]
            if subprocess.run(command, env=env).returncode:
                failed_libraries.append(library)
    if failed_libraries:
        sys.exit(f"The check failed for: {', '.join(failed_libraries)}.")


def make_random_dataset(classes: list[str], image_shape: tuple[int, int, int]) -> Dataset:
    rng = np.random.default_rng(0)
    splits = {}
    for name, image_count in SPLIT_SIZES.items():
        images = rng.integers(0, 256, (image_count, *image_shape), dtype=np.uint8)
        labels = np.arange(image_count) % len(classes)
        image_ids = np.array([f"{name}-{index}" for index in range(image_count)], dtype=object)
        splits[name] = Split(images, labels, image_ids)
    return Dataset(classes, splits)


def add_random_soft_labels(dataset: Dataset) -> Dataset:
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(len(dataset.classes)), len(dataset["train"]))
    train = replace(dataset["train"], soft_labels=probabilities.astype(np.float32))
    return Dataset(dataset.classes, {"train": train, "test": dataset["test"]})


def write_exports(dataset: Dataset, directory: Path) -> None:
    """Write `dataset` in each of `FORMAT_NAMES`, and the values that a reader must return."""
    for format_name in FORMAT_NAMES:
        save(dataset, directory / format_name, format_name)
    (directory / "expected-classes.json").write_text(json.dumps(dataset.classes))
    for name in SPLIT_SIZES:
        split = dataset[name]
        assert split.labels is not None
        np.savez(directory / f"expected-{name}.npz", images=split.images, labels=split.labels)


if __name__ == "__main__":
    main()
