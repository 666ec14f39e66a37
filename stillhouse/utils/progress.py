"""Progress reporting on stderr: a bar in a terminal, and periodic lines otherwise."""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

logger = logging.getLogger(__name__)

ProgressCallback = Callable[[int], None]  # takes the total amount completed so far

# A flow sets this variable, parses lines of "PROGRESS_PREFIX completed total label" from its
# stages and draws the bars itself.
PROGRESS_RELAY_ENV = "STILLHOUSE_RELAY_PROGRESS"
PROGRESS_PREFIX = "::progress::"
RELAY_INTERVAL_SECONDS = 0.25
LOG_INTERVAL_SECONDS = 15

_RATE_WINDOW_SECONDS = 60
_MIN_RATE_WINDOW_SECONDS = 3


@contextmanager
def track_progress(label: str, total: int) -> Iterator[ProgressCallback]:
    """Yield a callback that reports progress towards `total`.

    Outside a flow, nothing is shown unless the `stillhouse` logger is enabled for INFO.
    """
    estimator = _RemainingTimeEstimator(total)

    def write_relay_line(completed: int) -> None:
        suffix = estimator.format_suffix(completed)
        _write_line(f"{PROGRESS_PREFIX} {completed} {total} {label}{suffix}")

    def write_log_line(completed: int) -> None:
        fraction = completed / max(total, 1)
        _write_line(f"{label}: {fraction:.0%}{estimator.format_suffix(completed)}")

    if PROGRESS_RELAY_ENV in os.environ:
        _write_line(f"{PROGRESS_PREFIX} 0 {total} {label}")  # replaces the previous label at once
        yield _throttle_callback(write_relay_line, RELAY_INTERVAL_SECONDS)
    elif not logger.isEnabledFor(logging.INFO):
        yield lambda completed: None
    elif sys.stderr.isatty() and find_spec("rich"):  # rich is optional on a GPU host
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as display:
            task_id = display.add_task(label, total=total)
            yield lambda completed: display.update(task_id, completed=completed)
    else:
        yield _throttle_callback(write_log_line, LOG_INTERVAL_SECONDS)


class _RemainingTimeEstimator:
    """Extrapolates from the recent rate, since early work may come from a checkpoint or a cache."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._samples: deque[tuple[float, int]] = deque()  # (monotonic time, amount completed)

    def format_suffix(self, completed: int) -> str:
        """Record a sample, and return text such as ", 12 s left", or "" without an estimate."""
        now = time.monotonic()
        self._samples.append((now, completed))
        while len(self._samples) > 2 and self._samples[0][0] < now - _RATE_WINDOW_SECONDS:
            self._samples.popleft()

        window_start, completed_at_start = self._samples[0]
        window_seconds = now - window_start
        completed_in_window = completed - completed_at_start
        remaining = self._total - completed
        if completed_in_window <= 0 or window_seconds < _MIN_RATE_WINDOW_SECONDS or remaining <= 0:
            return ""
        remaining_seconds = window_seconds * remaining / completed_in_window
        if remaining_seconds > 100:
            return f", {remaining_seconds / 60:.0f} min left"
        return f", {remaining_seconds:.0f} s left"


def _write_line(line: str) -> None:
    # Not a log record: those go to stdout, which may carry a command's CSV or JSON output.
    sys.stderr.write(f"{line}\n")
    sys.stderr.flush()


def _throttle_callback(callback: ProgressCallback, interval_seconds: float) -> ProgressCallback:
    """Return a callback that forwards at most one call per interval, and none in the first one."""
    next_call_time = time.monotonic() + interval_seconds

    def call_if_due(completed: int) -> None:
        nonlocal next_call_time
        now = time.monotonic()
        if now >= next_call_time:
            next_call_time = now + interval_seconds
            callback(completed)

    return call_if_due
