import numpy as np
import pytest
from support.synthetic import make_striped_dataset

from stillhouse.evaluation.holdout_outputs import HoldoutOutputs
from stillhouse.evaluation.thresholds import evaluate_thresholds, select_threshold

DATASET = make_striped_dataset(split_sizes=(0, 100, 100, 0), class_count=2)
INDICES = DATASET.get_indices("validation", "test")
LABELS = DATASET.samples.labels[INDICES]


def make_outputs(label_probabilities):
    """Return outputs with these probabilities of the label: 100 validation, then 100 test."""
    column = np.asarray(label_probabilities)[:, None]
    logits = np.log(np.where(np.eye(2)[LABELS], column, 1 - column))
    return HoldoutOutputs("model.onnx", DATASET, DATASET.classes, INDICES, logits)


@pytest.mark.parametrize("test_error_probability", [0.45, 0.001])
def test_threshold_is_chosen_on_validation_images_alone(test_error_probability):
    outputs = make_outputs([0.25] * 10 + [0.999] * 90 + [test_error_probability] * 100)

    assert select_threshold(evaluate_thresholds(outputs)) == 0.8


def test_no_threshold_is_chosen_without_validation_errors():
    outputs = make_outputs([0.999] * 100 + [0.4] * 10 + [0.999] * 90)

    assert select_threshold(evaluate_thresholds(outputs)) is None


def test_threshold_that_rejects_a_whole_class_is_not_chosen():
    label_probabilities = np.where(LABELS == 0, 0.999, 0.75)
    label_probabilities[:10] = 0.25

    assert select_threshold(evaluate_thresholds(make_outputs(label_probabilities))) is None


def test_counts_are_per_class():
    outputs = make_outputs(np.where(LABELS == 0, 0.999, 0.75))

    results = {result.min_confidence: result for result in evaluate_thresholds(outputs)}

    support = np.bincount(LABELS[:100]).tolist()
    assert results[0.7].validation.true_positives.tolist() == support
    assert results[0.8].validation.true_positives.tolist() == [support[0], 0]
