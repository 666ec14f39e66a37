import numpy as np
import pytest

from stillhouse.evaluation.metrics import UNKNOWN_LABEL, ClassificationMetrics


@pytest.mark.parametrize(
    ("correct_count", "image_count", "expected"),
    [(81, 100, (0.722, 0.875)), (10, 10, (0.722, 1)), (0, 10, (0, 0.278)), (0, 0, (0, 1))],
)
def test_accuracy_interval_is_the_wilson_interval(correct_count, image_count, expected):
    labels = np.zeros(image_count, int)
    predicted_labels = (np.arange(image_count) >= correct_count).astype(int)
    metrics = ClassificationMetrics.from_predictions(["cat", "dog"], labels, predicted_labels)

    interval = metrics.compute_accuracy_interval(0.95)

    assert interval == pytest.approx(expected, abs=1e-3)


def test_unknown_predicted_class_counts_as_an_error():
    metrics = ClassificationMetrics.from_predictions(
        ["cat", "dog"], np.array([0, 1]), np.array([0, UNKNOWN_LABEL])
    )

    assert metrics.error_count == 1
    assert metrics.predicted_counts.tolist() == [1, 0]


def test_balanced_accuracy_ignores_classes_without_images():
    metrics = ClassificationMetrics.from_predictions(
        ["cat", "dog", "lynx"], np.array([0, 0, 0, 1]), np.array([0, 0, 0, 2])
    )

    assert metrics.accuracy == 0.75
    assert metrics.balanced_accuracy == 0.5
