"""Trains students on stored soft labels, each together with its control."""

import logging
from dataclasses import replace

import numpy as np
import torch

from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import NO_LABEL, PreparedDataset
from stillhouse.artifacts.soft_labels import TRANSFER_SPLITS, SoftLabelStore
from stillhouse.config.training import StudentConfig
from stillhouse.models.architectures import build_network
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.models.weights import resolve_weights_path
from stillhouse.training.augmentation import AugmentationParams
from stillhouse.training.batches import (
    BatchLoader,
    OutputsByView,
    StepSchedule,
    oversample_rare_classes,
)
from stillhouse.training.builders import (
    build_labelled_loader,
    build_model_spec,
    build_supervised_members,
)
from stillhouse.training.checkpoints import Checkpoint
from stillhouse.training.objective import MemberConfig
from stillhouse.training.scoring import evaluate_and_calibrate
from stillhouse.training.soft_labels import get_stored_augmentation
from stillhouse.training.trainer import train_models
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)

STUDENT_VIEW_STREAM = 2  # makes a student's own views independent of the stored ones


def train_student(
    name: str,
    config: StudentConfig,
    dataset: PreparedDataset,
    store: SoftLabelStore,
    device_context: DeviceContext,
    checkpoint: Checkpoint | None = None,
) -> list[tuple[Classifier, ModelPredictions]]:
    """Return the calibrated distilled model of each seed, and then the control of each seed."""
    model_spec = build_model_spec(config, dataset, paths.CUSTOM_STUDENTS_DIRECTORY)
    transfer_loader = build_transfer_loader(config, dataset, store)
    weights_path = resolve_weights_path(config, paths.CUSTOM_STUDENTS_DIRECTORY)
    if config.feature_weight and "features" not in store.arrays:
        logger.warning("The soft labels have no teacher features, so feature_weight has no effect.")

    distilled_members = build_distilled_members(config)
    control_members = build_control_members(config)
    if len(dataset.get_indices("unlabelled")):
        # A control cannot learn from unlabelled images, so it needs separate batches.
        control_loader = _build_control_loader(config, dataset, transfer_loader)
        runs = [
            (name, distilled_members, transfer_loader),
            (f"{name}-control", control_members, control_loader),
        ]
    else:
        runs = [(name, distilled_members + control_members, transfer_loader)]

    scored_models = []
    for run_name, members, loader in runs:
        result = train_models(
            model_spec,
            members,
            loader,
            device_context,
            weights_path=weights_path,
            name=run_name,
            validation_dataset=dataset,
            checkpoint=checkpoint,
        )
        for index, member in enumerate(members):
            model = Classifier(model_spec, [result.model.extract_member(index)])
            role = "distilled" if member.loss else "control"
            learning_curve = result.validation_error_rates[index]
            predictions = evaluate_and_calibrate(
                model, dataset, device_context, role, member.seed, learning_curve
            )
            scored_models.append((model, predictions))
    return scored_models


def build_distilled_members(config: StudentConfig) -> list[MemberConfig]:
    """Return a member for each seed that trains on soft labels, without label smoothing."""
    return [
        replace(
            member,
            loss=config.loss,
            temperature=config.temperature,
            hard_weight=config.hard_weight,
            feature_weight=config.feature_weight,
            label_smoothing=0.0,
        )
        for member in build_supervised_members(config)
    ]


def build_control_members(config: StudentConfig) -> list[MemberConfig]:
    """Return a member for each seed that trains on hard labels only."""
    learning_rate = config.control_learning_rate or config.learning_rate
    members = build_supervised_members(config)
    return [replace(member, learning_rate=learning_rate) for member in members]


def validate_student_config(config: StudentConfig, dataset: PreparedDataset) -> None:
    """Raise StillhouseError if the architecture, `omit_classes` or `loss` cannot be trained.

    It needs no soft labels, so it can run before the teacher trains.
    """
    if config.timm_name:
        model_spec = build_model_spec(config, dataset, paths.CUSTOM_STUDENTS_DIRECTORY)
        weights_path = resolve_weights_path(config, paths.CUSTOM_STUDENTS_DIRECTORY)
        build_network(model_spec, 0, weights_path)
    _select_training_indices(config, dataset.classes, dataset.get_labels("train"))
    _validate_loss(config, dataset)


def build_transfer_loader(
    config: StudentConfig, dataset: PreparedDataset, store: SoftLabelStore
) -> BatchLoader:
    """Return a loader of the train and unlabelled images with the teacher's outputs.

    Without `config.augment`, it replays the stored views up to `config.view_strength`. With it,
    each pass gets a new view, and an image's target is the teacher's mean output for that image:
    over the unaugmented image and, unless they use mixup, its stored views.

    Raises:
        StillhouseError: If `config.loss` or `config.omit_classes` does not suit the data or views.
    """
    _validate_loss(config, dataset)
    indices = dataset.get_indices(*TRANSFER_SPLITS)  # the train split comes first
    seed = store.metadata["seed"]
    assert dataset.samples.labels is not None
    is_labelled = np.arange(len(indices)) < len(dataset.get_indices("train"))
    labels = np.where(is_labelled, dataset.samples.labels[indices], NO_LABEL)

    unaugmented_logits = store.arrays["plain"][indices]
    stored_outputs = [[unaugmented_logits, *store.arrays["logits"]]]
    if config.feature_weight and "features" in store.arrays:
        stored_outputs.append(list(store.arrays["features"]))

    # For sampling, an unlabelled image has the class that the teacher predicts.
    sampling_labels = np.where(labels < 0, unaugmented_logits.argmax(1), labels)
    selected_indices = _select_training_indices(config, dataset.classes, sampling_labels)
    sample_indices = oversample_rare_classes(selected_indices, sampling_labels)
    schedule = StepSchedule.from_epochs(config.epochs, config.batch_size, len(selected_indices))

    stored_augmentation = get_stored_augmentation(store)
    teacher_outputs: list[OutputsByView]
    if config.augment:
        max_view_index = schedule.count_passes(len(sample_indices))
        limits = config.augment.scale_limits(config.view_strength)
        augmentation = AugmentationParams.sample(
            limits, max_view_index, len(indices), seed, STUDENT_VIEW_STREAM
        )
        if stored_augmentation.config.mixup:
            # A stored view shows a blend with another image, so only view 0 describes this one.
            stored_outputs = [outputs[:1] for outputs in stored_outputs]
        teacher_outputs = [_MeanOutputs(outputs, augmentation) for outputs in stored_outputs]
    else:
        augmentation = stored_augmentation
        max_view_index = int((augmentation.strengths <= config.view_strength + 1e-6).sum())
        teacher_outputs = list(stored_outputs)

    if config.omit_classes and augmentation.config.mixup and max_view_index:
        raise StillhouseError(
            f"params.yaml: mixup={augmentation.config.mixup:g} would blend images of omit_classes "
            "into the training views. Set mixup, or this student's view_strength, to 0.",
            reason="mixup_with_omit_classes",
        )
    return BatchLoader(
        images=dataset.samples.images,
        indices=indices,
        labels=labels,
        class_count=len(dataset.classes),
        augmentation=augmentation,
        max_view_index=max_view_index,
        schedule=schedule,
        seed=seed,
        sample_indices=sample_indices,
        teacher_outputs=teacher_outputs,
    )


class _MeanOutputs:
    """The teacher's outputs for views that it has not seen, as `OutputsByView`.

    Each image gets the mean of its stored outputs, blended as a view's mixup blends the pixels.
    """

    def __init__(self, stored_outputs: list[np.ndarray], augmentation: AugmentationParams) -> None:
        self._means = torch.from_numpy(np.mean(stored_outputs, axis=0, dtype=np.float32))
        self._augmentation = augmentation
        # The loader asks for one view many times in a row.
        self._cached_view_index = 0
        self._cached_outputs = self._means.numpy()

    def __getitem__(self, view_index: int) -> np.ndarray:
        if view_index != self._cached_view_index:
            cpu = DeviceContext(torch.device("cpu"))
            blended = self._augmentation.apply_mixup(view_index, self._means, slice(None), cpu)
            self._cached_outputs = blended.numpy()
            self._cached_view_index = view_index
        return self._cached_outputs


def _build_control_loader(
    config: StudentConfig, dataset: PreparedDataset, transfer_loader: BatchLoader
) -> BatchLoader:
    """Return a loader of the labelled images only, with the schedule of `transfer_loader`."""
    train_indices = dataset.get_indices("train")
    train_labels = transfer_loader.labels[: len(train_indices)]
    indices = train_indices[_select_training_indices(config, dataset.classes, train_labels)]
    limits = None
    if transfer_loader.max_view_index:
        # The limits of a student's own views already include `view_strength`.
        strength = 1 if config.augment else config.view_strength
        limits = transfer_loader.augmentation.config.scale_limits(strength)
    return build_labelled_loader(
        dataset, indices, transfer_loader.schedule, transfer_loader.seed, limits
    )


def _validate_loss(config: StudentConfig, dataset: PreparedDataset) -> None:
    if config.loss == "standardised" and len(dataset.classes) < 3:
        raise StillhouseError(
            "params.yaml: loss=standardised needs at least 3 classes, because two z-scored logits "
            "are always -1 and 1. Set loss to kl.",
            reason="unsuitable_loss",
        )


def _select_training_indices(
    config: StudentConfig, class_names: list[str], labels: np.ndarray
) -> np.ndarray:
    """Return the indices of `labels` whose class is not in `config.omit_classes`.

    Raises:
        StillhouseError: If a class name is unknown, or fewer than 2 images remain.
    """
    omitted_names = [str(name) for name in config.omit_classes]
    unknown_names = [name for name in omitted_names if name not in class_names]
    if unknown_names:
        raise StillhouseError(
            f"params.yaml: omit_classes has the unknown classes {unknown_names}. "
            f"The dataset's classes are: {', '.join(class_names)}.",
            reason="invalid_omit_classes",
        )
    omitted_labels = [class_names.index(name) for name in omitted_names]
    indices = np.flatnonzero(~np.isin(labels, omitted_labels))
    if len(indices) < 2:
        raise StillhouseError(
            f"params.yaml: omit_classes={omitted_names} leaves {len(indices)} training images, "
            "and at least 2 are required. Omit fewer classes.",
            reason="invalid_omit_classes",
        )
    return indices
