"""The preset `photos` against its baselines: python -m benchmarks.photos WORKSPACE [BENCHMARK...].

WORKSPACE was created by `stillhouse init --source PHOTOS`, and `stillhouse run` has finished in it.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.commands import BASELINE_PYTHON, Command, run_baseline_script, run_command
from benchmarks.measurement import (
    Benchmark,
    BenchmarkResult,
    run_benchmarks,
    time_call,
    time_median,
)
from stillhouse.artifacts.prepared import PreparedDataset, load_prepared_dataset
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.loading import load_config
from stillhouse.data.preprocessing import DecodeOptions
from stillhouse.data.reader import open_source
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import resolve_device
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.models.weights import resolve_weights_path
from stillhouse.training.batches import BatchLoader
from stillhouse.training.builders import build_model_spec
from stillhouse.training.image_source import ImageSource
from stillhouse.training.scoring import evaluate_and_calibrate
from stillhouse.training.soft_labels import PcaProjection, generate_soft_labels
from stillhouse.training.students import build_distilled_members, build_transfer_loader
from stillhouse.training.teachers import train_teacher
from stillhouse.training.trainer import train_models
from stillhouse.utils import paths

BASELINE_LEARNING_RATES = {"fastai": (0.006, 0.018, 0.054), "timm": (0.0003, 0.001, 0.003)}
STEP_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 1)  # of the preset's step count

# `predict` gets UNIQUE_PHOTO_COUNT × LINKS_PER_PHOTO files at each (width, height).
UNIQUE_PHOTO_COUNT = 40
LINKS_PER_PHOTO = 50
SMALL_PHOTO_SIZE = (512, 384)
LARGE_PHOTO_SIZE = (4000, 3000)
SENSOR_NOISE_STD = 3  # without noise, an upscaled JPEG is unrealistically fast to decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; all by default")
    parser.add_argument("--baseline-python", type=Path, default=BASELINE_PYTHON)
    options = parser.parse_args()
    baseline_python = options.baseline_python.absolute()
    benchmarks: dict[str, Benchmark] = {
        "fine-tuning": partial(measure_fine_tuning, baseline_python),
        "live-teacher": measure_live_teacher,
        "prediction": partial(measure_prediction, baseline_python),
    }
    with chdir(options.workspace):
        run_benchmarks(benchmarks, options.names)


class TrainingMeasurement(NamedTuple):
    seconds: float
    validation_accuracy: float
    test_accuracy: float


class MobileStudent:
    """The current workspace's student `mobile`, with one seed and without its control."""

    def __init__(self) -> None:
        self.pipeline_config = load_config()
        self.config = replace(self.pipeline_config.students["mobile"], seeds=(0,))
        self.dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
        self.device_context = resolve_device("cpu")
        store = load_soft_labels(paths.SOFT_LABELS_FILE, self.dataset)
        self.loader = build_transfer_loader(self.config, self.dataset, store)

    def measure_training(self, loader: BatchLoader) -> TrainingMeasurement:
        """Train on `loader`. Computing the accuracies is not timed."""
        model_spec = build_model_spec(self.config, self.dataset, paths.CUSTOM_STUDENTS_DIRECTORY)
        weights_path = resolve_weights_path(self.config, paths.CUSTOM_STUDENTS_DIRECTORY)
        members = build_distilled_members(self.config)

        def train_classifier() -> Classifier:
            result = train_models(
                model_spec, members, loader, self.device_context, weights_path=weights_path
            )
            return Classifier(model_spec, [result.model.extract_member(0)])

        seconds, model = time_call(train_classifier)
        predictions = evaluate_and_calibrate(
            model, self.dataset, self.device_context, role="distilled", seed=0
        )
        return TrainingMeasurement(
            seconds,
            self._compute_accuracy(predictions.validation_logits, "validation"),
            self._compute_accuracy(predictions.test_logits, "test"),
        )

    def _compute_accuracy(self, logits: np.ndarray, split: str) -> float:
        return float((logits.argmax(1) == self.dataset.get_labels(split)).mean())


def measure_fine_tuning(baseline_python: Path) -> Iterator[BenchmarkResult]:
    """Compare with fastai and a plain timm loop.

    Each baseline gets the same stored pixels and number of passes, and the best of its
    `BASELINE_LEARNING_RATES` on the validation split.
    """
    student = MobileStudent()
    schedule = student.loader.schedule
    runs_by_fraction = {}
    for fraction in STEP_FRACTIONS:
        shortened = replace(schedule, step_count=int(fraction * schedule.step_count))
        loader = replace(student.loader, schedule=shortened)
        runs_by_fraction[fraction] = student.measure_training(loader)

    pass_count = schedule.count_passes(len(student.loader.sample_indices))
    with TemporaryDirectory() as directory:
        arrays_file = Path(directory, "arrays.npz")
        _save_splits(student.dataset, arrays_file)
        for library, learning_rates in BASELINE_LEARNING_RATES.items():
            arguments = library, arrays_file, student.config.timm_name, pass_count
            runs_by_rate = {}
            for rate in learning_rates:
                output = run_baseline_script(baseline_python, "photos.py", *arguments, rate)
                runs_by_rate[rate] = TrainingMeasurement(**output)
            yield from _compare_with_best_run(runs_by_fraction, library, runs_by_rate)


def _save_splits(dataset: PreparedDataset, path: Path) -> None:
    arrays: dict[str, Any] = {}
    for split in ("train", "validation", "test"):
        arrays[f"{split}_images"] = dataset[split].images
        arrays[f"{split}_labels"] = dataset.get_labels(split)
    np.savez(path, **arrays)


def _compare_with_best_run(
    runs_by_fraction: dict[float, TrainingMeasurement],
    library: str,
    baseline_runs_by_rate: dict[float, TrainingMeasurement],
) -> Iterator[BenchmarkResult]:
    """Yield our full run, then our shortest that reaches the baseline's validation accuracy."""
    best_rate, baseline = max(
        baseline_runs_by_rate.items(), key=lambda item: item[1].validation_accuracy
    )
    baseline_name = f"{library} at learning rate {best_rate}"
    full_run = runs_by_fraction[1]
    accuracies = [f"{run.validation_accuracy:.1%}" for run in baseline_runs_by_rate.values()]
    note = (
        f"test accuracy {full_run.test_accuracy:.1%} against {baseline.test_accuracy:.1%}; "
        f"the baseline's validation accuracy at each learning rate: {', '.join(accuracies)}"
    )
    yield BenchmarkResult("Train mobile", full_run.seconds, baseline_name, baseline.seconds, note)

    for fraction, run in runs_by_fraction.items():
        if run.validation_accuracy >= baseline.validation_accuracy:
            task = "Train mobile to the baseline's validation accuracy"
            note = f"{fraction:g} of the steps; test accuracy {run.test_accuracy:.1%}"
            yield BenchmarkResult(task, run.seconds, baseline_name, baseline.seconds, note)
            break


def measure_live_teacher() -> Iterator[BenchmarkResult]:
    """Compare stored soft labels with a teacher that runs on every view that the student sees.

    Both times include training the teacher from an empty feature cache.
    """
    student = MobileStudent()
    dataset = student.dataset
    device_context = student.device_context
    teacher_config = student.pipeline_config.teacher
    soft_labels_config = student.pipeline_config.soft_labels
    loader = student.loader
    with TemporaryDirectory() as directory:
        feature_cache = FeatureCache(Path(directory, "features.db"), code_fingerprint="")
        teacher_seconds, (teacher, _) = time_call(
            lambda: train_teacher(
                teacher_config, dataset, device_context, feature_cache=feature_cache
            )
        )
        teacher_fn = teacher.build_predictor(
            device_context, return_features=True, feature_cache=feature_cache
        )
        input_shape = teacher.model_spec.input_shape
        soft_label_seconds, _ = time_call(
            lambda: generate_soft_labels(
                teacher_fn,
                "teacher",
                dataset,
                soft_labels_config,
                device_context,
                input_shape,
                is_frozen_backbone=True,
            )
        )

        class_count = len(dataset.classes)
        image_source = ImageSource(
            loader.images, loader.indices, input_shape, device_context, loader.augmentation
        )

        @lru_cache(maxsize=1)
        def run_teacher(view_index: int) -> np.ndarray:
            chunks = image_source.iter_chunks(view_index)
            return np.concatenate([teacher_fn(chunk) for chunk in chunks])

        projection = PcaProjection(run_teacher(0)[:, class_count:], soft_labels_config.features)
        live_outputs = [
            _LazyOutputs(lambda view_index: run_teacher(view_index)[:, :class_count]),
            _LazyOutputs(lambda view_index: projection(run_teacher(view_index)[:, class_count:])),
        ]
        stored_run = student.measure_training(loader)
        live_run = student.measure_training(replace(loader, teacher_outputs=live_outputs))
    yield BenchmarkResult(
        "Teacher, soft labels and mobile",
        teacher_seconds + soft_label_seconds + stored_run.seconds,
        "a live teacher",
        teacher_seconds + live_run.seconds,
        f"test accuracy {stored_run.test_accuracy:.1%} against {live_run.test_accuracy:.1%}",
    )


class _LazyOutputs:
    """An `OutputsByView` that computes a view's outputs on demand, and caches the last view's."""

    def __init__(self, compute_outputs: Callable[[int], np.ndarray]) -> None:
        self._compute_outputs = lru_cache(maxsize=1)(compute_outputs)

    def __getitem__(self, view_index: int) -> np.ndarray:
        return self._compute_outputs(view_index)


def measure_prediction(baseline_python: Path) -> Iterator[BenchmarkResult]:
    """Time `stillhouse predict` and a torchvision DataLoader on JPEG files, from start to exit."""
    photos = _sample_source_photos()
    model_file = paths.MODELS_DIRECTORY / "mobile.onnx"
    for size, noise_std, repeat_count in (
        (SMALL_PHOTO_SIZE, 0, 3),
        (LARGE_PHOTO_SIZE, SENSOR_NOISE_STD, 1),
    ):
        with TemporaryDirectory() as directory:
            _write_jpegs(photos, Path(directory), size, noise_std)
            file_sizes = [path.stat().st_size for path in Path(directory).iterdir()]
            command: Command = ["stillhouse", "predict", model_file, directory]
            seconds = time_median(partial(run_command, command), repeat_count, warm_up=False)
            run_baseline = partial(
                run_baseline_script, baseline_python, "photos.py", "predict", directory, model_file
            )
            baseline_runs = [time_call(run_baseline) for _ in range(repeat_count)]
        baseline_seconds = median(duration for duration, _ in baseline_runs)
        inference_seconds = median(output["seconds"] for _, output in baseline_runs)
        yield BenchmarkResult(
            f"predict on {len(file_sizes):,} photos of {size[0]}×{size[1]}",
            seconds,
            "a torchvision DataLoader",
            baseline_seconds,
            f"files of {np.mean(file_sizes) / 1e3:,.0f} kB; "
            f"without its imports, the baseline takes {inference_seconds:.3g} s",
        )


def _sample_source_photos() -> list[Image.Image]:
    """Return `UNIQUE_PHOTO_COUNT` evenly spaced images of the source, at `SMALL_PHOTO_SIZE`."""
    data_config = load_config().data
    image_count = sum(load_prepared_dataset(paths.PREPARED_DIRECTORY).source_split_sizes.values())
    stride = max(1, image_count // UNIQUE_PHOTO_COUNT)
    width, height = SMALL_PHOTO_SIZE
    decode_options = DecodeOptions(size=(height, width), fit="resize", channels=3)
    with open_source(data_config.source, decode_options, data_config) as reader:
        images = chain.from_iterable(batch.images for batch in reader.iter_batches())
        sample = islice(images, 0, stride * UNIQUE_PHOTO_COUNT, stride)
        return [Image.fromarray(pixels) for pixels in sample]


def _write_jpegs(
    photos: list[Image.Image], directory: Path, size: tuple[int, int], noise_std: float
) -> None:
    """Write each photo at `size`, which is (width, height), under `LINKS_PER_PHOTO` names."""
    rng = np.random.default_rng(0)
    width, height = size
    for photo_index, photo in enumerate(photos):
        noise = rng.normal(0, noise_std, (height, width, 1))
        pixels = (np.asarray(photo.resize(size)) + noise).clip(0, 255).astype(np.uint8)
        jpeg_file = directory / f"{photo_index}-0.jpg"
        Image.fromarray(pixels).save(jpeg_file, quality=90)
        for link_index in range(1, LINKS_PER_PHOTO):
            (directory / f"{photo_index}-{link_index}.jpg").hardlink_to(jpeg_file)


if __name__ == "__main__":
    main()
