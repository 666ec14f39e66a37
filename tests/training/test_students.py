from dataclasses import replace

import numpy as np
import pytest
import torch
from support.synthetic import (
    SOFT_LABELS_CONFIG,
    STUDENT_CONFIG,
    compute_accuracy,
    make_striped_dataset,
)

from stillhouse.tasks.teacher import run_teacher
from stillhouse.training.batches import BatchLoader
from stillhouse.training.losses import LOSSES
from stillhouse.training.soft_labels import generate_soft_labels
from stillhouse.training.students import train_student, validate_student_config
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError


@pytest.fixture(scope="module")
def train_with_overrides(striped_dataset, soft_label_store, cpu_context):
    """A function that returns the (model, predictions) of a student and of its control."""

    def train(store=soft_label_store, **overrides):
        config = replace(STUDENT_CONFIG, **overrides)
        return train_student("my-student", config, striped_dataset, store, cpu_context)

    return train


@pytest.fixture(scope="module")
def default_results(train_with_overrides):
    return train_with_overrides()


@pytest.fixture
def recorded_targets(monkeypatch):
    """For each training run, the targets of all its batches: steps×classes×B."""
    targets_by_run = []
    iter_batches = BatchLoader.iter_batches

    def record_batches(*args):
        batches = list(iter_batches(*args))
        targets_by_run.append(torch.cat([batch.targets for batch in batches]))
        return iter(batches)

    monkeypatch.setattr(BatchLoader, "iter_batches", record_batches)
    return targets_by_run


@pytest.mark.parametrize("loss", LOSSES)
def test_student_learns_from_each_loss_alone(loss, train_with_overrides, striped_dataset):
    (_, student), (_, control) = train_with_overrides(loss=loss, hard_weight=0)

    assert compute_accuracy(student.test_logits, striped_dataset) > 0.9
    assert compute_accuracy(control.test_logits, striped_dataset) > 0.9


def test_control_is_independent_of_the_soft_labels(
    train_with_overrides, default_results, soft_label_store, striped_dataset
):
    (_, student), (_, control) = default_results
    negated_arrays = soft_label_store.arrays | {"logits": -soft_label_store.arrays["logits"]}

    results = train_with_overrides(replace(soft_label_store, arrays=negated_arrays))

    (_, negated_student), (_, negated_control) = results
    assert compute_accuracy(student.test_logits, striped_dataset) > 0.9
    assert compute_accuracy(negated_student.test_logits, striped_dataset) < 0.5
    np.testing.assert_array_equal(negated_control.test_logits, control.test_logits)


def test_control_gets_fully_labelled_batches_despite_unlabelled_images(
    teacher_fn, cpu_context, recorded_targets
):
    dataset = make_striped_dataset((40, 50, 200, 900))
    store = generate_soft_labels(teacher_fn, "teacher", dataset, SOFT_LABELS_CONFIG, cpu_context)

    (_, student), _ = train_student("student", STUDENT_CONFIG, dataset, store, cpu_context)

    student_targets, control_targets = recorded_targets
    assert student_targets.shape == control_targets.shape
    assert control_targets.sum(1).min() == 1
    assert student_targets.sum(1).mean() < 0.1
    assert compute_accuracy(student.test_logits, dataset) > 0.9


def test_omitted_class_is_in_no_batch(train_with_overrides, recorded_targets):
    train_with_overrides(omit_classes=("band 2",))

    is_class_present = recorded_targets[0].sum((0, 2)) > 0
    assert is_class_present.tolist() == [True, True, False, True]


def test_unknown_omitted_class_is_rejected_with_the_known_classes(train_with_overrides):
    with pytest.raises(StillhouseError, match="band 0, band 1") as error:
        train_with_overrides(omit_classes=(9,))

    assert error.value.reason == "invalid_omit_classes"


def test_omitting_every_class_is_rejected(train_with_overrides, striped_dataset):
    with pytest.raises(StillhouseError, match="leaves 0") as error:
        train_with_overrides(omit_classes=tuple(striped_dataset.classes))

    assert error.value.reason == "invalid_omit_classes"


def test_standardised_loss_is_rejected_for_two_classes():
    config = replace(STUDENT_CONFIG, loss="standardised")

    with pytest.raises(StillhouseError, match="standardised") as error:
        validate_student_config(config, make_striped_dataset(class_count=2))

    assert error.value.reason == "unsuitable_loss"


@pytest.mark.usefixtures("prepared_dataset")
def test_invalid_student_is_rejected_before_the_teacher_trains(small_config):
    paths.TEACHER_FILE.unlink()
    students = {"student": replace(STUDENT_CONFIG, omit_classes=("unknown",))}

    with pytest.raises(StillhouseError, match="omit_classes") as error:
        run_teacher(replace(small_config, students=students))

    assert error.value.reason == "invalid_omit_classes"
    assert not paths.TEACHER_FILE.exists()


def test_divergence_error_names_the_student_and_the_learning_rate(train_with_overrides):
    with pytest.raises(StillhouseError, match=r"my-student: .*learning_rate") as error:
        train_with_overrides(learning_rate=1e30)

    assert error.value.reason == "training_diverged"


def test_feature_loss_makes_student_features_predict_the_teacher_features(
    train_with_overrides, default_results, soft_label_store, striped_dataset, cpu_context
):
    images = torch.tensor(striped_dataset["train"].images)
    teacher_features = soft_label_store.arrays["features"][0].astype(float)

    def compute_regression_error(model):
        outputs = model.build_predictor(cpu_context, return_features=True)(images)
        features = outputs[:, len(striped_dataset.classes) :]
        design = np.c_[features, np.ones(len(features))]
        coefficients = np.linalg.lstsq(design, teacher_features)[0]
        return np.square(design @ coefficients - teacher_features).mean()

    (baseline_model, _), _ = default_results

    (model, _), _ = train_with_overrides(feature_weight=30)

    assert compute_regression_error(model) < 0.95 * compute_regression_error(baseline_model)


def test_feature_weight_without_stored_features_warns_and_has_no_effect(
    train_with_overrides, default_results, soft_label_store, caplog
):
    arrays = {name: array for name, array in soft_label_store.arrays.items() if name != "features"}
    (_, baseline), _ = default_results

    results = train_with_overrides(replace(soft_label_store, arrays=arrays), feature_weight=30)

    (_, student), _ = results
    np.testing.assert_array_equal(student.test_logits, baseline.test_logits)
    assert "feature_weight has no effect" in caplog.text
