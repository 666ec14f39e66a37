"""Kills runs at random times. After a rerun, each must have the bytes of an uninterrupted run.

python benchmarks/soak.py [--kills 50] [--seed 0]
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil

from stillhouse.workspace.creation import create_workspace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny import configure_tiny_pipeline, hash_outputs
from support.workspaces import Workspace, parse_executed_stages, wait_until

KILL_TARGETS = ("flow", "Ctrl-C", "stage", "worker")  # all but Ctrl-C get SIGKILL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)

    root = Path(mkdtemp(prefix="stillhouse-soak-")).resolve() / "workspace"
    create_workspace(root)
    configure_tiny_pipeline(root)
    workspace = Workspace(root)
    workspace.run("--set", "students.wide-mlp=null", "fetch")  # also creates Prefect's database
    delete_outputs(root)
    start_time = time.monotonic()
    workspace.run()
    run_seconds = time.monotonic() - start_time
    expected_hashes = hash_outputs(root)
    print(
        f"An uninterrupted run takes {run_seconds:.0f} s and writes {len(expected_hashes)} files."
    )

    for kill_number in range(1, options.kills + 1):
        kill_target = KILL_TARGETS[(kill_number - 1) % len(KILL_TARGETS)]
        while True:
            delay = rng.uniform(0, run_seconds)
            if killed_run := start_and_kill(workspace, kill_target, delay):
                break
            run_seconds *= 0.98  # the run ended before the kill
        rerun_stages = parse_executed_stages(workspace.run())
        repeated_stages = rerun_stages & parse_executed_stages(killed_run.read_output())
        changed_files = {name for name, _ in hash_outputs(root).items() ^ expected_hashes.items()}
        if changed_files or repeated_stages or not workspace.is_up_to_date():
            sys.exit(
                f"Kill {kill_number} ({kill_target}) in {root}: "
                f"{changed_files=}, {repeated_stages=}"
            )
        print(
            f"{kill_number:3} {kill_target:6} at {delay:4.1f} s: "
            f"{len(rerun_stages)} stages rerun, identical bytes; "
            f"the killed run's exit status was {killed_run.returncode}",
            flush=True,
        )
    shutil.rmtree(root.parent)


def delete_outputs(root: Path) -> None:
    for name in ("data", "models", "reports", "release", ".dvc/cache", ".stillhouse/checkpoints"):
        shutil.rmtree(root / name, ignore_errors=True)
    for name in ("dvc.lock", "release.dvc"):
        (root / name).unlink(missing_ok=True)


def start_and_kill(workspace: Workspace, kill_target: str, delay: float) -> subprocess.Popen | None:
    """Start a run from scratch and kill it after `delay` seconds. Return None if it ended first."""
    delete_outputs(workspace.root)
    run = workspace.start("stillhouse", "run")
    time.sleep(delay)
    while run.poll() is None:
        if try_kill(run, kill_target):
            run.wait(120)  # it may finish, if only a probe such as the shell check was killed
            wait_until(lambda: not workspace.list_processes(), timeout=10)
            return run
        time.sleep(0.02)
    return None


def try_kill(run: subprocess.Popen, kill_target: str) -> bool:
    """Return False if no process of that kind exists at the moment."""
    if kill_target in ("flow", "Ctrl-C"):
        os.killpg(run.pid, signal.SIGKILL if kill_target == "flow" else signal.SIGINT)
        return True
    with suppress(psutil.Error):
        for child in psutil.Process(run.pid).children():
            workers = child.children() if "forkserver" in str(child.cmdline()) else []
            for worker in workers:
                targets = [worker] if kill_target == "worker" else worker.children(recursive=True)
                if targets:
                    targets[-1].kill()
                    return True
    return False


if __name__ == "__main__":
    main()
