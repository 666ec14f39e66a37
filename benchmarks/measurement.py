"""Timing, and printing the results as a Markdown table."""

import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

TABLE_HEADER = (
    "| Task | Stillhouse | Baseline | Baseline time | Speedup | Note |\n|---|--:|---|--:|--:|---|"
)


@dataclass(frozen=True)
class BenchmarkResult:
    """One row of the table: Stillhouse's time for `task`, and optionally a baseline's."""

    task: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    note: str = ""

    def format_row(self) -> str:
        baseline_time = speedup = ""
        if self.baseline_seconds is not None:
            baseline_time = f"{self.baseline_seconds:.3g} s"
            speedup = f"{self.baseline_seconds / self.seconds:.1f}×"
        cells = self.task, f"{self.seconds:.3g} s", self.baseline, baseline_time, speedup, self.note
        return f"| {' | '.join(cells)} |"


Benchmark = Callable[[], Iterable[BenchmarkResult]]


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the seconds that one call takes, including its queued GPU kernels, and its result."""
    start_time = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time, result


def time_seeds[T](
    function: Callable[[int], T], seed_count: int, *, warm_up: bool = True
) -> tuple[float, list[T]]:
    """Return the median seconds of `function(seed)` over `seed_count` seeds, and the results.

    With `warm_up`, seed 0 is an additional call that is not timed.
    """
    if warm_up:
        time_call(lambda: function(0))
    first_seed = 1 if warm_up else 0
    durations = []
    results = []
    for seed in range(first_seed, first_seed + seed_count):
        seconds, result = time_call(partial(function, seed))
        durations.append(seconds)
        results.append(result)
    return statistics.median(durations), results


def time_median(
    function: Callable[[], object], repeat_count: int, *, warm_up: bool = True
) -> float:
    """Return the median seconds of `repeat_count` calls, after an untimed one with `warm_up`."""
    if warm_up:
        time_call(function)
    return statistics.median(time_call(function)[0] for _ in range(repeat_count))


def run_benchmarks(benchmarks: Mapping[str, Benchmark], names: Sequence[str] = ()) -> None:
    """Run the benchmarks in `names`, or all of them, and print each result as it arrives.

    A failing benchmark prints its traceback, and the remaining ones still run.

    Raises:
        SystemExit: At once if a name is unknown, and at the end if any benchmark failed.
    """
    unknown_names = [name for name in names if name not in benchmarks]
    if unknown_names:
        sys.exit(
            f"Unknown benchmarks: {', '.join(unknown_names)}. Choose from: {', '.join(benchmarks)}."
        )
    print(TABLE_HEADER, flush=True)
    failed_names = []
    for name in names or benchmarks:
        try:
            for result in benchmarks[name]():
                print(result.format_row(), flush=True)
        except Exception:
            failed_names.append(name)
            print(f"The benchmark {name} failed:\n{traceback.format_exc()}", file=sys.stderr)
    if failed_names:
        sys.exit(f"Failed benchmarks: {', '.join(failed_names)}.")
