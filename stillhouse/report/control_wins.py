"""Explanations of why a control, which is trained without the teacher, beat its student."""

from typing import NamedTuple

from stillhouse.evaluation.gate import format_gate_failures
from stillhouse.evaluation.results import ModelResult, RunResults
from stillhouse.report.formatting import format_percent


class Explanation(NamedTuple):
    reason: str  # a stable snake_case code
    message: str  # one or more sentences


def explain_control_win(results: RunResults, student_name: str) -> list[Explanation]:
    """Explain a control that is the run's candidate or significantly better; else return []."""
    teacher = results.models[0]
    candidate = results.candidate
    outcome = results.gains[student_name].outcome
    control = _find_file(results, student_name, "control", is_int8=False)
    is_selected = (
        candidate.name == student_name
        and candidate.predictions.role == "control"
        and not results.candidate_export.gate_failures
    )
    if not is_selected:
        return [_explain_cause(teacher, control, outcome)] if outcome == "hurt" else []

    distilled = _find_file(results, student_name, "distilled", results.candidate_export.is_int8)
    return [_explain_selection(candidate, distilled), _explain_cause(teacher, control, outcome)]


def _find_file(results: RunResults, name: str, role: str, is_int8: bool) -> ModelResult:
    return next(
        file
        for file in results.files
        if file.export
        and (file.name, file.predictions.role, file.export.is_int8) == (name, role, is_int8)
    )


def _explain_selection(control: ModelResult, distilled: ModelResult) -> Explanation:
    export = distilled.export
    assert export is not None
    if export.gate_failures:
        reason = "student_below_gate"
        failures = format_gate_failures(export.gate_failures)
        cause = f"{export.filename} fails the quality gate: {failures}"
    elif export.is_beaten_by_teacher:
        reason = "student_beaten_by_teacher"
        cause = f"the teacher is both smaller and more accurate than {export.filename}"
    elif _get_balanced_accuracy(control) > _get_balanced_accuracy(distilled):
        reason = "control_more_accurate"
        cause = f"it is more accurate than {export.filename} {_compare(control, distilled)}"
    else:
        reason = "control_agrees_more"
        cause = f"it agrees with the teacher on more unlabelled images than {export.filename} does"
    return Explanation(
        reason, f"The control, which learnt without the teacher, was selected because {cause}."
    )


def _explain_cause(teacher: ModelResult, control: ModelResult, outcome: str) -> Explanation:
    if _get_balanced_accuracy(teacher) <= _get_balanced_accuracy(control):
        return Explanation(
            "weak_teacher",
            f"The teacher is no more accurate than the control {_compare(teacher, control)}, so "
            "it has little to teach, and a student copies its errors. Try a stronger teacher.",
        )
    if outcome == "hurt":
        return Explanation(
            "student_did_not_learn",
            f"The teacher is more accurate than the control {_compare(teacher, control)}, but "
            "the student did not learn that from it. Its distillation settings may not suit this "
            "data; `stillhouse sweep` tries others.",
        )
    if outcome == "helped":
        return Explanation(
            "splits_disagree",
            "The test images favor the distilled student, but they take no part in the choice.",
        )
    return Explanation(
        "within_noise",
        "The test images show no significant difference between the two, so this may be chance.",
    )


def _get_balanced_accuracy(model: ModelResult) -> float:
    return model.validation_metrics.balanced_accuracy


def _compare(model: ModelResult, other_model: ModelResult) -> str:
    image_count = model.validation_metrics.image_count
    accuracy = format_percent(_get_balanced_accuracy(model), image_count)
    other_accuracy = format_percent(_get_balanced_accuracy(other_model), image_count)
    return (
        f"({accuracy} against {other_accuracy} balanced accuracy on {image_count:,} "
        "validation images)"
    )
