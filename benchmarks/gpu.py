"""The GPU benchmark: python -m benchmarks.gpu MNIST_DIRECTORY [BENCHMARK...] [--device DEVICE].

It runs offline and without installation, given Python 3.12, torch, numpy, scipy, safetensors,
Pillow and timm.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import defaults
from benchmarks.measurement import (
    Benchmark,
    BenchmarkResult,
    run_benchmarks,
    time_call,
    time_median,
)
from benchmarks.mnist import load_mnist
from benchmarks.time_to_accuracy import measure_time_to_accuracy
from stillhouse.artifacts.dataset import Split
from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.training import AugmentationConfig, StudentConfig, TeacherConfig
from stillhouse.models.architectures import build_network
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext, resolve_device
from stillhouse.training.batches import StepSchedule
from stillhouse.training.builders import (
    build_labelled_loader,
    build_model_spec,
    build_supervised_members,
)
from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.students import train_student
from stillhouse.training.teachers import train_teacher
from stillhouse.training.trainer import train_models
from stillhouse.utils.errors import StillhouseError

SEED_COUNT = 10
REPEAT_COUNT = 3

# The networks of the preset `photos`. Random weights and pixels take the same time as real ones.
PHOTO_COUNT = 2048
PHOTO_SIZE = 192
PHOTO_TEACHER_SIZE = 168
PHOTO_TEACHER_CONFIG = TeacherConfig(
    architecture="timm:vit_small_patch14_dinov2.lvd142m",
    size=PHOTO_TEACHER_SIZE,
    frozen="all",
    taps=(7, 9, 11),
    widths=(512,),
)
MOBILE_CONFIG = StudentConfig(
    architecture="timm:mobilenetv3_small_100.lamb_in1k", frozen="blocks.3", learning_rate=0.01
)
MOBILE_SCHEDULE = StepSchedule(step_count=128, batch_size=64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist_directory", type=Path, help="holds MNIST's four .gz files")
    parser.add_argument("names", nargs="*", help="the benchmarks to run; all by default")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    try:
        device_context = resolve_device(options.device)
    except StillhouseError as error:
        sys.exit(f"Error: {error}")

    print(f"{device_context.name}, {device_context.precision}, torch {torch.__version__}\n")
    benchmarks: dict[str, Benchmark] = {
        "to-99": partial(
            measure_time_to_accuracy, options.mnist_directory, device_context, SEED_COUNT
        ),
        "default-training": partial(
            measure_default_training, options.mnist_directory, device_context
        ),
        "photo-teacher": partial(measure_photo_teacher, device_context),
        "photo-student": partial(measure_photo_student, device_context),
    }
    run_benchmarks(benchmarks, options.names)


def measure_default_training(
    mnist_directory: Path, device_context: DeviceContext
) -> Iterator[BenchmarkResult]:
    """Time the teacher, the soft labels and each student of the default params.yaml."""
    dataset = load_mnist(mnist_directory)
    teacher_seconds, (teacher, (teacher_predictions,)) = time_call(
        partial(train_teacher, defaults.TEACHER, dataset, device_context)
    )
    note = f"{_count_test_errors(teacher_predictions, dataset)} test errors"
    yield BenchmarkResult("Train the teacher", teacher_seconds, note=note)

    teacher_fn = teacher.build_predictor(device_context, return_features=True)
    generate_store = partial(
        generate_soft_labels, teacher_fn, "teacher", dataset, defaults.SOFT_LABELS, device_context
    )
    store = generate_store()  # also the warm-up
    soft_label_seconds = time_median(generate_store, REPEAT_COUNT, warm_up=False)
    view_count, images_per_view, _ = store.arrays["logits"].shape
    image_count = len(dataset.samples) + view_count * images_per_view
    yield _build_throughput_result("Soft labels, views included", soft_label_seconds, image_count)

    total_seconds = teacher_seconds + soft_label_seconds
    for name, config in defaults.STUDENTS.items():
        seconds, ((_, student_predictions), (_, control_predictions)) = time_call(
            partial(train_student, name, config, dataset, store, device_context)
        )
        total_seconds += seconds
        student_errors = _count_test_errors(student_predictions, dataset)
        control_errors = _count_test_errors(control_predictions, dataset)
        note = f"{student_errors} and {control_errors} test errors"
        yield BenchmarkResult(f"Train {name} and its control", seconds, note=note)
    yield BenchmarkResult("Teacher, soft labels and students in total", total_seconds)


def measure_photo_teacher(device_context: DeviceContext) -> Iterator[BenchmarkResult]:
    dataset = _make_random_photo_dataset()
    model_spec = build_model_spec(PHOTO_TEACHER_CONFIG, dataset, Path())
    predict = Classifier(model_spec, [build_network(model_spec)]).build_predictor(device_context)
    crops = dataset.samples.images[:, :PHOTO_TEACHER_SIZE, :PHOTO_TEACHER_SIZE]
    images = torch.from_numpy(crops.copy())
    seconds = time_median(partial(predict, images), REPEAT_COUNT)
    yield _build_throughput_result("Inference with the photo teacher", seconds, len(images))


def measure_photo_student(device_context: DeviceContext) -> Iterator[BenchmarkResult]:
    dataset = _make_random_photo_dataset()
    model_spec = build_model_spec(MOBILE_CONFIG, dataset, Path())
    members = build_supervised_members(MOBILE_CONFIG)
    loader = build_labelled_loader(
        dataset,
        dataset.get_indices("train"),
        MOBILE_SCHEDULE,
        seed=0,
        augmentation=AugmentationConfig(crop=0.6, flip=True),
    )
    seconds = time_median(
        partial(train_models, model_spec, members, loader, device_context), REPEAT_COUNT
    )
    image_count = MOBILE_SCHEDULE.step_count * MOBILE_SCHEDULE.batch_size
    yield _build_throughput_result("Train mobile", seconds, image_count)


def _make_random_photo_dataset() -> PreparedDataset:
    """Return `PHOTO_COUNT` images of noise, all in the train split."""
    classes = list("abcdef")
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (PHOTO_COUNT, PHOTO_SIZE, PHOTO_SIZE, 3), np.uint8)
    image_ids = np.arange(PHOTO_COUNT)
    return PreparedDataset(
        classes=classes,
        samples=Split(images, image_ids % len(classes), image_ids),
        split_ids=np.zeros(PHOTO_COUNT, np.int8),
        source_split_sizes={},
        fit="resize",
        notes=[],
        unreadable={},
    )


def _count_test_errors(predictions: ModelPredictions, dataset: PreparedDataset) -> int:
    return int((predictions.test_logits.argmax(1) != dataset.get_labels("test")).sum())


def _build_throughput_result(task: str, seconds: float, image_count: int) -> BenchmarkResult:
    return BenchmarkResult(task, seconds, note=f"{image_count / seconds:,.0f} images/s")


if __name__ == "__main__":
    main()
