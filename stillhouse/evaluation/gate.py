"""The quality gate: the validation metrics and budgets that a model must meet to be released."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stillhouse.config.schema import ReportConfig
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.evaluation.significance import Z_95_ONE_SIDED


class GateFailure(NamedTuple):
    reason: str  # a stable snake_case code
    message: str  # a clause about the model, such as "it has zero recall for cat"


def list_gate_failures(
    metrics: ClassificationMetrics,
    file_bytes: int | None,
    mac_count: int | None,
    config: ReportConfig,
) -> list[GateFailure]:
    """Return every check that a model fails; an empty list means that it passes.

    Args:
        metrics: The model's metrics on validation images.
        file_bytes: The size of its ONNX file, or None if it is too large to have one.
        mac_count: Its multiply-adds per image, or None if unknown.
        config: The thresholds and budgets.
    """
    if file_bytes is None:
        return [GateFailure("no_onnx_file", "it exceeds the 2 GiB limit of an ONNX file")]
    return [*_check_quality(metrics, config), *_check_budgets(file_bytes, mac_count, config)]


def format_gate_failures(failures: Iterable[GateFailure]) -> str:
    """Join the messages into one clause, which is empty if there are no failures."""
    return " and ".join(failure.message for failure in failures)


def is_release_candidate(model_name: str, has_students: bool, config: ReportConfig) -> bool:
    """Return whether a model is eligible. The teacher is only with a budget or without students."""
    return model_name != "teacher" or config.has_budget or not has_students


def list_unmeasured_classes(metrics: ClassificationMetrics) -> list[str]:
    """Return the classes with no true positive but too few images for that to fail the gate."""
    has_low_support = metrics.support < _compute_min_support(metrics)
    return _select_class_names(metrics, (metrics.true_positives == 0) & has_low_support)


def _compute_min_support(metrics: ClassificationMetrics) -> float:
    """Return the number of images from which a class with zero recall fails the gate.

    With this support, a model with 50% recall on every class has a probability below 5% of zero
    recall on any class.
    """
    return math.log2(20 * len(metrics.classes))


def _check_quality(metrics: ClassificationMetrics, config: ReportConfig) -> Iterator[GateFailure]:
    present_class_count = int((metrics.support > 0).sum())
    if present_class_count < 2:
        yield GateFailure(
            "too_few_classes",
            "the validation images have fewer than two classes, so it cannot be evaluated",
        )
        return

    # Under the null hypothesis, a class's recall is the rate at which the model predicts it.
    chance_accuracy = 1 / present_class_count
    standard_error = metrics.compute_standard_error(metrics.predicted_counts / metrics.image_count)
    if metrics.balanced_accuracy <= chance_accuracy + Z_95_ONE_SIDED * standard_error:
        yield GateFailure(
            "not_better_than_chance",
            f"it is not significantly better than chance (balanced accuracy "
            f"{metrics.balanced_accuracy:.0%} on {metrics.image_count:,} validation images; "
            f"chance is {chance_accuracy:.0%})",
        )

    has_min_support = metrics.support >= _compute_min_support(metrics)
    missed_classes = _select_class_names(metrics, (metrics.true_positives == 0) & has_min_support)
    if missed_classes:
        yield GateFailure(
            "zero_recall", f"it has zero recall for {format_truncated_list(missed_classes)}"
        )

    if config.min_accuracy and metrics.accuracy < config.min_accuracy:
        yield GateFailure(
            "below_min_accuracy",
            f"its validation accuracy is {metrics.accuracy:.2%}, "
            f"below report.min_accuracy ({config.min_accuracy:.2%})",
        )
    if isinstance(config.min_recall, dict):
        yield from _check_class_recall_floors(metrics, config.class_recall_floors)
    elif config.min_recall:
        yield from _check_min_recall(metrics, config.min_recall)


def _check_min_recall(metrics: ClassificationMetrics, min_recall: float) -> Iterator[GateFailure]:
    worst_class, worst_recall = metrics.find_worst_class()
    if worst_recall < min_recall:
        yield GateFailure(
            "below_min_recall",
            f"its recall of class {worst_class!r} is {worst_recall:.2%}, "
            f"below report.min_recall ({min_recall:.2%})",
        )
    absent_classes = _select_class_names(metrics, metrics.support == 0)
    if absent_classes:
        yield GateFailure(
            "class_not_in_validation",
            f"report.min_recall needs validation images of {format_truncated_list(absent_classes)}",
        )


def _check_class_recall_floors(
    metrics: ClassificationMetrics, floors: Mapping[str, float]
) -> Iterator[GateFailure]:
    recalls = dict(zip(metrics.classes, metrics.recalls, strict=True))
    for name, floor in floors.items():
        recall = recalls.get(name, math.nan)
        if math.isnan(recall):
            yield GateFailure(
                "class_not_in_validation", f"report.min_recall needs validation images of {name!r}"
            )
        elif recall < floor:
            yield GateFailure(
                "below_min_recall",
                f"its recall of class {name!r} is {recall:.2%}, "
                f"below that class's floor in report.min_recall ({floor:.2%})",
            )


def _check_budgets(
    file_bytes: int, mac_count: int | None, config: ReportConfig
) -> Iterator[GateFailure]:
    budgets = (
        ("report.max_bytes", config.max_bytes, file_bytes, "bytes"),
        ("report.max_multiply_adds", config.max_multiply_adds, mac_count, "multiply-adds"),
    )
    for key, limit, cost, unit in budgets:
        if not limit:
            continue
        if cost is None:
            yield GateFailure("unknown_cost", f"its {unit} are unknown, and {key} is set")
        elif cost > limit:
            yield GateFailure("over_budget", f"its {cost:,} {unit} exceed {key} ({limit:,})")


def _select_class_names(metrics: ClassificationMetrics, mask: np.ndarray) -> list[str]:
    return [metrics.classes[label] for label in np.flatnonzero(mask)]
