"""The files in reports/scores: each trained model's held-out logits and learning curve."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.artifacts.tensors import load_tensors, save_tensors
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

_ARTIFACT_KIND = "scores"


@dataclass(frozen=True, eq=False)
class ModelPredictions:
    """The float32 outputs of one model, trained with one seed.

    Attributes:
        role: `teacher`, `member` (of a teacher ensemble), `distilled` or `control`.
        seed: The training seed.
        parameter_count: The number of parameters.
        mac_count: Multiply-accumulate operations per image, or None if unknown.
        validation_logits: N×classes.
        test_logits: N×classes.
        learning_curve: The validation error rate at equal intervals of training.
        unlabelled_holdout_logits: N×classes, for the held-out unlabelled images.
        temperature: The calibration temperature. The saved model divides these logits by it.
        out_of_fold_predictions: For a trained teacher, the class of each training image as
            predicted by a model that was not trained on that image's label.
        label_error_scores: For the same images, 1 minus that model's probability of the label.
    """

    role: str
    seed: int
    parameter_count: int
    mac_count: int | None
    validation_logits: np.ndarray
    test_logits: np.ndarray
    learning_curve: np.ndarray
    unlabelled_holdout_logits: np.ndarray = field(
        default_factory=lambda: np.empty((0, 1), np.float32)
    )
    temperature: float = 1.0
    out_of_fold_predictions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    label_error_scores: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def to_dict(self) -> dict[str, Any]:
        """Return the values under the keys that they have in the file."""
        return {
            "role": self.role,
            "seed": self.seed,
            "parameters": self.parameter_count,
            "multiply_adds": self.mac_count,
            "temperature": self.temperature,
            "validation": self.validation_logits,
            "test": self.test_logits,
            "curve": self.learning_curve,
            "probes": self.unlabelled_holdout_logits,
            "answers": self.out_of_fold_predictions,
            "doubts": self.label_error_scores,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ModelPredictions":
        return cls(
            role=stored["role"],
            seed=stored["seed"],
            parameter_count=stored["parameters"],
            mac_count=stored["multiply_adds"],
            validation_logits=stored["validation"],
            test_logits=stored["test"],
            learning_curve=stored["curve"],
            # Format version 1 lacks the remaining keys.
            unlabelled_holdout_logits=stored.get("probes", np.empty((0, 1), np.float32)),
            temperature=stored.get("temperature", 1.0),
            out_of_fold_predictions=stored.get("answers", np.empty(0, np.int32)),
            label_error_scores=stored.get("doubts", np.empty(0, np.float32)),
        )


# These values of model `i` are stored as the tensors `i.KEY`, and the others in the metadata.
_ARRAY_KEYS = ("validation", "test", "curve", "probes", "answers", "doubts")


def save_predictions(path: Path, predictions: list[ModelPredictions]) -> None:
    arrays = {}
    rows = []
    for index, model_predictions in enumerate(predictions):
        row = model_predictions.to_dict()
        for key in _ARRAY_KEYS:
            arrays[f"{index}.{key}"] = row.pop(key)
        rows.append(row)
    save_tensors(path, _ARTIFACT_KIND, arrays, {"rows": rows})


def load_predictions(path: Path) -> list[ModelPredictions]:
    arrays, metadata = load_tensors(path, _ARTIFACT_KIND)
    rows = metadata["rows"]
    for tensor_name, array in arrays.items():
        index, _, key = tensor_name.partition(".")
        rows[int(index)][key] = array
    return [ModelPredictions.from_dict(row) for row in rows]


def get_predictions_path(name: str) -> Path:
    """Return the predictions file of `name`, which is `teacher` or the name of a student."""
    return paths.SCORES_DIRECTORY / f"{name}.safetensors"


def get_export_record_path(name: str) -> Path:
    """Return the JSON file in which the export stage describes the ONNX files of `name`."""
    return paths.SCORES_DIRECTORY / f"{name}.export.json"


def get_export_logits_path(name: str) -> Path:
    """Return the file in which the export stage stores the logits of the ONNX files of `name`."""
    return paths.SCORES_DIRECTORY / f"{name}.export.safetensors"


def get_model_name(name: str, role: str) -> str:
    """Return the stem of a model's file names."""
    return f"{name}-control" if role == "control" else name


def is_stage_output(path: Path) -> bool:
    """Return whether a file in reports/scores was written by a training or export stage."""
    if path.suffix == ".json":
        return b'"onnx_bytes"' in path.read_bytes()
    kind = "export logits" if path.name.endswith(".export.safetensors") else _ARTIFACT_KIND
    try:
        load_tensors(path, kind, names=())
    except StillhouseError:
        return False
    return True
