"""Trains and scores one stack of trials. This is all that a worker runs."""

import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import torch

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.artifacts.soft_labels import SoftLabelStore
from stillhouse.config.training import StudentConfig
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.evaluation.selection import compute_selection_score, count_disagreements
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext, resolve_device
from stillhouse.models.weights import resolve_weights_path
from stillhouse.sweep.results import TrialResult
from stillhouse.training.builders import build_model_spec
from stillhouse.training.scoring import predict_logits
from stillhouse.training.students import build_distilled_members, build_transfer_loader
from stillhouse.training.trainer import train_models


@dataclass(frozen=True, eq=False)
class TrialInputs:
    """Everything that trials read, so that a worker needs no shared disk."""

    dataset: PreparedDataset
    store: SoftLabelStore
    custom_files: dict[str, bytes]  # the contents of custom/students, by relative path

    def to_shareable(self) -> Self:
        """Return a version with plain arrays: Ray's tasks share those, but copy a memory map."""
        samples = replace(self.dataset.samples, images=np.asarray(self.dataset.samples.images))
        return replace(self, dataset=replace(self.dataset, samples=samples, source_labels=None))


def run_stack(
    inputs: TrialInputs, trials: list[StudentConfig], device: str | None
) -> list[TrialResult]:
    """Return a result for each of `trials`, which may differ only in `PER_MEMBER_FIELDS`."""
    results = _train_and_score(inputs, trials, device)
    if len(trials) == 1:
        return results
    # A NaN can spread into another member's channels, so a failed trial is repeated alone.
    return [
        _train_and_score(inputs, [trial], device)[0] if result.has_failed else result
        for trial, result in zip(trials, results, strict=True)
    ]


def _train_and_score(
    inputs: TrialInputs, trials: list[StudentConfig], device: str | None
) -> list[TrialResult]:
    torch.set_num_threads(1)
    # Ray shares the arrays read-only. torch warns about that, although nothing writes to them.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    device_context = resolve_device(device)
    members = [member for trial in trials for member in build_distilled_members(trial)]
    # The batches carry the teacher's features if any trial needs them.
    loader_config = max(trials, key=lambda trial: trial.feature_weight)

    with TemporaryDirectory() as directory_name:
        custom_directory = Path(directory_name)
        for name, content in inputs.custom_files.items():
            path = custom_directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        model_spec = build_model_spec(trials[0], inputs.dataset, custom_directory)
        result = train_models(
            model_spec,
            members,
            build_transfer_loader(loader_config, inputs.dataset, inputs.store),
            device_context,
            weights_path=resolve_weights_path(trials[0], custom_directory),
            allow_divergence=True,
        )
        networks = [result.model.extract_member(index) for index in range(len(trials))]

    return [
        _score_trial(Classifier(model_spec, [network]), losses, inputs, device_context)
        for network, losses in zip(networks, result.losses, strict=True)
    ]


def _score_trial(
    model: Classifier, losses: np.ndarray, inputs: TrialInputs, device_context: DeviceContext
) -> TrialResult:
    """Score the model in float32 on the validation split and the unlabelled holdout."""
    dataset = inputs.dataset
    predict_fn = model.build_predictor(DeviceContext(device_context.device))
    input_shape = model.model_spec.input_shape
    validation_indices = dataset.get_indices("validation")
    logits = predict_logits(predict_fn, dataset, validation_indices, input_shape, device_context)
    if not (math.isfinite(losses.sum()) and np.isfinite(logits).all()):
        return TrialResult(model.count_parameters())

    labels = dataset.get_labels("validation")
    metrics = ClassificationMetrics.from_predictions(dataset.classes, labels, logits.argmax(1))
    holdout = dataset.unlabelled_holdout_indices
    holdout_logits = predict_logits(predict_fn, dataset, holdout, input_shape, device_context)
    disagreement_count = count_disagreements(holdout_logits, inputs.store.arrays["plain"][holdout])
    score = compute_selection_score(metrics, disagreement_count)
    return TrialResult(model.count_parameters(), int(metrics.error_count), score)
