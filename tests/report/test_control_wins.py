from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import make_striped_dataset

from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.evaluation.gate import GateFailure
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.evaluation.results import ExportResult, ModelResult, RunResults
from stillhouse.evaluation.selection import compute_selection_score
from stillhouse.evaluation.significance import PairedDifference
from stillhouse.report.control_wins import explain_control_win

GAINS = {
    "helped": PairedDifference(9, 4, 14, 1),
    "hurt": PairedDifference(-9, -14, -4, 1),
    "unclear": PairedDifference(0, -5, 5, 1),
}


def make_file(name, role, error_count):
    labels = np.arange(100) % 2
    predicted_labels = labels ^ (np.arange(100) < error_count)
    metrics = ClassificationMetrics.from_predictions(["a", "b"], labels, predicted_labels)
    logits = np.eye(2)[predicted_labels]
    predictions = ModelPredictions(role, 0, 10, 10, logits, logits, np.zeros(1))
    export = ExportResult(f"{name}-{role}.onnx", 100, None, True, [])
    score = compute_selection_score(metrics)
    return ModelResult(name, predictions, metrics, metrics, 1, score, export)


def list_reasons(teacher_error_count, outcome, candidate_role, distilled_gate_failures=()):
    teacher = make_file("teacher", "teacher", teacher_error_count)
    distilled = make_file("tiny", "distilled", 10)
    distilled_export = replace(distilled.export, gate_failures=list(distilled_gate_failures))
    distilled = replace(distilled, export=distilled_export)
    control = make_file("tiny", "control", 6)
    files = [teacher, distilled, control]
    candidate = control if candidate_role == "control" else distilled
    gains = {"tiny": GAINS[outcome]}
    results = RunResults(make_striped_dataset(), files, files, candidate, gains, 0.95)
    return [explanation.reason for explanation in explain_control_win(results, "tiny")]


@pytest.mark.parametrize(
    ("teacher_error_count", "outcome", "candidate_role", "expected"),
    [
        (8, "unclear", "control", ["control_more_accurate", "weak_teacher"]),
        (2, "unclear", "control", ["control_more_accurate", "within_noise"]),
        (2, "helped", "control", ["control_more_accurate", "splits_disagree"]),
        (2, "hurt", "distilled", ["student_did_not_learn"]),
        (2, "unclear", "distilled", []),
    ],
)
def test_explanation_follows_the_evidence(teacher_error_count, outcome, candidate_role, expected):
    assert list_reasons(teacher_error_count, outcome, candidate_role) == expected


def test_explanation_names_the_students_gate_failure():
    reasons = list_reasons(2, "unclear", "control", [GateFailure("zero_recall", "it misses a")])

    assert reasons[0] == "student_below_gate"
