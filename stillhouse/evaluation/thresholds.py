"""The effect of abstaining below a confidence threshold, and the choice of a threshold."""

from typing import NamedTuple

import numpy as np

from stillhouse.evaluation.holdout_outputs import HoldoutOutputs
from stillhouse.evaluation.metrics import ClassificationMetrics

CONFIDENCE_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class ThresholdResult(NamedTuple):
    """The metrics on the covered images: those with a confidence of at least `min_confidence`."""

    min_confidence: float
    validation: ClassificationMetrics
    test: ClassificationMetrics


def evaluate_thresholds(outputs: HoldoutOutputs) -> list[ThresholdResult]:
    """Return a result for each of `CONFIDENCE_THRESHOLDS` that a validation image reaches."""
    validation_outputs = outputs.select_split("validation")
    test_outputs = outputs.select_split("test")
    return [
        ThresholdResult(
            threshold,
            _compute_covered_metrics(validation_outputs, threshold),
            _compute_covered_metrics(test_outputs, threshold),
        )
        for threshold in CONFIDENCE_THRESHOLDS
        if np.any(validation_outputs.confidences >= threshold)
    ]


def select_threshold(results: list[ThresholdResult]) -> float | None:
    """Return the lowest threshold that halves the validation error rate, if there is one.

    A threshold does not qualify if it leaves some class without any correct prediction. The test
    images take no part in the choice.
    """
    if not results or not results[0].validation.error_count:
        return None
    baseline = results[0].validation
    for min_confidence, covered, _ in results[1:]:
        halves_error_rate = (
            2 * covered.error_count * baseline.image_count
            <= baseline.error_count * covered.image_count
        )
        if halves_error_rate and covered.true_positives[baseline.true_positives > 0].all():
            return min_confidence
    return None


def _compute_covered_metrics(outputs: HoldoutOutputs, threshold: float) -> ClassificationMetrics:
    is_covered = outputs.confidences >= threshold
    return ClassificationMetrics.from_predictions(
        outputs.classes, outputs.labels[is_covered], outputs.predicted_labels[is_covered]
    )
