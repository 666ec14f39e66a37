"""Progress reporting for a stage that consists of several phases."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stillhouse.utils.progress import ProgressCallback, track_progress

logger = logging.getLogger(__name__)


class PhaseTracker:
    """Numbers a stage's progress bars, so that 100% of a phase is not read as the stage's end."""

    def __init__(self, stage: str, phase_names: Sequence[str]) -> None:
        """`phase_names` lists every phase that will run, in order."""
        self._stage = stage
        self._phase_names = list(phase_names)

    @contextmanager
    def track(self, phase_name: str, total: int) -> Iterator[ProgressCallback]:
        """Yield a callback that takes the number of units completed so far, out of `total`."""
        phase_number = self._phase_names.index(phase_name) + 1
        label = f"{self._stage}, phase {phase_number} of {len(self._phase_names)} ({phase_name})"
        # Progress lines are rate-limited, so a short phase would otherwise not appear in a log.
        logger.info("%s", label)
        with track_progress(label, total) as report_progress:
            yield report_progress


class ProgressCounter:
    """Accumulates increments for a `ProgressCallback`, which takes a running total."""

    def __init__(self, report_progress: ProgressCallback) -> None:
        self.completed = 0
        self._report_progress = report_progress

    def add(self, count: int) -> None:
        self.completed += count
        self._report_progress(self.completed)
