"""Students and controls as one stacked model, against a plain loop that trains one at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from benchmarks import defaults
from benchmarks.measurement import BenchmarkResult, time_median
from benchmarks.mnist import to_normalized_tensors
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.models.architectures import build_network
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.training.builders import build_model_spec, build_supervised_members
from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.students import build_distilled_members, build_transfer_loader
from stillhouse.training.trainer import train_models
from stillhouse.utils import paths

# Neither side augments, so the time is that of the optimizer steps.
CONFIG = replace(defaults.STUDENTS["tiny-mlp"], epochs=8, seeds=(0, 1, 2), view_strength=0)


def measure_student_training(
    dataset: PreparedDataset, device_context: DeviceContext, repeat_count: int
) -> Iterator[BenchmarkResult]:
    teacher_fn = Classifier.load(paths.TEACHER_FILE).build_predictor(device_context)
    soft_labels_config = replace(defaults.SOFT_LABELS, views=0)
    store = generate_soft_labels(teacher_fn, "teacher", dataset, soft_labels_config, device_context)

    model_spec = build_model_spec(CONFIG, dataset, Path())
    members = build_distilled_members(CONFIG) + build_supervised_members(CONFIG)
    loader = build_transfer_loader(CONFIG, dataset, store)
    seconds = time_median(
        partial(train_models, model_spec, members, loader, device_context), repeat_count
    )

    images, labels = to_normalized_tensors(dataset["train"], device_context.device)
    teacher_logits = torch.tensor(store.arrays["plain"][dataset.get_indices("train")]).float()
    soft_targets = (teacher_logits / CONFIG.temperature).softmax(1)

    def train_baseline_model(is_distilled: bool) -> None:
        model = build_network(model_spec)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(CONFIG.epochs):
            for indices in torch.randperm(len(images)).split(CONFIG.batch_size):
                logits = model(images.index_select(0, indices))  # faster than images[indices]
                loss = cross_entropy(logits, labels[indices])
                if is_distilled:
                    soft_loss = cross_entropy(logits / CONFIG.temperature, soft_targets[indices])
                    loss = CONFIG.hard_weight * loss + CONFIG.temperature**2 * soft_loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    def train_baseline_models() -> None:
        for member in members:
            train_baseline_model(is_distilled=member.loss is not None)

    baseline_seconds = time_median(train_baseline_models, repeat_count)
    task = f"tiny-mlp and its control, {len(CONFIG.seeds)} seeds, {CONFIG.epochs} epochs"
    note = f"batch size {CONFIG.batch_size}"
    yield BenchmarkResult(task, seconds, "a plain float32 loop", baseline_seconds, note)
