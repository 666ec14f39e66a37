"""A run's console output: progress bars in a terminal, and occasional lines in a log file."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

type StageStatus = Literal["done", "cached", "failed", "stopped"]

_STATUS_STYLES = {"done": "green", "cached": "dim", "failed": "bold red", "stopped": "yellow"}


class ConsoleReporter:
    """Prints each stage's lines after its name. Progress bars appear inside the `with` block."""

    def __init__(self, stages: Iterable[str]) -> None:
        self._name_width = max(map(len, stages), default=0)
        self._console = Console(soft_wrap=True, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(24),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[label]}", style="dim", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_interactive,
        )
        self._bar_ids: dict[str, TaskID] = {}
        self._start_times: dict[str, float] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.live.stop()

    @contextmanager
    def track_stage(self, stage: str) -> Iterator[None]:
        """Show that `stage` is running during the block."""
        self._start_times[stage] = time.monotonic()
        description = stage.ljust(self._name_width)
        self._bar_ids[stage] = self._bars.add_task(description, total=None, label="")
        if self._bars.disable:
            self.print_line(stage, "started")
        try:
            yield
        finally:
            self._bars.remove_task(self._bar_ids.pop(stage))

    def update_progress(self, stage: str, label: str, fraction: float) -> None:
        # A total just above 1 keeps the clock running when one phase of a stage is complete.
        self._bars.update(self._bar_ids[stage], completed=fraction, total=1.0001, label=label)

    def print_progress(self, stage: str, line: str) -> None:
        """Print a progress line, unless a progress bar already shows it."""
        if self._bars.disable:
            self.print_line(stage, line)

    def print_status(self, stage: str, status: StageStatus) -> None:
        line: str = status
        if status == "done":
            line += f" in {time.monotonic() - self._start_times[stage]:.1f} s"
        self.print_line(stage, line, _STATUS_STYLES[status])

    def print_line(self, stage: str, line: str, style: str = "") -> None:
        # If stdout is closed, the run goes on: Prefect has the same lines. Rich raises SystemExit.
        with suppress(OSError, SystemExit):
            self._console.print(Text.assemble(f"{stage.ljust(self._name_width)}  ", (line, style)))


def print_cached_stages(stages: Collection[str]) -> None:
    reporter = ConsoleReporter(stages)
    for stage in stages:
        reporter.print_status(stage, "cached")
