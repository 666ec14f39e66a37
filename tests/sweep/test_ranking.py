from contextlib import chdir
from dataclasses import replace

import pandas as pd
import pytest
from ruamel.yaml import YAML
from support.synthetic import STUDENT_CONFIG

from stillhouse.evaluation.selection import SelectionScore
from stillhouse.sweep.ranking import PARETO_PLOT_FILE, TRIALS_FILE, WINNER_FILE, write_ranking
from stillhouse.sweep.results import TrialResult
from stillhouse.utils.errors import StillhouseError

# The validation errors of two seeds. None is a diverged trial.
ERRORS_BY_WIDTH = {4: (30, 40), 8: (50, 10), 16: (31, 31), 32: (20, 22), 64: (1, None)}


def make_results(errors_by_width, standard_error=1.0):
    results = {}
    for width, errors_by_seed in errors_by_width.items():
        for seed, errors in enumerate(errors_by_seed):
            trial = replace(STUDENT_CONFIG, widths=(width,), seeds=(seed,))
            score = None if errors is None else SelectionScore(errors, standard_error)
            results[trial] = TrialResult(10 * width, errors, score)
    return results


def load_winner(path=WINNER_FILE):
    return YAML(typ="safe").load(path)["flat-best"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module", autouse=True)
def ranking(output_directory):
    with chdir(output_directory):
        return write_ranking("flat", make_results(ERRORS_BY_WIDTH))


def test_ranking_averages_seeds_and_omits_diverged_combinations(ranking):
    assert list(ranking.validation_errors) == [21, 30, 31, 35]


def test_ranking_marks_the_pareto_front(ranking):
    assert list(ranking.pareto) == [True, True, False, True]


def test_pareto_plot_is_written(output_directory):
    assert (output_directory / PARETO_PLOT_FILE).stat().st_size > 0


def test_trials_file_has_every_trial_and_only_the_varied_settings(output_directory):
    table = pd.read_csv(output_directory / TRIALS_FILE)

    assert len(table) == 10
    assert list(table.columns) == [
        "widths",
        "seed",
        "status",
        "parameters",
        "validation_errors",
        "selection_score",
        "selection_score_error",
    ]


def test_winner_file_has_all_seeds_and_the_non_default_settings(output_directory):
    winner = load_winner(output_directory / WINNER_FILE)

    assert (winner["widths"], winner["seeds"], winner["epochs"]) == ([32], [0, 1], 1)


def test_winner_is_the_smallest_within_one_standard_error_of_the_best(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    ranking = write_ranking("flat", make_results(ERRORS_BY_WIDTH, standard_error=10.0))

    assert load_winner()["widths"] == [8]
    assert list(ranking.parameters) == [80, 320, 160, 40]
    assert list(ranking.winner) == [True, False, False, False]


def test_sweep_in_which_all_diverged_fails_and_removes_the_stale_winner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WINNER_FILE.parent.mkdir()
    WINNER_FILE.touch()

    with pytest.raises(StillhouseError, match=TRIALS_FILE.name) as error:
        write_ranking("flat", make_results({4: (None, None)}))

    assert error.value.reason == "all_trials_diverged"
    assert TRIALS_FILE.exists()
    assert not WINNER_FILE.exists()
