"""The MNIST benchmarks: `make bench`. Run them on an idle machine, after the default pipeline."""

import argparse
import gzip
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import scalability
from benchmarks.commands import BASELINE_PYTHON, measure_cli_startup
from benchmarks.formats import measure_formats
from benchmarks.inference import measure_labelling, measure_latency
from benchmarks.measurement import Benchmark, run_benchmarks
from benchmarks.mnist import load_mnist
from benchmarks.time_to_accuracy import measure_time_to_accuracy
from benchmarks.training_throughput import measure_student_training
from stillhouse.models.devices import resolve_device
from stillhouse.utils import paths


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; all by default")
    parser.add_argument("--baseline-python", type=Path, default=BASELINE_PYTHON)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        mnist_directory = Path(directory)
        compress_fetched_mnist(mnist_directory)
        benchmarks = build_benchmarks(mnist_directory, options.baseline_python, options.repeats)
        run_benchmarks(benchmarks, options.names)


def compress_fetched_mnist(output_directory: Path) -> None:
    """Recreate the four official .gz files from the output of the fetch stage."""
    idx_files = list(paths.RAW_DIRECTORY.rglob("*-ubyte"))
    if not idx_files:
        sys.exit(f"{paths.RAW_DIRECTORY} has no MNIST files. Run `make run` first.")
    for idx_file in idx_files:
        content = gzip.compress(idx_file.read_bytes(), compresslevel=1)
        (output_directory / f"{idx_file.name}.gz").write_bytes(content)


def build_benchmarks(
    mnist_directory: Path, baseline_python: Path, repeat_count: int
) -> dict[str, Benchmark]:
    """Return the benchmarks by name. They read the models of the current directory's run."""
    cpu = resolve_device("cpu")
    dataset = load_mnist(mnist_directory)
    benchmarks: dict[str, Benchmark] = {
        "to-99": partial(measure_time_to_accuracy, mnist_directory, cpu, 3 * repeat_count),
        "steps": partial(measure_student_training, dataset, cpu, repeat_count),
        "labelling": partial(measure_labelling, dataset, cpu, repeat_count),
        "latency": measure_latency,
        "formats": partial(measure_formats, mnist_directory, baseline_python, repeat_count),
        "commands": partial(measure_cli_startup, 3 * repeat_count),
    }
    for name, scenario in scalability.SCENARIOS.items():
        benchmarks[name] = partial(scalability.measure_scenario, scenario, dataset)
    return benchmarks


if __name__ == "__main__":
    main()
