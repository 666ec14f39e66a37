"""Whole runs of the preset `digits`, on dataset sizes and CPUs that it was not tuned for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.commands import Command, measure_command, run_command
from benchmarks.measurement import BenchmarkResult
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.data.codec.images import fit_images

ITERATE_BATCHES_SCRIPT = """
import sys
import stillhouse
for batch in stillhouse.Batches(stillhouse.load(sys.argv[1]), "train"):
    pass
"""

# Takes MNIST's training images and labels and the number to generate; returns images and labels.
ImageGenerator = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Scenario:
    """One pipeline run.

    Attributes:
        generate_images: Makes a source of `image_count` images. None runs on MNIST itself.
        overrides: Values for `stillhouse run --set`.
        cpu_count: The CPUs that the run may use. None allows all.
    """

    title: str
    generate_images: ImageGenerator | None = None
    image_count: int = 0
    overrides: tuple[str, ...] = ()
    extra_env: dict[str, str] = field(default_factory=dict)
    cpu_count: int | None = None


def generate_single_digits(
    images: np.ndarray, labels: np.ndarray, image_count: int
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    indices = rng.integers(len(images), size=image_count)
    return _add_noise(images[indices], rng), labels[indices]


def generate_three_digit_numbers(
    images: np.ndarray, labels: np.ndarray, image_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return 16×48 images of three digits side by side, in 500 classes."""
    rng = np.random.default_rng(0)
    ones, tens = rng.integers(len(images), size=(2, image_count))
    hundreds = rng.choice(np.flatnonzero(labels < 5), image_count)
    wide_images = np.concatenate([images[ones], images[tens], images[hundreds]], axis=2)
    resized_images = fit_images(wide_images, (16, 48, 1), "resize")
    number_labels = labels[ones] + 10 * labels[tens] + 100 * labels[hundreds]
    return _add_noise(resized_images, rng), number_labels


def _add_noise(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomize the two lowest bits, so that no two images are exact duplicates."""
    return images ^ rng.integers(4, size=images.shape, dtype=np.uint8)


SCENARIOS = {
    "pipeline": Scenario("MNIST"),
    "large": Scenario(
        "600,000 images",
        generate_single_digits,
        image_count=600_000,
        # Ten times the images get about a tenth of the epochs.
        overrides=(
            "teacher.epochs=1",
            "soft_labels.views=1",
            "students.tiny-mlp.epochs=16",
            "students.wide-mlp.epochs=1",
            "students.tiny-cnn.epochs=1",
        ),
    ),
    "classes": Scenario(
        "10,000 images in 500 classes", generate_three_digit_numbers, image_count=10_000
    ),
    "float32": Scenario(
        "MNIST without bf16",
        extra_env={"STILLHOUSE_PRECISION": "float32", "ONEDNN_MAX_CPU_ISA": "AVX512_CORE"},
    ),
    "one-core": Scenario("MNIST on one core", cpu_count=1),
}


def measure_scenario(scenario: Scenario, mnist: PreparedDataset) -> Iterator[BenchmarkResult]:
    """Time one run in a new workspace, and on a generated source also the other interfaces."""
    with TemporaryDirectory() as directory:
        workspace = Path(directory, "workspace")
        init_command: Command = ["stillhouse", "init", workspace]
        set_options = [f"--set={override}" for override in scenario.overrides]
        commands: dict[str, Command] = {"run": ["stillhouse", "run", *set_options]}
        if scenario.generate_images:
            source = Path(directory, "images.npz")
            images, labels = scenario.generate_images(
                mnist["train"].images, mnist.get_labels("train"), scenario.image_count
            )
            np.savez(source, x=images, y=labels)
            init_command = [*init_command, "--source", source, "--preset", "digits"]
            commands |= {
                "inspect": ["stillhouse", "inspect", source],
                "convert": ["stillhouse", "convert", source, "shards", "--to", "tfrecord"],
                "predict": ["stillhouse", "predict", "models/tiny-cnn.onnx", source],
                "library": ["python", "-c", ITERATE_BATCHES_SCRIPT, source],
            }

        run_command(init_command)
        for name, command in commands.items():
            task = f"{scenario.title}: {name}"
            with _limit_cpu_count(scenario.cpu_count):
                result = measure_command(task, command, workspace, scenario.extra_env)
            yield result


@contextmanager
def _limit_cpu_count(cpu_count: int | None) -> Iterator[None]:
    """Set this thread's CPU affinity, which new threads and subprocesses inherit. Linux only."""
    if cpu_count is None:
        yield
        return
    original_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(original_cpus)[:cpu_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cpus)
