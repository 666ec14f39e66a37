from types import SimpleNamespace

import numpy as np
import pytest

from stillhouse.evaluation.gate import GateFailure
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.evaluation.results import ExportResult, select_candidate
from stillhouse.evaluation.selection import (
    Candidate,
    SelectionScore,
    average_selection_scores,
    compute_selection_score,
    select_model,
)

OVER_BUDGET = (GateFailure("over_budget", "it is too large"),)


def make_model_result(parameter_count, score, *, name=None, **export_fields):
    """Return a stub with the members of `ModelResult` that selection reads."""
    defaults = {"file_bytes": 4 * parameter_count, "is_eligible": True, "gate_failures": []}
    return SimpleNamespace(
        name=name or f"student-{parameter_count}",
        predictions=SimpleNamespace(parameter_count=parameter_count),
        selection_score=SelectionScore(score, standard_error=7),
        export=ExportResult(filename="model.onnx", int8=None, **defaults | export_fields),
    )


@pytest.mark.parametrize(
    ("scores", "expected_index"),
    [([50, 49, 55, 60], 2), ([50, 49, 60, 55], 3), ([50, 49, 70, 70], 1), ([50, 49, 56, 56], 2)],
)
def test_smallest_model_within_one_standard_error_is_selected(scores, expected_index):
    candidates = [
        Candidate(SelectionScore(score, standard_error=7), parameter_count)
        for score, parameter_count in zip(scores, [900, 900, 10, 10], strict=True)
    ]

    selected_index = select_model(candidates)

    assert selected_index == expected_index


def test_ineligible_and_failing_models_are_not_selected():
    passing = make_model_result(900, 50)
    ineligible = make_model_result(1, 0, is_eligible=False)
    failing = make_model_result(5, 0, gate_failures=OVER_BUDGET)

    candidate = select_candidate([ineligible, passing, failing])

    assert candidate is passing


def test_best_scoring_eligible_model_is_the_candidate_if_all_fail_the_gate():
    ineligible = make_model_result(1, 0, is_eligible=False)
    smallest = make_model_result(5, 50, gate_failures=OVER_BUDGET)
    best = make_model_result(900, 49, gate_failures=OVER_BUDGET)

    candidate = select_candidate([ineligible, smallest, best])

    assert candidate is best


def test_model_beaten_by_its_teacher_loses_to_any_other_that_passes():
    beaten = make_model_result(900, 10, is_beaten_by_teacher=True)
    unbeaten = make_model_result(5, 50)

    candidate = select_candidate([beaten, unbeaten])

    assert candidate is unbeaten


def test_model_beaten_by_its_teacher_is_selected_if_no_other_passes():
    beaten = make_model_result(900, 10, is_beaten_by_teacher=True)
    failing = make_model_result(5, 0, gate_failures=OVER_BUDGET)

    candidate = select_candidate([failing, beaten])

    assert candidate is beaten


@pytest.mark.parametrize(("int8_score", "is_int8_expected"), [(57, True), (58, False)])
def test_int8_file_is_selected_within_one_standard_error(int8_score, is_int8_expected):
    float32 = make_model_result(900, 50)
    int8 = make_model_result(900, int8_score, is_int8=True, file_bytes=1000)

    candidate = select_candidate([float32, int8], rank_by_bytes=True)

    assert candidate.export.is_int8 == is_int8_expected


def test_one_byte_does_not_decide_between_a_student_and_its_control():
    distilled = make_model_result(900, 50, file_bytes=1001)
    control = make_model_result(900, 55, file_bytes=1000)

    candidate = select_candidate([distilled, control], rank_by_bytes=True)

    assert candidate is distilled


def test_score_weights_classes_equally_and_adds_disagreements():
    metrics = ClassificationMetrics(
        classes=["cat", "dog"],
        support=np.array([96, 4]),
        true_positives=np.array([96, 2]),
        predicted_counts=np.array([98, 2]),
    )

    score = compute_selection_score(metrics, disagreement_count=9)

    assert score == pytest.approx((25 + 9, (12.5**2 + 9) ** 0.5))


def test_averaging_over_seeds_does_not_shrink_the_standard_error():
    average = average_selection_scores([SelectionScore(10, 3), SelectionScore(20, 3)])

    assert average == (15, 3)
