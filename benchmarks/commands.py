"""Runs and times subprocesses: Stillhouse's commands, and the scripts in baselines/."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from PIL import Image

from benchmarks.measurement import BenchmarkResult, time_call, time_median
from stillhouse.utils import paths

BIN_DIRECTORY = Path(sys.executable).parent
BASELINES_DIRECTORY = Path(__file__).absolute().with_name("baselines")
BASELINE_PYTHON = BASELINES_DIRECTORY.parents[1] / ".venv-baselines/bin/python"
MEMORY_POLL_INTERVAL_SECONDS = 0.25

Command = Sequence[str | Path]


def run_command(
    command: Command, cwd: Path | None = None, extra_env: Mapping[str, str] | None = None
) -> str:
    """Return the stdout of `command`, with this environment's programs first on PATH.

    Raises:
        RuntimeError: If the exit status is not 0. The message holds the command's output.
    """
    env = {**os.environ, **(extra_env or {})}
    env["PATH"] = f"{BIN_DIRECTORY}{os.pathsep}{env['PATH']}"
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(
            f"`{' '.join(map(str, command))}` exited with status {process.returncode}:\n"
            f"{process.stdout}{process.stderr}"
        )
    return process.stdout


def run_baseline_script(
    python: Path, script_name: str, *arguments: object, extra_env: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Run a script in baselines/ with `python`, and return the JSON on its last line of stdout."""
    command: Command = [python, BASELINES_DIRECTORY / script_name, *map(str, arguments)]
    return json.loads(run_command(command, extra_env=extra_env).splitlines()[-1])


def build_baseline_env(cache_directory: Path) -> dict[str, str]:
    """Return variables that keep Hugging Face datasets offline and TensorFlow quiet."""
    return {"HF_HOME": str(cache_directory), "HF_HUB_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


def measure_command(
    task: str, command: Command, cwd: Path, extra_env: Mapping[str, str] | None = None
) -> BenchmarkResult:
    """Time one run of `command`, and note the peak resident memory of its largest process."""
    peak_bytes = 0
    with ThreadPoolExecutor(max_workers=1) as executor:
        future = executor.submit(time_call, partial(run_command, command, cwd, extra_env))
        while not wait([future], MEMORY_POLL_INTERVAL_SECONDS).done:
            for process in psutil.Process().children(recursive=True):
                peak_bytes = max(peak_bytes, _read_peak_resident_bytes(process.pid))
    seconds, _ = future.result()
    note = f"largest process {peak_bytes / 1e9:.2f} GB" if peak_bytes else ""
    return BenchmarkResult(task, seconds, note=note)


def measure_cli_startup(repeat_count: int) -> Iterator[BenchmarkResult]:
    """Time commands from start to exit, with one blank image as their input."""
    with TemporaryDirectory() as directory:
        image_file = Path(directory, "blank.png")
        Image.new("L", (28, 28)).save(image_file)
        commands: list[Command] = [
            ["stillhouse", "--help"],
            ["stillhouse", "inspect", image_file],
            ["stillhouse", "predict", paths.MODELS_DIRECTORY / "tiny-cnn.onnx", image_file],
        ]
        for command in commands:
            seconds = time_median(partial(run_command, command), repeat_count)
            yield BenchmarkResult(f"stillhouse {command[1]}", seconds)


def _read_peak_resident_bytes(pid: int) -> int:
    """Return Linux's VmHWM for `pid`, or 0 if the process has exited or /proc is absent."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return 1024 * int(line.split()[1])
    return 0
