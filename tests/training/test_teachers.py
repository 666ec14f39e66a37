import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.synthetic import FULL_AUGMENTATION, TEACHER_CONFIG, compute_accuracy

from stillhouse.artifacts.tensors import load_tensors
from stillhouse.models.classifier import Classifier
from stillhouse.models.devices import DeviceContext
from stillhouse.training.checkpoints import Checkpoint
from stillhouse.training.teachers import train_teacher

STOCHASTIC_CONFIG = replace(TEACHER_CONFIG, dropout=0.2, augment=FULL_AUGMENTATION)


class InterruptingCheckpoint(Checkpoint):
    def save(self, name, state, completed_intervals):
        super().save(name, state, completed_intervals)
        if completed_intervals == 4:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def ensemble(striped_dataset, cpu_context):
    return train_teacher(replace(TEACHER_CONFIG, seeds=(0, 1)), striped_dataset, cpu_context)


@pytest.fixture(scope="module")
def uninterrupted_predictions(striped_dataset, cpu_context):
    _, (predictions,) = train_teacher(STOCHASTIC_CONFIG, striped_dataset, cpu_context)
    return predictions


@pytest.fixture(scope="module")
def checkpoint_directory(striped_dataset, cpu_context, tmp_path_factory):
    """Holds the checkpoint of a run that was interrupted, under the key "saved key"."""
    directory = tmp_path_factory.mktemp("checkpoint")
    checkpoint = InterruptingCheckpoint(directory, "saved key", interval_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        train_teacher(STOCHASTIC_CONFIG, striped_dataset, cpu_context, checkpoint)
    return directory


def test_ensemble_logits_are_the_mean_of_its_members(ensemble):
    _, (teacher_predictions, *member_predictions) = ensemble

    expected = np.mean([member.test_logits for member in member_predictions], 0)

    np.testing.assert_allclose(teacher_predictions.test_logits, expected, atol=1e-5)


def test_ensemble_round_trips_through_a_file(ensemble, striped_dataset, cpu_context, tmp_path):
    teacher, predictions = ensemble

    teacher.save(tmp_path / "teacher")
    loaded = Classifier.load(tmp_path / "teacher")
    logits = loaded.build_predictor(cpu_context)(torch.tensor(striped_dataset["test"].images))

    assert loaded.model_spec == teacher.model_spec
    np.testing.assert_array_equal(logits, predictions[0].test_logits)


def test_teacher_learns_in_bfloat16(striped_dataset):
    device_context = DeviceContext(torch.device("cpu"), torch.bfloat16)

    _, (predictions,) = train_teacher(TEACHER_CONFIG, striped_dataset, device_context)

    assert compute_accuracy(predictions.test_logits, striped_dataset) > 0.9


@pytest.mark.parametrize(("key", "should_resume"), [("saved key", True), ("other key", False)])
def test_checkpoint_resumes_only_under_its_key_and_gives_the_same_result(
    key,
    should_resume,
    checkpoint_directory,
    uninterrupted_predictions,
    striped_dataset,
    cpu_context,
    caplog,
):
    caplog.set_level(logging.INFO, "stillhouse")
    checkpoint = Checkpoint(checkpoint_directory, key, interval_seconds=1e9)

    _, (resumed,) = train_teacher(STOCHASTIC_CONFIG, striped_dataset, cpu_context, checkpoint)

    assert ("resuming" in caplog.text) == should_resume
    np.testing.assert_array_equal(resumed.test_logits, uninterrupted_predictions.test_logits)
    np.testing.assert_array_equal(resumed.learning_curve, uninterrupted_predictions.learning_curve)


def test_checkpoint_stored_keys(tmp_path):
    checkpoint = Checkpoint(tmp_path, "abc", interval_seconds=0)

    checkpoint.save("run", [torch.zeros(2), torch.ones(3)], completed_intervals=4)
    arrays, metadata = load_tensors(tmp_path / "run", "checkpoint")

    assert set(arrays) == {"0", "1"}
    assert set(metadata) == {"key", "rounds", "crc32"}
    assert (metadata["key"], metadata["rounds"]) == ("abc", 4)
