"""Groups trials into stacks, which train on shared batches."""

import math
from collections import defaultdict
from dataclasses import fields

from stillhouse.config.training import StudentConfig

# The trials of a stack may differ in these fields, and only in these.
PER_MEMBER_FIELDS = {
    "seeds",
    "learning_rate",
    "weight_decay",
    "loss",
    "temperature",
    "hard_weight",
    "feature_weight",
}
MAX_STACK_SIZE = 32  # trials; a larger stack is no faster per trial, and costs more to retry
MAX_STACK_UNITS = 4096  # hidden units in a stack, which bounds its memory
UNITS_PER_CHANNEL = 8  # the cost of one convolution channel, in hidden units of an MLP
DEFAULT_UNITS = 512  # for a timm or custom architecture without `widths`


def group_trials(trials: list[StudentConfig], worker_count: int) -> list[list[StudentConfig]]:
    """Return stacks, slowest first, that are small enough to keep `worker_count` workers busy."""
    compatible_trials = defaultdict(list)
    # Consecutive members with the same loss share one call of it.
    for trial in sorted(trials, key=lambda trial: trial.loss):
        compatible_trials[_get_shared_settings(trial)].append(trial)

    trials_per_worker = math.ceil(len(trials) / worker_count)
    stacks = []
    for group in compatible_trials.values():
        max_size_in_memory = max(1, MAX_STACK_UNITS // _estimate_units(group[0]))
        max_size = min(MAX_STACK_SIZE, max_size_in_memory, trials_per_worker)
        stack_count = math.ceil(len(group) / max_size)
        even_size = math.ceil(len(group) / stack_count)
        stacks += [group[start : start + even_size] for start in range(0, len(group), even_size)]
    return sorted(stacks, key=_estimate_stack_cost, reverse=True)


def _get_shared_settings(trial: StudentConfig) -> tuple[object, ...]:
    names = [field.name for field in fields(trial) if field.name not in PER_MEMBER_FIELDS]
    return tuple(getattr(trial, name) for name in names)


def _estimate_stack_cost(stack: list[StudentConfig]) -> int:
    return len(stack) * stack[0].epochs * _estimate_units(stack[0])


def _estimate_units(trial: StudentConfig) -> int:
    """Return a rough measure of a trial's time and memory, in hidden units of an MLP."""
    if trial.architecture == "mlp":
        return max(1, sum(trial.widths))
    return UNITS_PER_CHANNEL * sum(trial.widths) or DEFAULT_UNITS
