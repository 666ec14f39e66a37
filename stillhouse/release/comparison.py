"""The champion-candidate comparison, which decides whether a run replaces the released model."""

from typing import NamedTuple

from stillhouse.config.schema import PipelineConfig
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.evaluation.gate import (
    GateFailure,
    format_gate_failures,
    is_release_candidate,
    list_gate_failures,
)
from stillhouse.evaluation.significance import is_significantly_better
from stillhouse.release.evaluated_model import EvaluatedModel
from stillhouse.release.registry import Decision
from stillhouse.report.formatting import format_percent


class Outcome(NamedTuple):
    """A release decision and its reason."""

    decision: Decision
    reason_code: str
    reason: str


def compare_with_champion(
    champion: EvaluatedModel, candidate: EvaluatedModel, config: PipelineConfig
) -> Outcome:
    """Decide between the champion ("kept") and a candidate that passes the gate ("released").

    Both are measured on the same validation images: those that the champion was not trained on.
    """
    failure = _find_gate_failure(champion, config)
    if failure:
        reason = f"The previous release {failure.message}."
        return Outcome("released", f"champion_{failure.reason}", reason)

    indices = champion.get_unseen_indices("validation")
    champion_accuracy = champion.compute_metrics(indices).balanced_accuracy
    candidate_accuracy = candidate.compute_metrics(indices).balanced_accuracy
    evidence = (
        f"balanced accuracy {format_percent(candidate_accuracy, len(indices))} against "
        f"{format_percent(champion_accuracy, len(indices))} on {len(indices):,} validation images"
    )

    labels = champion.get_labels(indices)
    is_significantly_worse = is_significantly_better(
        labels, champion.predict_labels(indices), candidate.predict_labels(indices)
    )
    if champion.has_training_record:
        evidence += " that neither was trained on"

    # A new class counts for the candidate only if the candidate recognizes it.
    new_classes = _list_missing_classes(champion)
    candidate_metrics = candidate.compute_unseen_metrics("validation")
    recalls = dict(zip(candidate_metrics.classes, candidate_metrics.recalls, strict=True))
    recognized_classes = [name for name in new_classes if recalls[name] > 0]
    if recognized_classes and not is_significantly_worse:
        names = format_truncated_list(recognized_classes)
        reason = f"The previous release has no output for {names}: {evidence}."
        return Outcome("released", "champion_missing_classes", reason)
    if new_classes and not recognized_classes:
        names = format_truncated_list(new_classes)
        evidence += f". Neither model recognizes a validation image of {names}"

    if champion.has_training_record:
        if champion_accuracy > candidate_accuracy:
            reason = f"The candidate {candidate.name} is worse: {evidence}."
            return Outcome("kept", "candidate_worse", reason)
        reason = f"It is at least as good as the previous release: {evidence}."
        return Outcome("released", "candidate_at_least_as_good", reason)

    # The champion may have been trained on these images, which would inflate its accuracy.
    if is_significantly_worse:
        reason = f"The candidate {candidate.name} is significantly worse: {evidence}."
        return Outcome("kept", "candidate_significantly_worse", reason)
    reason = f"It is not significantly worse than the previous release: {evidence}."
    return Outcome("released", "candidate_not_significantly_worse", reason)


def find_disqualification(model: EvaluatedModel, config: PipelineConfig) -> GateFailure | None:
    """Return why a run could not release `model` with the current data and config, if anything.

    The failure's message is a predicate, to follow a subject such as "The previous release".
    """
    if missing_classes := _list_missing_classes(model):
        names = format_truncated_list(missing_classes)
        return GateFailure("missing_classes", f"has no output for {names}")
    return _find_gate_failure(model, config)


def _list_missing_classes(model: EvaluatedModel) -> list[str]:
    return sorted(set(model.dataset.classes) - set(model.predictor.classes))


def _find_gate_failure(model: EvaluatedModel, config: PipelineConfig) -> GateFailure | None:
    """Like `find_disqualification`, but ignore the classes that `model` has no output for."""
    if extra_classes := sorted(set(model.predictor.classes) - set(model.dataset.classes)):
        names = format_truncated_list(extra_classes)
        return GateFailure("extra_classes", f"predicts {names}, which the dataset no longer has")

    model_name = model.name.removesuffix(".onnx")
    if not is_release_candidate(model_name, bool(config.students), config.report):
        return GateFailure("not_eligible", "is the teacher, which is eligible only under a budget")

    indices = model.select_known_classes(model.get_unseen_indices("validation"))
    if not len(indices):
        return GateFailure(
            "not_evaluable",
            "was trained on all of the current validation images, so it cannot be evaluated",
        )
    failures = list_gate_failures(
        model.compute_metrics(indices), len(model.content), model.predictor.mac_count, config.report
    )
    if failures:
        message = f"fails the current quality gate: {format_gate_failures(failures)}"
        return GateFailure("below_gate", message)
    return None
