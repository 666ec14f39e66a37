import numpy as np
import pytest

from stillhouse.config.schema import ReportConfig
from stillhouse.evaluation.gate import list_gate_failures, list_unmeasured_classes
from stillhouse.evaluation.metrics import ClassificationMetrics

# Each option with a value that [[45, 5], [10, 40]] just meets, one that it just misses, and the
# reason for the failure.
THRESHOLDS = [
    ("min_accuracy", 0.85, 0.86, "below_min_accuracy"),
    ("min_recall", 0.8, 0.81, "below_min_recall"),
    ("max_bytes", 1000, 999, "over_budget"),
    ("max_multiply_adds", 5000, 4999, "over_budget"),
]


def make_metrics(confusion_matrix):
    """Build metrics from counts by label (rows) and predicted class (columns)."""
    counts = np.array(confusion_matrix)
    return ClassificationMetrics(
        classes=["cat", "dog", "lynx"][: len(counts)],
        support=counts.sum(axis=1),
        true_positives=counts.diagonal(),
        predicted_counts=counts.sum(axis=0),
    )


def apply_gate(metrics, mac_count=5000, **options):
    """Return the failures' messages by reason, for a file of 1,000 bytes."""
    return dict(list_gate_failures(metrics, 1000, mac_count, ReportConfig(**options)))


@pytest.mark.parametrize(
    ("confusion_matrix", "expected_reason"),
    [
        ([[40, 0], [3, 0]], "not_better_than_chance"),
        ([[11, 9], [9, 11]], "not_better_than_chance"),
        ([[40, 0], [0, 0]], "too_few_classes"),
    ],
)
def test_uninformative_model_fails(confusion_matrix, expected_reason):
    failures = apply_gate(make_metrics(confusion_matrix))

    assert expected_reason in failures


def test_zero_recall_fails_and_names_the_class():
    failures = apply_gate(make_metrics([[40, 0, 0], [0, 40, 0], [8, 0, 0]]))

    assert "lynx" in failures["zero_recall"]


def test_zero_recall_with_low_support_is_unmeasured_and_passes():
    metrics = make_metrics([[40, 0, 0], [0, 40, 0], [2, 0, 0]])

    failures = apply_gate(metrics)
    unmeasured_classes = list_unmeasured_classes(metrics)

    assert not failures
    assert unmeasured_classes == ["lynx"]


def test_min_recall_requires_validation_images_of_every_class():
    failures = apply_gate(make_metrics([[40, 0, 0], [0, 40, 0], [0, 0, 0]]), min_recall=0.1)

    assert "lynx" in failures["class_not_in_validation"]


@pytest.mark.parametrize(("key", "value"), [(key, value) for key, value, _, _ in THRESHOLDS])
def test_model_exactly_at_a_threshold_passes(key, value):
    failures = apply_gate(make_metrics([[45, 5], [10, 40]]), **{key: value})

    assert not failures


@pytest.mark.parametrize(
    ("key", "value", "expected_reason"),
    [(key, value, reason) for key, _, value, reason in THRESHOLDS],
)
def test_model_beyond_a_threshold_fails_and_names_the_option(key, value, expected_reason):
    failures = apply_gate(make_metrics([[45, 5], [10, 40]]), **{key: value})

    assert list(failures) == [expected_reason]
    assert f"report.{key}" in failures[expected_reason]


def test_unknown_mac_count_fails_a_mac_budget():
    failures = apply_gate(make_metrics([[45, 5], [10, 40]]), mac_count=None, max_multiply_adds=10)

    assert "report.max_multiply_adds" in failures["unknown_cost"]


def test_random_predictions_rarely_pass():
    rng = np.random.default_rng(0)
    labels = np.arange(3).repeat([60, 20, 10])

    pass_count = 0
    for _ in range(500):
        predicted_labels = rng.choice(3, 90, p=[0.5, 0.3, 0.2])
        metrics = ClassificationMetrics.from_predictions(list("abc"), labels, predicted_labels)
        pass_count += not apply_gate(metrics)

    assert pass_count / 500 < 0.08


@pytest.mark.parametrize(
    ("label", "floor", "expected_reasons"),
    [(0, 0.9, []), (0, 0.91, ["below_min_recall"]), (2, 0.1, ["class_not_in_validation"])],
)
def test_named_floor_applies_only_to_its_class(label, floor, expected_reasons):
    metrics = make_metrics([[36, 4, 0], [10, 30, 0], [0, 0, 0]])

    failures = apply_gate(metrics, min_recall={metrics.classes[label]: floor})

    assert list(failures) == expected_reasons
