"""Time to a mean test accuracy of 99% on MNIST, against the recipe of train_mnist_fast.

The baseline is written from its published description. Both train on all 60,000 training images,
and the time runs from building the model to computing its test accuracy.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn

from benchmarks.measurement import BenchmarkResult, time_seeds
from benchmarks.mnist import load_mnist, to_normalized_tensors
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.training import TeacherConfig
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.training.batches import StepSchedule
from stillhouse.training.builders import (
    build_labelled_loader,
    build_model_spec,
    build_supervised_members,
)
from stillhouse.training.trainer import train_models

# The fastest settings that matched train_mnist_fast on images held out of the training split.
CONFIG = TeacherConfig(
    widths=(16, 16, 64, 64), learning_rate=0.12, weight_decay=0.1, label_smoothing=0.1
)
SCHEDULE = StepSchedule(step_count=190, batch_size=192)


def measure_time_to_accuracy(
    mnist_directory: Path, device_context: DeviceContext, seed_count: int
) -> Iterator[BenchmarkResult]:
    dataset = load_mnist(mnist_directory, validation_count=0)
    train_tensors = to_normalized_tensors(dataset["train"], device_context.device)
    test_tensors = to_normalized_tensors(dataset["test"], device_context.device)
    seconds, accuracies = time_seeds(partial(train_stillhouse, dataset, device_context), seed_count)
    baseline_seconds, baseline_accuracies = time_seeds(
        partial(train_baseline, train_tensors, test_tensors), seed_count
    )
    note = f"mean accuracy {mean(accuracies):.2%} against {mean(baseline_accuracies):.2%}"
    yield BenchmarkResult("Train to 99%", seconds, "train_mnist_fast", baseline_seconds, note)


def train_stillhouse(dataset: PreparedDataset, device_context: DeviceContext, seed: int) -> float:
    """Train `CONFIG` for `SCHEDULE` without augmentation, and return its test accuracy."""
    config = replace(CONFIG, seeds=(seed,))
    model_spec = build_model_spec(config, dataset, Path())
    loader = build_labelled_loader(dataset, dataset.get_indices("train"), SCHEDULE, seed, None)
    result = train_models(model_spec, build_supervised_members(config), loader, device_context)
    model = Classifier(model_spec, [result.model.extract_member(0)])
    logits = model.build_predictor(device_context)(torch.from_numpy(dataset["test"].images))
    return float((logits.argmax(1) == dataset.get_labels("test")).mean())


def train_baseline(
    train_tensors: tuple[Tensor, Tensor], test_tensors: tuple[Tensor, Tensor], seed: int
) -> float:
    """Train as tuomaso/train_mnist_fast does, and return the test accuracy.

    That is one epoch of Adam with a one-cycle schedule, on data that is already on the device.
    """
    torch.manual_seed(seed)
    train_images, train_labels = train_tensors
    model = nn.Sequential(
        nn.Conv2d(1, 24, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(24, 32, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(800, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    ).to(train_images.device)
    batches = list(zip(train_images.split(256), train_labels.split(256), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.7, 0.9))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=0.01, total_steps=len(batches), cycle_momentum=False
    )
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        scheduler.step()

    test_images, test_labels = test_tensors
    with torch.no_grad():
        predictions = torch.cat([model(images).argmax(1) for images in test_images.split(2000)])
    return (predictions == test_labels).float().mean().item()
