"""Compares losses, augmentations and ensembles on tiny-mlp: python -m benchmarks.ablations.

It reads the default run's prepared dataset, and trains its own teacher. Each row has the setting
with fewer validation errors: of `TEMPERATURES`, or for a control, of `LABEL_SMOOTHING_VALUES`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from stillhouse.artifacts.prepared import PreparedDataset, load_prepared_dataset
from stillhouse.config.training import (
    AugmentationConfig,
    SoftLabelsConfig,
    StudentConfig,
    TeacherConfig,
)
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext, resolve_device
from stillhouse.training.builders import build_model_spec, build_supervised_members
from stillhouse.training.losses import LOSSES
from stillhouse.training.objective import MemberConfig
from stillhouse.training.scoring import evaluate_and_calibrate
from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.students import build_distilled_members, build_transfer_loader
from stillhouse.training.teachers import train_teacher
from stillhouse.training.trainer import train_models
from stillhouse.utils import paths

TEACHER_CONFIG = TeacherConfig(
    widths=(32, 64, 64, 128),
    strides=(2, 2, 1, 2),
    epochs=32,
    batch_size=256,
    weight_decay=0.1,
    label_smoothing=0.02,
    augment=AugmentationConfig(elastic=0.15),
    seeds=(0, 1, 2),
)
STUDENT_CONFIG = StudentConfig(
    architecture="mlp", widths=(30, 30), epochs=48, learning_rate=0.05, seeds=(0, 1, 2)
)
TEMPERATURES = (1, 4)
LABEL_SMOOTHING_VALUES = (0, 0.1)
CONTROL = "control"  # in place of a loss name: hard labels only


def main() -> None:
    device_context = resolve_device()
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    ensemble, _ = train_teacher(TEACHER_CONFIG, dataset, device_context)
    first_member = Classifier(ensemble.model_spec, [ensemble.networks[0]])
    elastic = SoftLabelsConfig(augment=AugmentationConfig(elastic=0.1))
    mixup = SoftLabelsConfig(augment=AugmentationConfig(mixup=0.3))
    ablations = {
        "affine": (first_member, SoftLabelsConfig(), [CONTROL, *LOSSES]),
        "affine, ensemble of 3": (ensemble, SoftLabelsConfig(), ["kl"]),
        "none": (first_member, SoftLabelsConfig(views=0), [CONTROL, "kl"]),
        "affine and elastic": (first_member, elastic, [CONTROL, "kl"]),
        "affine and mixup": (first_member, mixup, [CONTROL, "kl"]),
    }
    print("| Views | Loss | Setting | Validation errors | Test errors |\n|---|---|---|--:|--:|")
    for name, (teacher, soft_labels_config, losses) in ablations.items():
        for cells in compare_losses(teacher, soft_labels_config, losses, dataset, device_context):
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare_losses(
    teacher: Classifier,
    soft_labels_config: SoftLabelsConfig,
    losses: Sequence[str],
    dataset: PreparedDataset,
    device_context: DeviceContext,
) -> Iterator[tuple[str, str, str, str]]:
    """Train every loss, setting and seed as one stacked model.

    Yields:
        For each loss: its name, its best setting, and that setting's mean validation and test
        errors, formatted as table cells.
    """
    members_by_variant = {
        (loss, setting): members
        for loss in losses
        for setting, members in build_members_by_setting(loss).items()
    }
    all_members = [member for members in members_by_variant.values() for member in members]
    store = generate_soft_labels(
        teacher.build_predictor(device_context),
        "teacher",
        dataset,
        soft_labels_config,
        device_context,
    )
    model_spec = build_model_spec(STUDENT_CONFIG, dataset, Path())
    loader = build_transfer_loader(STUDENT_CONFIG, dataset, store)
    stacked_model = train_models(model_spec, all_members, loader, device_context).model

    error_counts = []
    for index in range(len(all_members)):
        model = Classifier(model_spec, [stacked_model.extract_member(index)])
        error_counts.append(count_errors(model, dataset, device_context))
    # variants×seeds×2, averaged over the seeds
    mean_errors = np.reshape(error_counts, (len(members_by_variant), -1, 2)).mean(axis=1)
    errors_by_variant = dict(zip(members_by_variant, mean_errors, strict=True))

    for loss in losses:
        settings = [setting for variant_loss, setting in errors_by_variant if variant_loss == loss]
        best_setting = min(settings, key=lambda setting: errors_by_variant[loss, setting][0])
        validation_errors, test_errors = errors_by_variant[loss, best_setting]
        yield loss, best_setting, f"{validation_errors:.0f}", f"{test_errors:.0f}"


def build_members_by_setting(loss: str) -> dict[str, list[MemberConfig]]:
    """Return a member for each seed, under the description of each setting that `loss` gets."""
    if loss == CONTROL:
        return {
            f"smoothing {value}": build_supervised_members(
                replace(STUDENT_CONFIG, label_smoothing=value)
            )
            for value in LABEL_SMOOTHING_VALUES
        }
    members = build_distilled_members(STUDENT_CONFIG)
    return {
        f"T = {value}": [replace(member, loss=loss, temperature=value) for member in members]
        for value in TEMPERATURES
    }


def count_errors(
    model: Classifier, dataset: PreparedDataset, device_context: DeviceContext
) -> tuple[int, int]:
    """Return the numbers of misclassified validation and test images."""
    predictions = evaluate_and_calibrate(model, dataset, device_context, role="", seed=0)
    is_validation_error = predictions.validation_logits.argmax(1) != dataset.get_labels(
        "validation"
    )
    is_test_error = predictions.test_logits.argmax(1) != dataset.get_labels("test")
    return int(is_validation_error.sum()), int(is_test_error.sum())


if __name__ == "__main__":
    main()
