"""Each format's writer and reader, against a baseline library and against bare file I/O.

A write starts from uint8 arrays in memory, and a read ends with them. Every reader gets the files
that Stillhouse wrote, from the page cache. Imports and a warm-up call are not timed.
"""

import shutil
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.commands import build_baseline_env, run_baseline_script
from benchmarks.measurement import BenchmarkResult, time_call, time_median
from stillhouse.artifacts.dataset import Dataset
from stillhouse.data.load import load
from stillhouse.data.save import save

BASELINE_BY_FORMAT = {
    "idx": "numpy",
    "npz": "numpy",
    "pickle": "pickle",
    "imagefolder": "torchvision",
    "tfrecord": "TensorFlow",
    "csv": "pandas",
    "parquet": "Hugging Face datasets",
}


def measure_formats(
    mnist_directory: Path, baseline_python: Path, repeat_count: int
) -> Iterator[BenchmarkResult]:
    """Time every format on MNIST's training split."""
    mnist = load(mnist_directory)
    dataset = Dataset(mnist.classes, {"train": mnist["train"]})
    for format_name in BASELINE_BY_FORMAT:
        with TemporaryDirectory() as directory:
            yield from _measure_format(
                dataset, format_name, Path(directory), baseline_python, repeat_count
            )


def _measure_format(
    dataset: Dataset,
    format_name: str,
    temp_directory: Path,
    baseline_python: Path,
    repeat_count: int,
) -> Iterator[BenchmarkResult]:
    export_directory = temp_directory / "export"  # the input of every read
    output_directory = temp_directory / "output"  # the destination of every timed write
    save(dataset, export_directory, format_name)
    export_files = [str(path) for path in export_directory.rglob("*") if path.is_file()]
    content_by_output_file = {
        str(output_directory / Path(path).relative_to(export_directory)): content
        for path, content in _read_files(export_files).items()
    }

    write = partial(save, dataset, output_directory, format_name)
    seconds = {
        "write": _time_write(write, output_directory, repeat_count),
        "read": time_median(partial(load, export_directory), repeat_count),
    }
    write_bare = partial(_write_files, content_by_output_file)
    bare_seconds = {
        "write": _time_write(write_bare, output_directory, repeat_count),
        "read": time_median(partial(_read_files, export_files), repeat_count),
    }

    arrays_file = temp_directory / "arrays.npz"
    train = dataset["train"]
    assert train.labels is not None
    np.savez(arrays_file, images=train.images[..., 0], labels=train.labels)
    baseline_seconds = run_baseline_script(
        baseline_python,
        "formats.py",
        format_name,
        arrays_file,
        export_directory,
        output_directory,
        repeat_count,
        extra_env=build_baseline_env(temp_directory / "cache"),
    )
    for operation in ("write", "read"):
        yield BenchmarkResult(
            f"{operation} {format_name}",
            seconds[operation],
            BASELINE_BY_FORMAT[format_name],
            baseline_seconds[operation],
            f"bare file I/O {bare_seconds[operation]:.3g} s",
        )


def _time_write(write: Callable[[], object], output_directory: Path, repeat_count: int) -> float:
    """Return the median seconds of `write`. Deleting its output after each call is not timed."""
    durations = []
    for _ in range(1 + repeat_count):
        seconds, _ = time_call(write)
        durations.append(seconds)
        shutil.rmtree(output_directory)
    return statistics.median(durations[1:])  # without the warm-up


# These two take paths as strings, since pathlib's overhead is measurable on 60,000 small files.
def _read_files(paths: Iterable[str]) -> dict[str, bytes]:
    content_by_path = {}
    for path in paths:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content_by_path[path] = file.read()
    return content_by_path


def _write_files(content_by_path: dict[str, bytes]) -> None:
    for directory in {path.rpartition("/")[0] for path in content_by_path}:
        Path(directory).mkdir(parents=True, exist_ok=True)
    for path, content in content_by_path.items():
        with open(path, "wb", buffering=0) as file:  # noqa: PTH123
            file.write(content)
