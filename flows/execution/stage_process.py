"""The process that reproduces one stage, and the interpretation of its output."""

import asyncio
import multiprocessing
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from stillhouse.flows.dvc.worker import StageResult, reproduce_stage
from stillhouse.flows.execution.fork_server import start_process
from stillhouse.flows.execution.process_group import ManagedProcessGroup
from stillhouse.tasks.runtime import OUT_OF_MEMORY_MESSAGE, classify_error
from stillhouse.utils.logging import configure_console_logging
from stillhouse.utils.progress import PROGRESS_PREFIX, PROGRESS_RELAY_ENV
from stillhouse.utils.urls import redact_urls

POLL_INTERVAL_SECONDS = 0.02
MAX_ERROR_LINES = 40
ERROR_PREFIX = "Error: "


class StageOutput:
    """Splits a stage's output into log lines, progress updates and a final error message.

    Args:
        on_line: Receives each log line.
        on_progress: Receives a label and the completed fraction.
    """

    def __init__(
        self, on_line: Callable[[str], None], on_progress: Callable[[str, float], None]
    ) -> None:
        self._on_line = on_line
        self._on_progress = on_progress
        self._recent_lines = deque[str](maxlen=MAX_ERROR_LINES)
        # An error message is withheld from the log, because the failed task reports it.
        self._withheld_lines: list[str] = []

    def add_line(self, raw_line: str) -> None:
        line = redact_urls(raw_line.rstrip())
        if line.startswith(PROGRESS_PREFIX):
            _, completed, total, label = f"{line} ".split(" ", 3)
            self._on_progress(label.strip(), min(float(completed) / max(float(total), 1), 1))
        elif line:
            self._recent_lines.append(line)
            self._withheld_lines.append(line)
            is_error = self._withheld_lines[0].startswith(ERROR_PREFIX)
            if not is_error or len(self._withheld_lines) == MAX_ERROR_LINES:
                self.flush()

    def flush(self) -> None:
        """Log the withheld lines. A user's command may print an error line and still succeed."""
        while self._withheld_lines:
            self._on_line(self._withheld_lines.pop(0))

    def describe_failure(self, exit_status: int) -> str:
        """Return the stage's own error message, or else its last line, such as an exception."""
        if exit_status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return f"Its process was killed with SIGKILL. Likely cause: {OUT_OF_MEMORY_MESSAGE}"
        lines = list(self._recent_lines)
        error_indices = [index for index, line in enumerate(lines) if line.startswith(ERROR_PREFIX)]
        if error_indices:
            return "\n".join(lines[error_indices[-1] :]).removeprefix(ERROR_PREFIX)
        last_line = lines[-1] if lines else "It printed nothing."
        return classify_error(last_line) or f"{last_line} (exit status {exit_status})"


async def run_stage_process(
    stage: str,
    *,
    force: bool,
    allow_fork: bool,
    environment: dict[str, str],
    output: StageOutput,
    stop_event: threading.Event,
) -> StageResult:
    """Reproduce `stage` in a new process group, and stream its output.

    The whole group is killed when the stage ends, when `stop_event` is set, and when this
    coroutine is cancelled, as by a task timeout.
    """
    output_reader, output_writer = multiprocessing.Pipe(duplex=False)
    result_reader, result_writer = multiprocessing.Pipe(duplex=False)
    with ManagedProcessGroup() as group, output_reader, result_reader:
        with output_writer, result_writer:
            worker = start_process(
                _run_worker,
                stage,
                force,
                allow_fork,
                _build_environment(environment),
                group.id,
                output_writer,
                result_writer,
            )
        killed = threading.Event()
        streaming = asyncio.create_task(
            asyncio.to_thread(_stream_output, output_reader, output, killed)
        )
        try:
            while worker.is_alive() and not stop_event.is_set():
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
        finally:
            worker.kill()  # it may not have joined the group yet
            worker.join()
            group.kill()
            killed.set()
            await asyncio.shield(streaming)
        try:
            return result_reader.recv()
        except EOFError:
            return StageResult(exit_status=worker.exitcode or 1, is_cached=False)


def _build_environment(overrides: dict[str, str]) -> dict[str, str]:
    # dvc.yaml runs `python`, which must be this interpreter even if its venv is not activated.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    fixed = {"PATH": search_path, "PYTHONUNBUFFERED": "1", PROGRESS_RELAY_ENV: "1"}
    return {**os.environ, **fixed, **overrides}


def _stream_output(connection: Connection, output: StageOutput, killed: threading.Event) -> None:
    """Read until end of file, or until `killed`: a daemon that left the group may hold the pipe."""
    unfinished_line = b""
    while True:
        is_last_poll = killed.is_set()
        if not connection.poll(0.1):
            if is_last_poll:
                break
            continue
        chunk = os.read(connection.fileno(), 2**16)
        if not chunk:
            break
        *lines, unfinished_line = re.split(rb"[\r\n]", unfinished_line + chunk)
        for line in lines:
            output.add_line(line.decode(errors="replace"))
    output.add_line(unfinished_line.decode(errors="replace"))


def _run_worker(
    stage: str,
    force: bool,
    allow_fork: bool,
    environment: dict[str, str],
    group_id: int,
    output_writer: Connection,
    result_writer: Connection,
) -> None:
    """The entry point of the stage's process."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output_writer.fileno(), stream.fileno())
        stream.reconfigure(write_through=True, line_buffering=True)  # type: ignore[union-attr]
    for connection in (output_writer, result_writer):  # a stage's command must not hold them open
        os.set_inheritable(connection.fileno(), False)
    os.setpgid(0, group_id)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    os.environ.update(environment)
    configure_console_logging()
    result_writer.send(reproduce_stage(stage, force=force, allow_fork=allow_fork))
    os._exit(0)  # unloading the preloaded libraries would take a second
