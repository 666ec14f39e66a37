"""Out-of-fold predictions for the training images, which reveal likely label errors."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.training import TeacherConfig
from stillhouse.models.calibration import fit_temperature
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.models.frozen_encoder import build_frozen_encoder
from stillhouse.models.weights import resolve_weights_path
from stillhouse.training.batches import MIN_STEPS_PER_EPOCH, StepSchedule
from stillhouse.training.builders import build_labelled_loader, build_supervised_members
from stillhouse.training.image_source import iter_unaugmented
from stillhouse.training.phases import ProgressCounter
from stillhouse.training.scoring import predict_logits
from stillhouse.training.trainer import train_models
from stillhouse.utils import paths

FOLD_STEP_DIVISOR = 16  # a fold's model trains for this many times fewer steps than the teacher
RIDGE_PENALTY_PER_FEATURE = 0.5
RIDGE_INTERCEPT_INPUT = 10  # large, so that the penalty barely shrinks the intercept
MAX_STATISTICS_CHUNKS = 16  # feature chunks from which the mean and std are estimated
MAX_CALIBRATION_IMAGES = 10_000


def count_out_of_fold_units(config: TeacherConfig, dataset: PreparedDataset) -> int:
    """Return how much `predict_out_of_fold` adds to its `progress`: the images it processes."""
    image_count = len(dataset.get_indices("train"))
    if config.frozen == "all":
        return 3 * image_count  # one pass each to encode, fit and predict
    schedule = _build_fold_schedule(config, image_count)
    return 2 * schedule.step_count * schedule.batch_size + image_count


def predict_out_of_fold(
    config: TeacherConfig,
    teacher: Classifier,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    feature_cache: FeatureCache | None,
    progress: ProgressCounter,
) -> tuple[np.ndarray, np.ndarray]:
    """Classify each training image with a model that was not fitted to its label.

    Returns:
        The predicted classes (int32), and the label error scores: 1 minus the calibrated
        probability of the given label (float32).
    """
    if config.frozen == "all":
        logits = _predict_leave_one_out(teacher, dataset, device_context, feature_cache, progress)
    else:
        logits = _predict_two_fold(config, teacher, dataset, device_context, progress)
    labels = dataset.get_labels("train")
    temperature = fit_temperature(logits[:MAX_CALIBRATION_IMAGES], labels[:MAX_CALIBRATION_IMAGES])
    probabilities = softmax(logits / np.float32(temperature), axis=-1)
    label_error_scores = 1 - probabilities[np.arange(len(labels)), labels]
    return logits.argmax(1).astype(np.int32), label_error_scores


def _build_fold_schedule(config: TeacherConfig, image_count: int) -> StepSchedule:
    schedule = StepSchedule.from_epochs(config.epochs, config.batch_size, image_count)
    step_count = max(MIN_STEPS_PER_EPOCH, schedule.step_count // FOLD_STEP_DIVISOR)
    return replace(schedule, step_count=step_count)


def _predict_two_fold(
    config: TeacherConfig,
    teacher: Classifier,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    progress: ProgressCounter,
) -> np.ndarray:
    """Train the teacher's architecture briefly on each half of the images, to predict the other."""
    indices = dataset.get_indices("train")
    logits = np.zeros((len(indices), len(dataset.classes)), np.float32)
    # Near-duplicates share a fold.
    duplicate_group_ids = dataset.duplicate_group_ids
    group_ids = indices if duplicate_group_ids is None else duplicate_group_ids[indices]
    fold_ids = np.unique(group_ids, return_inverse=True)[1] % 2
    if not fold_ids.any():  # all images form one group
        return logits

    model_spec = teacher.model_spec
    schedule = _build_fold_schedule(config, len(indices))
    weights_path = resolve_weights_path(config, paths.CUSTOM_TEACHER_DIRECTORY)
    member = build_supervised_members(config)[0]
    for fold_id in (0, 1):
        is_held_out = fold_ids == fold_id
        loader = build_labelled_loader(dataset, indices[~is_held_out], schedule, member.seed, None)
        result = train_models(
            model_spec,
            [member],
            loader,
            device_context,
            weights_path=weights_path,
            allow_divergence=True,
            on_progress=lambda completed_steps: progress.add(schedule.batch_size),
        )
        fold_model = Classifier(model_spec, [result.model.extract_member(0)])
        logits[is_held_out] = predict_logits(
            fold_model.build_predictor(device_context),
            dataset,
            indices[is_held_out],
            model_spec.input_shape,
            device_context,
            progress,
        )
    return np.nan_to_num(logits)


def _predict_leave_one_out(
    teacher: Classifier,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    feature_cache: FeatureCache | None,
    progress: ProgressCounter,
) -> np.ndarray:
    """Fit ridge regression to the backbone's features; leave each image out in closed form."""
    feature_chunks = _encode_training_images(
        teacher, dataset, device_context, feature_cache, progress
    )
    chunk_sizes = [len(features) for features in feature_chunks]
    label_chunks = torch.tensor(dataset.get_labels("train")).split(chunk_sizes)
    one_hot = torch.eye(len(dataset.classes))

    stride = len(feature_chunks) // MAX_STATISTICS_CHUNKS + 1
    sample = torch.cat(feature_chunks[::stride]).float()
    mean = sample.mean(0)
    std = sample.std(0) + 1e-3

    def build_design_matrix(features: Tensor) -> Tensor:
        standardized = (features - mean) / std
        return torch.nn.functional.pad(standardized, (0, 1), value=RIDGE_INTERCEPT_INPUT)

    column_count = len(mean) + 1
    gram = RIDGE_PENALTY_PER_FEATURE * column_count * torch.eye(column_count)
    cross_product = torch.zeros(column_count, len(dataset.classes))
    for features, labels in zip(feature_chunks, label_chunks, strict=True):
        design = build_design_matrix(features)
        gram.addmm_(design.T, design)
        cross_product.addmm_(design.T, one_hot[labels])
        progress.add(len(features))

    inverse_gram = torch.linalg.inv(gram.double()).float()
    predictions = []
    for features, labels in zip(feature_chunks, label_chunks, strict=True):
        design = build_design_matrix(features)
        solved = design @ inverse_gram
        leverage = (solved * design).sum(1, keepdim=True)
        fitted = solved @ cross_product
        predictions.append((fitted - leverage * one_hot[labels]) / (1 - leverage))
        progress.add(len(features))
    return torch.cat(predictions).numpy()


def _encode_training_images(
    teacher: Classifier,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    feature_cache: FeatureCache | None,
    progress: ProgressCounter,
) -> list[Tensor]:
    """Return the backbone's output in float16 chunks of N×features, on the CPU."""
    assert teacher.stem is not None
    encode = build_frozen_encoder(teacher.model_spec, teacher.stem, device_context, feature_cache)
    indices = dataset.get_indices("train")
    input_shape = teacher.model_spec.input_shape
    feature_chunks = []
    for chunk in iter_unaugmented(dataset.samples.images, indices, input_shape, device_context):
        feature_chunks.append(encode(chunk).cpu())
        progress.add(len(chunk))
    return feature_chunks
