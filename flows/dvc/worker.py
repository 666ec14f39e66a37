"""`dvc repro --single-item STAGE`, made safe against kills and concurrent edits.

It patches DVC, so each call needs a process of its own.
"""

import json
import logging
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dvc.exceptions import DvcException
from dvc.logger import set_loggers_level
from dvc.repo import lock_repo
from dvc.stage.exceptions import StageCmdFailedError

from stillhouse.flows.dvc import commands, patches
from stillhouse.flows.dvc.repo import format_error, open_repo, write_lock_entry
from stillhouse.flows.dvc.untracked_outputs import check_untracked_outputs
from stillhouse.tasks.runtime import classify_error, get_in_progress_marker
from stillhouse.tasks.runtime.input_snapshot import (
    SNAPSHOT_PATH_ENV,
    InputsChangedError,
    InputSnapshot,
)
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError


@dataclass
class StageResult:
    exit_status: int = 0  # of the stage's command; negative for a signal
    is_cached: bool = True  # DVC already had the outputs for these inputs


def reproduce_stage(stage_name: str, *, force: bool, allow_fork: bool) -> StageResult:
    """Bring one stage up to date. The cause of a failure is printed, not raised.

    Args:
        force: Run the command even if DVC sees no change.
        allow_fork: Run a built-in stage in a fork of this process, instead of a new interpreter.
    """
    result = StageResult()

    def run_command(
        command: str, directory: str, environment: dict[str, str], run_in_shell: Callable[[], int]
    ) -> int:
        result.is_cached = False
        if allow_fork and commands.can_fork(command):
            result.exit_status = commands.run_forked(command, directory, environment)
        else:
            result.exit_status = run_in_shell()
        return result.exit_status

    os.environ["SHELL"] = commands.find_working_shell()
    patches.intercept_commands(run_command)
    try:
        with set_loggers_level(logging.ERROR), TemporaryDirectory() as directory:
            _reproduce(stage_name, force, Path(directory, "input-snapshot.json"), result)
    except StageCmdFailedError:
        pass  # the command has printed the cause, and `result` has its exit status
    except (DvcException, StillhouseError) as error:
        print(f"Error: {format_error(error)}")
        result.exit_status = os.EX_DATAERR if isinstance(error, StillhouseError) else 1
    except Exception as error:
        cause = classify_error(f"{type(error).__name__}: {error}")
        print(f"Error: {cause}" if cause else traceback.format_exc())
        result.exit_status = 1
    return result


def _reproduce(stage_name: str, force: bool, snapshot_path: Path, result: StageResult) -> None:
    repo = open_repo()
    with lock_repo(repo):
        (stage,) = repo.stage.collect(stage_name)
        if force:  # DVC hashes the deps beforehand only for its run cache, which `force` skips
            stage.save_deps()
        check_untracked_outputs([stage])
        marker = get_in_progress_marker(stage_name)
        write_bytes_atomically(marker, b"")
        if stage.cmd and not stage.frozen:
            patches.verify_before_save(stage, partial(_verify_inputs, snapshot_path))
        if stage.reproduce(force=force, run_env={SNAPSHOT_PATH_ENV: str(snapshot_path)}):
            write_lock_entry(repo, stage)
            if not stage.cmd:  # a .dvc file whose data changed
                result.is_cached = False
        marker.unlink()


def _verify_inputs(snapshot_path: Path, changed_deps: list[Any]) -> None:
    """Raise InputsChangedError if an input changed between the stage's start and DVC's hashing.

    A built-in stage leaves a snapshot of its inputs, which also exempts deps that may grow. Other
    deps, and all those of a user's stage, are compared by their DVC hashes.
    """
    snapshot_deps = {}
    if snapshot_path.exists():
        snapshot = InputSnapshot.from_dict(json.loads(snapshot_path.read_text()))
        snapshot.verify()
        snapshot_deps = snapshot.stat_digests
    changed_names = [str(dep) for dep in changed_deps if dep.def_path not in snapshot_deps]
    if changed_names:
        raise InputsChangedError(changed_names)
