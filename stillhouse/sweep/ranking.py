"""Ranks a sweep's combinations, and writes the trial table, the Pareto plot and the winner."""

import json
from collections import defaultdict
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import pandas as pd
from matplotlib.ticker import LogLocator

from stillhouse.config.training import StudentConfig
from stillhouse.evaluation.selection import Candidate, average_selection_scores, select_model
from stillhouse.report.charts import ROLE_COLORS, create_size_axes, render_png
from stillhouse.sweep.results import TrialResult
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError

TRIALS_FILE = paths.SWEEP_DIRECTORY / "trials.csv"
PARETO_PLOT_FILE = paths.SWEEP_DIRECTORY / "pareto.png"
WINNER_FILE = paths.SWEEP_DIRECTORY / "winner.yaml"

WINNER_SUFFIX = "-best"
MAX_STUDENT_NAME_LENGTH = 64
SORT_COLUMNS = ["selection_score", "parameters"]


def write_ranking(student_name: str, results: dict[StudentConfig, TrialResult]) -> pd.DataFrame:
    """Select the winner with `select_model`, and write the sweep's three files.

    Returns:
        A row for each combination in which no seed diverged, with its means over the seeds: the
        winner, and then the others by ascending selection score.

    Raises:
        StillhouseError: If every combination diverged. `TRIALS_FILE` is still written.
    """
    varied_keys = _find_varied_keys(list(results))
    _write_trials_file(results, varied_keys)

    combinations = _group_finished_combinations(results)
    if not combinations:
        PARETO_PLOT_FILE.unlink(missing_ok=True)
        WINNER_FILE.unlink(missing_ok=True)
        raise StillhouseError(
            f"Every combination diverged; see {TRIALS_FILE}. Lower learning_rate in params.yaml.",
            reason="all_trials_diverged",
        )

    candidates = []
    rows = []
    for combination, seed_results in combinations.items():
        scores = [result.selection_score for result in seed_results if result.selection_score]
        candidate = Candidate(average_selection_scores(scores), seed_results[0].parameter_count)
        candidates.append(candidate)
        means = {
            "parameters": candidate.size,
            "validation_errors": fmean(result.validation_errors or 0 for result in seed_results),
            "selection_score": candidate.score.value,
            "selection_score_error": candidate.score.standard_error,
        }
        rows.append(_format_settings(combination, varied_keys) | means)
    winner_index = select_model(candidates)

    ranking = pd.DataFrame(rows).sort_values(SORT_COLUMNS, kind="stable")
    # A row is on the Pareto front if it is smaller than every row with a better score.
    ranking["pareto"] = ~ranking.parameters.cummin().duplicated()
    ranking["winner"] = ranking.index == winner_index
    write_bytes_atomically(PARETO_PLOT_FILE, _render_pareto_plot(ranking))
    winner = list(combinations)[winner_index]
    write_bytes_atomically(WINNER_FILE, _format_winner(student_name, winner).encode())
    ranking = ranking.sort_values("winner", ascending=False, kind="stable")
    return ranking.round({"selection_score": 1, "selection_score_error": 1})


def _find_varied_keys(trials: list[StudentConfig]) -> list[str]:
    """Return the keys, other than `seeds`, whose values differ between the trials."""
    keys = [key for key in asdict(trials[0]) if key != "seeds"]
    return [key for key in keys if len({getattr(trial, key) for trial in trials}) > 1]


def _format_settings(trial: StudentConfig, keys: list[str]) -> dict[str, Any]:
    """Return the values of `keys` as table cells, with JSON for those that are not scalars."""
    settings = asdict(trial)
    cells = {}
    for key in keys:
        value = settings[key]
        cells[key] = json.dumps(value) if isinstance(value, tuple | dict | None) else value
    return cells


def _write_trials_file(results: dict[StudentConfig, TrialResult], varied_keys: list[str]) -> None:
    table = pd.DataFrame(
        _format_settings(trial, varied_keys) | {"seed": trial.seeds[0]} | result.to_dict()
        for trial, result in results.items()
    )
    table["validation_errors"] = table.validation_errors.astype("Int64")
    table = table.sort_values(SORT_COLUMNS, kind="stable")
    write_bytes_atomically(TRIALS_FILE, table.to_csv(index=False).encode())


def _group_finished_combinations(
    results: dict[StudentConfig, TrialResult],
) -> dict[StudentConfig, list[TrialResult]]:
    """Map each combination in which no seed diverged, as a config of all seeds, to its results."""
    seeds = tuple(dict.fromkeys(trial.seeds[0] for trial in results))
    results_by_combination = defaultdict(list)
    for trial, result in results.items():
        results_by_combination[replace(trial, seeds=seeds)].append(result)
    return {
        combination: seed_results
        for combination, seed_results in results_by_combination.items()
        if not any(result.has_failed for result in seed_results)
    }


def _format_winner(student_name: str, winner: StudentConfig) -> str:
    """Return the non-default settings as YAML, indented for the `students` section."""
    name = student_name[: MAX_STUDENT_NAME_LENGTH - len(WINNER_SUFFIX)] + WINNER_SUFFIX
    defaults = asdict(StudentConfig())
    lines = [
        f"    {key}: {json.dumps(value)}\n"  # JSON values are valid YAML
        for key, value in asdict(winner).items()
        if value != defaults[key]
    ]
    if not lines:
        return f"  {name}: {{}}\n"
    return f"  {name}:\n{''.join(lines)}"


def _render_pareto_plot(ranking: pd.DataFrame) -> bytes:
    axes = create_size_axes("Selection score (lower is better)")
    axes.scatter(
        ranking.parameters,
        ranking.selection_score,
        s=18,
        color=ROLE_COLORS["control"],
        label="combination",
    )
    front = ranking[ranking.pareto].sort_values("parameters")
    axes.step(
        front.parameters,
        front.selection_score,
        "o-",
        where="post",
        color=ROLE_COLORS["distilled"],
        label="Pareto front",
    )
    axes.set_xlim(ranking.parameters.min() / 2, ranking.parameters.max() * 2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.legend(frameon=False)
    return render_png(axes)
