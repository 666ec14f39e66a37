"""A trained model's logits for the held-out images, and its temperature scaling."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.models.calibration import fit_temperature
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.training.image_source import iter_unaugmented
from stillhouse.training.phases import ProgressCounter


def predict_logits(
    predict_fn: Callable[[Tensor], np.ndarray],
    dataset: PreparedDataset,
    indices: np.ndarray,
    input_shape: tuple[int, ...],
    device_context: DeviceContext,
    progress: ProgressCounter | None = None,
) -> np.ndarray:
    """Return float32 N×classes logits for the unaugmented images at `indices`. N may be 0."""
    if len(indices) == 0:
        return np.empty((0, len(dataset.classes)), np.float32)
    logits = []
    for chunk in iter_unaugmented(dataset.samples.images, indices, input_shape, device_context):
        logits.append(predict_fn(chunk))
        if progress:
            progress.add(len(chunk))
    return np.concatenate(logits)


def get_scored_indices(dataset: PreparedDataset) -> np.ndarray:
    """Return the indices of all images that `evaluate_and_calibrate` runs a model on."""
    labelled_indices = dataset.get_indices("validation", "test")
    return np.concatenate([labelled_indices, dataset.unlabelled_holdout_indices])


def count_scoring_units(dataset: PreparedDataset) -> int:
    """Return how much one call of `evaluate_and_calibrate` adds to its `progress`."""
    calibration_image_count = len(dataset.get_indices("validation"))
    return len(get_scored_indices(dataset)) + calibration_image_count


def evaluate_and_calibrate(
    model: Classifier,
    dataset: PreparedDataset,
    device_context: DeviceContext,
    role: str,
    seed: int,
    learning_curve: Sequence[float] | np.ndarray = (),
    feature_cache: FeatureCache | None = None,
    progress: ProgressCounter | None = None,
) -> ModelPredictions:
    """Return the model's held-out logits, and set its temperature from the validation logits.

    The model runs in float32, whatever it was trained in. The exception is a fully frozen
    backbone, which keeps the precision of soft labelling and so shares its cached features.
    """
    is_frozen_backbone = model.model_spec.frozen == "all"
    model_context = device_context if is_frozen_backbone else DeviceContext(device_context.device)
    predict_fn = model.build_predictor(model_context, feature_cache=feature_cache)
    input_shape = model.model_spec.input_shape

    def predict_split(indices: np.ndarray) -> np.ndarray:
        return predict_logits(predict_fn, dataset, indices, input_shape, device_context, progress)

    validation_logits = predict_split(dataset.get_indices("validation"))
    test_logits = predict_split(dataset.get_indices("test"))
    holdout_logits = predict_split(dataset.unlabelled_holdout_indices)
    mac_count = model.count_macs()
    temperature = fit_temperature(validation_logits, dataset.get_labels("validation"))
    model.model_spec = replace(model.model_spec, temperature=temperature)
    if progress:
        progress.add(len(validation_logits))
    return ModelPredictions(
        role=role,
        seed=seed,
        parameter_count=model.count_parameters(),
        mac_count=mac_count,
        validation_logits=validation_logits,
        test_logits=test_logits,
        learning_curve=np.asarray(learning_curve, np.float32),
        unlabelled_holdout_logits=holdout_logits,
        temperature=temperature,
    )
