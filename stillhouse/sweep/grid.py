"""Expands the `sweep` section of params.yaml into trials."""

import math
from dataclasses import asdict
from itertools import product
from typing import Any

from stillhouse.config.schema import PipelineConfig, SweepConfig
from stillhouse.config.training import StudentConfig
from stillhouse.config.validation import suggest_choice, validate_config
from stillhouse.utils.errors import StillhouseError

MAX_TRIAL_COUNT = 10_000
CONTROL_ONLY_KEYS = ("label_smoothing", "control_learning_rate")


def expand_grid(config: PipelineConfig) -> list[StudentConfig]:
    """Return one distinct config, with a single seed, for each combination and seed.

    Raises:
        StillhouseError: If the `sweep` section is missing, invalid or too large.
    """
    sweep = config.sweep
    if sweep is None:
        raise StillhouseError(
            "params.yaml has no sweep section. See `stillhouse manual scaling`.",
            reason="missing_sweep",
        )
    if sweep.student not in config.students:
        hint = suggest_choice(sweep.student, config.students)
        raise StillhouseError(
            f"params.yaml: sweep.student: no student {sweep.student!r}. {hint}",
            reason="unknown_student",
        )
    base_settings = asdict(config.students[sweep.student])
    _validate_keys(sweep, list(base_settings))

    values_by_key = {"seeds": base_settings["seeds"], **sweep.values}
    trial_count = math.prod(len(values) for values in values_by_key.values())
    if trial_count > MAX_TRIAL_COUNT:
        raise StillhouseError(
            f"params.yaml: the sweep has {trial_count:,} trials, and the limit is "
            f"{MAX_TRIAL_COUNT:,}. List fewer values in sweep.values.",
            reason="too_many_trials",
        )
    values_by_key["seeds"] = [[seed] for seed in values_by_key["seeds"]]
    trials = []
    for values in product(*values_by_key.values()):
        overrides = dict(zip(values_by_key, values, strict=True))
        trials.append(_parse_trial(base_settings | overrides))
    return list(dict.fromkeys(trials))


def _validate_keys(sweep: SweepConfig, student_keys: list[str]) -> None:
    for key, values in sweep.values.items():
        if key not in student_keys:
            cause = f"unknown key. {suggest_choice(key, student_keys)}"
        elif not values:
            cause = "the list is empty. List at least one value."
        elif key in CONTROL_ONLY_KEYS:
            cause = "this key affects only controls, which a sweep does not train. Remove it."
        else:
            continue
        raise StillhouseError(
            f"params.yaml: sweep.values.{key}: {cause}", reason="invalid_sweep_values"
        )


def _parse_trial(settings: dict[str, Any]) -> StudentConfig:
    trial, issues = validate_config(StudentConfig, settings)
    if trial is None:
        issue = issues[0]
        location = f"sweep.values.{issue.key[0]}" if issue.key else "sweep.values"
        raise StillhouseError(
            f"params.yaml: {location}: {issue.message}", reason="invalid_sweep_values"
        )
    return trial
