import pickle
from dataclasses import replace

import numpy as np
import pytest

from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.artifacts.prepared import UNLABELLED_HOLDOUT_SPLIT_ID
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.schema import SweepConfig
from stillhouse.sweep.grid import expand_grid
from stillhouse.sweep.stacking import group_trials
from stillhouse.sweep.trials import TrialInputs, run_stack
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError


def expand_values(config, student="flat", **values):
    return expand_grid(replace(config, sweep=SweepConfig(student=student, values=values)))


@pytest.fixture
def grid_trials(small_config):
    values = {"widths": [[8], [9]], "loss": ["kl", "dist"], "temperature": [1, 2, 2.0]}
    return expand_values(small_config, **values)


@pytest.fixture
def trial_inputs(prepared_dataset):
    store = load_soft_labels(paths.SOFT_LABELS_FILE, prepared_dataset)
    return TrialInputs(prepared_dataset, store, custom_files={})


def test_grid_has_one_trial_per_distinct_combination_and_seed(grid_trials):
    assert len(grid_trials) == 2 * 2 * 2 * 2  # widths, losses, temperatures and seeds


def test_trials_of_one_shape_share_a_stack_and_the_slowest_is_first(grid_trials):
    stacks = group_trials(grid_trials, worker_count=2)

    assert [len(stack) for stack in stacks] == [8, 8]
    assert [{trial.widths for trial in stack} for stack in stacks] == [{(9,)}, {(8,)}]


def test_stacks_are_split_to_occupy_every_worker(grid_trials):
    stacks = group_trials(grid_trials, worker_count=4)

    assert [len(stack) for stack in stacks] == [4] * 4


@pytest.mark.parametrize(
    ("values", "reason", "message"),
    [
        ({"student": "flta"}, "unknown_student", "Did you mean flat"),
        ({"temprature": [1]}, "invalid_sweep_values", "Did you mean temperature"),
        ({"temperature": [1, -2]}, "invalid_sweep_values", "temperature: .*-2.*greater than 0"),
        ({"widths": [30, 60]}, "invalid_sweep_values", "widths: .*30.*a list"),
        ({"widths": [[0]]}, "invalid_sweep_values", "widths: .*greater than 0"),
        ({"epochs": []}, "invalid_sweep_values", "epochs: the list is empty"),
        ({"label_smoothing": [0.1]}, "invalid_sweep_values", "label_smoothing: .*controls"),
        ({"epochs": range(1, 10**3), "seeds": range(10**3)}, "too_many_trials", "10,000"),
    ],
)
def test_invalid_sweep_is_rejected(small_config, values, reason, message):
    with pytest.raises(StillhouseError, match=message) as error:
        expand_values(small_config, **values)

    assert error.value.reason == reason


def test_trial_stacked_with_a_diverged_one_matches_the_student_stage(trial_inputs, small_config):
    trials = expand_values(small_config, "conv", learning_rate=[0.05, 1e30])
    stage_logits = load_predictions(get_predictions_path("conv"))[0].validation_logits
    stage_errors = (stage_logits.argmax(1) != trial_inputs.dataset.get_labels("validation")).sum()

    finished, diverged = run_stack(trial_inputs, trials, "cpu")

    assert abs(finished.validation_errors - stage_errors) <= 2
    assert (diverged.status, diverged.validation_errors) == ("failed", None)


def test_nan_does_not_fail_a_neighbouring_trial_with_unaligned_channels(trial_inputs, small_config):
    trials = expand_values(small_config, "conv", widths=[[5, 7]], learning_rate=[0.05, 1e30])

    results = run_stack(trial_inputs, trials, "cpu")

    assert [result.status for result in results] == ["finished", "failed"]


def test_selection_score_counts_disagreements_on_the_unlabelled_holdout(trial_inputs, small_config):
    dataset = trial_inputs.dataset
    holdout_indices = dataset.get_indices("test")[:100]
    split_ids = dataset.split_ids.copy()
    split_ids[holdout_indices] = UNLABELLED_HOLDOUT_SPLIT_ID
    teacher_logits = trial_inputs.store.arrays["plain"].copy()
    teacher_logits[holdout_indices] = np.roll(teacher_logits[holdout_indices], 1, axis=1)
    store = replace(
        trial_inputs.store, arrays=trial_inputs.store.arrays | {"plain": teacher_logits}
    )
    inputs = TrialInputs(replace(dataset, split_ids=split_ids), store, custom_files={})

    (result,) = run_stack(inputs, expand_values(small_config, seeds=[0]), "cpu")

    assert result.selection_score.value > result.validation_errors + 80


def test_shareable_inputs_pickle_their_arrays_out_of_band(trial_inputs):
    buffers = []

    in_band = pickle.dumps(trial_inputs.to_shareable(), 5, buffer_callback=buffers.append)

    assert len(in_band) < trial_inputs.dataset.samples.images.nbytes / 10
