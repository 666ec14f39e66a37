"""Importing an external ONNX classifier as the teacher, after checking `teacher.onnx`."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from scipy.optimize import linear_sum_assignment

from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.artifacts.tensors import save_tensors
from stillhouse.config.training import OnnxConfig
from stillhouse.models.onnx_runtime import OnnxModel
from stillhouse.models.onnx_wrapper import wrap_onnx_model
from stillhouse.utils import resources
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.progress import track_progress

logger = logging.getLogger(__name__)

MIN_Z_SCORE = 3  # of McNemar's test, for an alternative configuration to count as better
PROGRESS_CHUNK_SIZE = 512  # images between progress updates
IMAGENET_NORMALIZATION = {
    "divide": 255,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def import_onnx_teacher(
    onnx_config: OnnxConfig, dataset: PreparedDataset, output_path: Path
) -> ModelPredictions:
    """Validate the teacher, save it with its preprocessing, and return its held-out logits.

    Raises:
        StillhouseError: If the model cannot run with `onnx_config`, is significantly more accurate
            on the validation split with another configuration, or is below `min_accuracy`.
    """
    try:
        model = onnx.load(onnx_config.file)
        content = wrap_onnx_model(model, onnx_config, dataset)
        teacher = OnnxModel(content, resources.get_thread_count("teacher"))
        validation_logits = _compute_logits(
            teacher, dataset, dataset.get_indices("validation"), "validating the ONNX teacher"
        )
    except Exception as error:  # onnx, protobuf and ONNX Runtime share no base class
        problem = f"it cannot be run as configured: {error}"
        raise _build_config_error(onnx_config, problem, "onnx_teacher_incompatible") from None
    _validate_config(model, onnx_config, dataset, validation_logits)
    save_tensors(output_path, "model", {"onnx": np.frombuffer(content, np.uint8)}, {})

    test_logits = _compute_logits(
        teacher, dataset, dataset.get_indices("test"), "scoring the test images"
    )
    holdout_logits = _compute_logits(
        teacher, dataset, dataset.unlabelled_holdout_indices, "scoring the unlabelled holdout"
    )
    return ModelPredictions(
        role="teacher",
        seed=0,
        parameter_count=sum(math.prod(tensor.dims) for tensor in model.graph.initializer),
        mac_count=None,
        validation_logits=validation_logits,
        test_logits=test_logits,
        learning_curve=np.empty(0),
        unlabelled_holdout_logits=holdout_logits,
    )


def _compute_logits(
    model: OnnxModel, dataset: PreparedDataset, indices: np.ndarray, progress_label: str
) -> np.ndarray:
    images = dataset.samples.images
    if len(indices) == 0:
        return model(images, indices)
    chunk_logits = []
    with track_progress(progress_label, len(indices)) as report_progress:
        for start in range(0, len(indices), PROGRESS_CHUNK_SIZE):
            chunk_indices = indices[start : start + PROGRESS_CHUNK_SIZE]
            chunk_logits.append(model(images, chunk_indices))
            report_progress(start + len(chunk_indices))
    return np.concatenate(chunk_logits)


def _validate_config(
    model: onnx.ModelProto, onnx_config: OnnxConfig, dataset: PreparedDataset, logits: np.ndarray
) -> None:
    """Raise if the validation `logits` indicate that `onnx_config` is wrong."""
    # Probabilities sum to less than 1 if the model has classes that the dataset lacks.
    if logits.min() >= 0 and logits.sum(axis=1).max() <= 1.01:
        problem = "it outputs probabilities, so set output: probabilities"
        raise _build_config_error(onnx_config, problem, "onnx_teacher_misconfigured")

    labels = dataset.get_labels("validation")
    predictions = logits.argmax(axis=1)
    is_correct = predictions == labels
    summary = f"its validation accuracy is {is_correct.mean():.1%}"

    alternatives = _predict_with_alternative_configs(model, onnx_config, dataset, predictions)
    best_change = max(alternatives, key=lambda change: (alternatives[change] == labels).sum())
    is_alternative_correct = alternatives[best_change] == labels
    gain = is_alternative_correct.sum() - is_correct.sum()
    discordant_count = (is_alternative_correct != is_correct).sum()
    if gain > MIN_Z_SCORE * math.sqrt(discordant_count):
        problem = (
            f"{summary} as configured, but {is_alternative_correct.mean():.1%} with {best_change}"
        )
        raise _build_config_error(onnx_config, problem, "onnx_teacher_misconfigured")
    if is_correct.mean() < onnx_config.min_accuracy:
        problem = f"{summary}, below min_accuracy ({onnx_config.min_accuracy:.1%})"
        raise _build_config_error(onnx_config, problem, "onnx_teacher_inaccurate")
    logger.info("%s: %s", onnx_config.file, summary)


def _predict_with_alternative_configs(
    model: onnx.ModelProto,
    onnx_config: OnnxConfig,
    dataset: PreparedDataset,
    predictions: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return validation predictions under each common correction, keyed by its description."""
    class_count = len(dataset.classes)
    confusion_matrix = np.zeros((class_count, class_count))
    np.add.at(confusion_matrix, (predictions, dataset.get_labels("validation")), 1)
    _, best_permutation = linear_sum_assignment(-confusion_matrix)
    alternatives = {"classes in another order": best_permutation[predictions]}

    validation_indices = dataset.get_indices("validation")
    changes = _list_preprocessing_changes(onnx_config, dataset)
    for number, change in enumerate(changes, start=1):
        content = wrap_onnx_model(model, replace(onnx_config, **change), dataset)
        alternative_model = OnnxModel(content, resources.get_thread_count("teacher"))
        progress_label = f"trying alternative preprocessing {number} of {len(changes)}"
        logits = _compute_logits(alternative_model, dataset, validation_indices, progress_label)
        description = ", ".join(f"{key}: {value}" for key, value in change.items())
        alternatives[description] = logits.argmax(axis=1)
    return alternatives


def _list_preprocessing_changes(
    onnx_config: OnnxConfig, dataset: PreparedDataset
) -> list[dict[str, Any]]:
    """Return the common normalizations and the other channel order, as `OnnxConfig` fields."""
    pixels = dataset.samples.images[dataset.get_indices("validation")[:1000]] / 255
    dataset_mean = round(float(pixels.mean()), 3)
    dataset_std = round(float(pixels.std()), 3) or 1
    changes: list[dict[str, Any]] = [
        {"divide": 1, "mean": [0], "std": [1]},
        {"divide": 255, "mean": [0], "std": [1]},
        {"divide": 255, "mean": [0.5], "std": [0.5]},
        {"divide": 255, "mean": [dataset_mean], "std": [dataset_std]},
    ]
    if dataset.image_shape[2] == 3:
        changes.append(IMAGENET_NORMALIZATION)
        changes.append({"channels": "RGB" if onnx_config.channels == "BGR" else "BGR"})
    return changes


def _build_config_error(onnx_config: OnnxConfig, problem: str, reason: str) -> StillhouseError:
    return StillhouseError(
        f"{onnx_config.file}: {problem}. Correct teacher.onnx in params.yaml.", reason=reason
    )
