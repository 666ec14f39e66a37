"""The results of a pipeline run: every model's metrics, distillation's effect and the candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stillhouse.artifacts.predictions import ModelPredictions, get_model_name
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.schema import ReportConfig
from stillhouse.evaluation.gate import GateFailure, is_release_candidate, list_gate_failures
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.evaluation.selection import (
    Candidate,
    SelectionScore,
    compute_selection_score,
    count_disagreements,
    select_model,
)
from stillhouse.evaluation.significance import PairedDifference, compute_paired_difference
from stillhouse.export.decision_shift import build_offset_vector
from stillhouse.export.records import ExportRecord, FileRecord, Int8Record


@dataclass(frozen=True)
class QuantizationResult:
    """The int8 variant of an exported file."""

    kind: str | None  # which tensors are quantized; records of 0.1.0 lack it
    file_bytes: int
    agreement: float  # the fraction of held-out images with the float32 model's top-1 class
    test_error_count: int


@dataclass(frozen=True, eq=False)
class DecisionShift:
    """The offsets with which a file meets `report.min_recall`, and its metrics without them."""

    offsets: Mapping[str, float]  # added to the logits, by class name
    unshifted_validation_metrics: ClassificationMetrics
    unshifted_test_metrics: ClassificationMetrics


@dataclass(frozen=True)
class ExportResult:
    """An exported ONNX file and its result at the quality gate."""

    filename: str  # in models/
    file_bytes: int | None  # None if the model is too large for an ONNX file
    int8: QuantizationResult | None  # the model's int8 file; the teacher has none
    is_eligible: bool  # whether it takes part in model selection
    gate_failures: list[GateFailure]
    is_int8: bool = False
    is_beaten_by_teacher: bool = False  # whose file is smaller, and more accurate on validation
    shift: DecisionShift | None = None


@dataclass(frozen=True, eq=False)
class ModelResult:
    """The evaluation of one model trained with one seed, or with `export`, of that ONNX file."""

    name: str  # "teacher" or a student's name; a control has the name of its student
    predictions: ModelPredictions
    validation_metrics: ClassificationMetrics
    test_metrics: ClassificationMetrics
    teacher_agreement: float  # the fraction of test images with the teacher's top-1 class
    selection_score: SelectionScore
    export: ExportResult | None  # only the first seed is exported


@dataclass(frozen=True, eq=False)
class RunResults:
    dataset: PreparedDataset
    models: list[ModelResult]  # float32, the teacher first
    files: list[ModelResult]  # those of `models` that have an ONNX file, then the int8 files
    candidate: ModelResult  # one of `files`; see `select_candidate`. It may have gate failures
    gains: dict[str, PairedDifference]  # by student name, for the models as trained (unshifted)
    confidence: float  # of the gains' intervals

    @property
    def candidate_export(self) -> ExportResult:
        assert self.candidate.export is not None
        return self.candidate.export


def compute_run_results(
    dataset: PreparedDataset,
    predictions: Mapping[str, Sequence[ModelPredictions]],
    export_records: Mapping[str, Mapping[str, ExportRecord]],
    test_group_keys: np.ndarray,
    config: ReportConfig,
) -> RunResults:
    """Evaluate every model of a run, compare students with controls, and select the candidate.

    Args:
        dataset: The dataset on which the models were trained.
        predictions: Each training stage's output, by "teacher" and then by student name.
        export_records: Each export stage's records by role, under the same names.
        test_group_keys: A key for each test image. Images that share one are not independent.
        config: The quality gate and the confidence level.
    """
    student_names = [name for name in predictions if name != "teacher"]

    models: list[ModelResult] = []
    int8_files = []
    for name, stage_predictions in predictions.items():
        is_eligible = is_release_candidate(name, bool(student_names), config)
        unassigned_records = dict(export_records[name])
        for model_predictions in stage_predictions:
            teacher = models[0] if models else None
            # A role's record describes its first seed, which comes first.
            record = unassigned_records.pop(model_predictions.role, None)
            if record is None:
                models.append(_evaluate_model(name, model_predictions, teacher, dataset))
                continue
            evaluate_file = partial(
                _evaluate_file, name, model_predictions, teacher, dataset, config, record
            )
            models.append(evaluate_file(record.float32, is_eligible))
            # A record of format version 1 has no logits by which to judge its int8 file.
            if record.int8 and record.int8.file.unshifted_logits:
                int8_files.append(evaluate_file(record.int8.file, bool(config.max_bytes)))
    files = [model for model in models if model.export] + int8_files

    test_labels = dataset.get_labels("test")
    gains = {
        name: _compute_gain(predictions[name], test_labels, test_group_keys, config.confidence)
        for name in student_names
    }
    candidate = select_candidate(files, rank_by_bytes=bool(config.max_bytes))
    return RunResults(dataset, models, files, candidate, gains, config.confidence)


def select_candidate(files: Sequence[ModelResult], rank_by_bytes: bool = False) -> ModelResult:
    """Apply `select_model` to the eligible files that pass the quality gate.

    A file that the teacher beats takes part only if no other passes. If none passes, return the
    eligible one with the best score, so that its failures are reported.

    Args:
        rank_by_bytes: Measure size in bytes instead of parameters, which int8 does not reduce.
    """
    exports = [(file, file.export) for file in files if file.export and file.export.is_eligible]
    passing = [(file, export) for file, export in exports if not export.gate_failures]
    if not passing:
        return min(
            (file for file, _ in exports),
            key=lambda file: (file.selection_score.value, file.predictions.parameter_count),
        )
    unbeaten = [(file, export) for file, export in passing if not export.is_beaten_by_teacher]
    finalists = unbeaten or passing

    # A student and its control share one size: a few bytes must not outweigh their scores.
    sizes = {}
    for file, export in finalists:
        size = export.file_bytes if rank_by_bytes else None
        sizes[file.name, export.is_int8] = size or file.predictions.parameter_count
    candidates = [
        Candidate(file.selection_score, sizes[file.name, export.is_int8])
        for file, export in finalists
    ]
    selected_file, _ = finalists[select_model(candidates)]
    return selected_file


def _evaluate_model(
    name: str, predictions: ModelPredictions, teacher: ModelResult | None, dataset: PreparedDataset
) -> ModelResult:
    """Evaluate `predictions`, without an export. `teacher` is None for the teacher itself."""
    validation_metrics = _compute_metrics(dataset, "validation", predictions.validation_logits)
    teacher_predictions = teacher.predictions if teacher else predictions
    holdout_logits = predictions.unlabelled_holdout_logits
    if teacher is None:
        # The teacher always agrees with itself, so it is charged its validation error rate.
        disagreement_count = len(holdout_logits) * (1 - validation_metrics.accuracy)
    else:
        teacher_logits = teacher_predictions.unlabelled_holdout_logits
        disagreement_count = count_disagreements(holdout_logits, teacher_logits)

    test_predictions = predictions.test_logits.argmax(axis=1)
    agrees = test_predictions == teacher_predictions.test_logits.argmax(axis=1)
    return ModelResult(
        name=name,
        predictions=predictions,
        validation_metrics=validation_metrics,
        test_metrics=_compute_metrics(dataset, "test", predictions.test_logits),
        teacher_agreement=float(agrees.mean()),
        selection_score=compute_selection_score(validation_metrics, disagreement_count),
        export=None,
    )


def _evaluate_file(
    name: str,
    trained_predictions: ModelPredictions,
    teacher: ModelResult | None,
    dataset: PreparedDataset,
    config: ReportConfig,
    record: ExportRecord,
    file: FileRecord,
    is_eligible: bool,
) -> ModelResult:
    """Evaluate `file`, which is the float32 or the int8 file of `record`, on its own outputs."""
    predictions = _build_file_predictions(trained_predictions, file, dataset.classes)
    result = _evaluate_model(name, predictions, teacher, dataset)
    metrics = result.validation_metrics
    failures = list_gate_failures(metrics, file.file_bytes, predictions.mac_count, config)

    is_int8 = file is not record.float32
    suffix = "-int8.onnx" if is_int8 else ".onnx"
    export = ExportResult(
        filename=f"{get_model_name(name, predictions.role)}{suffix}",
        file_bytes=file.file_bytes,
        int8=_build_quantization_result(record.int8) if record.int8 else None,
        is_eligible=is_eligible,
        gate_failures=failures,
        is_int8=is_int8,
        is_beaten_by_teacher=_is_beaten_by_teacher(metrics, file.file_bytes, teacher),
        shift=_build_decision_shift(file, dataset),
    )
    return replace(result, export=export)


def _build_file_predictions(
    trained_predictions: ModelPredictions, file: FileRecord, classes: list[str]
) -> ModelPredictions:
    logits = file.unshifted_logits
    if logits is None:
        return trained_predictions
    offset_vector = build_offset_vector(classes, file.logit_offsets)
    return replace(
        trained_predictions,
        validation_logits=logits.validation + offset_vector,
        test_logits=logits.test + offset_vector,
        unlabelled_holdout_logits=logits.unlabelled_holdout + offset_vector,
        temperature=1.0,  # the file has already divided by it
    )


def _is_beaten_by_teacher(
    metrics: ClassificationMetrics, file_bytes: int | None, teacher: ModelResult | None
) -> bool:
    if not (teacher and teacher.export and teacher.export.file_bytes and file_bytes):
        return False
    is_teacher_smaller = teacher.export.file_bytes < file_bytes
    return is_teacher_smaller and teacher.validation_metrics.error_count < metrics.error_count


def _build_decision_shift(file: FileRecord, dataset: PreparedDataset) -> DecisionShift | None:
    logits = file.unshifted_logits
    if not file.logit_offsets or logits is None:
        return None
    return DecisionShift(
        offsets=file.logit_offsets,
        unshifted_validation_metrics=_compute_metrics(dataset, "validation", logits.validation),
        unshifted_test_metrics=_compute_metrics(dataset, "test", logits.test),
    )


def _build_quantization_result(record: Int8Record) -> QuantizationResult:
    assert record.file.file_bytes is not None
    return QuantizationResult(
        record.kind, record.file.file_bytes, record.agreement, record.test_error_count
    )


def _compute_metrics(
    dataset: PreparedDataset, split: str, logits: np.ndarray
) -> ClassificationMetrics:
    labels = dataset.get_labels(split)
    return ClassificationMetrics.from_predictions(dataset.classes, labels, logits.argmax(axis=1))


def _compute_gain(
    student_predictions: Sequence[ModelPredictions],
    test_labels: np.ndarray,
    test_group_keys: np.ndarray,
    confidence: float,
) -> PairedDifference:
    _, group_indices = np.unique(test_group_keys, return_inverse=True)
    errors_by_role: dict[str, list[np.ndarray]] = {"control": [], "distilled": []}
    for predictions in student_predictions:
        is_error = predictions.test_logits.argmax(axis=1) != test_labels
        errors_by_role[predictions.role].append(np.bincount(group_indices, weights=is_error))
    difference = compute_paired_difference(
        np.array(errors_by_role["control"]), np.array(errors_by_role["distilled"]), confidence
    )
    return difference.clip_interval(len(test_labels))
