"""Restores a workspace after a failed or killed run. Callers hold the workspace lock."""

import shutil
from collections.abc import Collection
from pathlib import Path
from uuid import UUID

from dvc.repo import Repo
from dvc.utils.serialize import dumps_yaml, parse_yaml_for_update

from stillhouse.flows.dvc.repo import open_locked_repo
from stillhouse.flows.dvc.untracked_outputs import check_untracked_outputs
from stillhouse.tasks.runtime import get_in_progress_marker
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically

# Holds the ID of the flow run that is running stages. If a later run finds it, that one was killed.
RUN_MARKER = paths.STATE_DIRECTORY / "in-progress"


def get_killed_flow_run_id() -> str:
    """Return the ID of a flow run that never finished its stages, or "" if there is none."""
    try:
        return str(UUID(RUN_MARKER.read_text()))
    except FileNotFoundError, ValueError:  # the marker may be truncated
        return ""


def clean_up_killed_run() -> None:
    """Delete the temporary files of a killed run, if there was one."""
    if RUN_MARKER.exists():
        with open_locked_repo() as repo:
            _delete_temporary_files(repo)


def mark_run_started(flow_run_id: str) -> None:
    write_bytes_atomically(RUN_MARKER, flow_run_id.encode())


def finalize_run(incomplete_stages: Collection[str]) -> None:
    """End the run, and restore the last good outputs of stages that started but did not finish."""
    with open_locked_repo() as repo:
        if incomplete_stages:
            _delete_temporary_files(repo)
            _restore_outputs(repo, incomplete_stages)
        else:
            _sort_lock_file(repo)
    RUN_MARKER.unlink()


def _restore_outputs(repo: Repo, stage_names: Collection[str]) -> None:
    """Check out the outputs that DVC deleted before it ran the stages."""
    stages = [
        stage
        for stage in repo.index.stages
        # Without a marker, the stage was refused for an untracked file, which must not be lost.
        if stage.cmd
        and stage.addressing in stage_names
        and get_in_progress_marker(stage.addressing).exists()
    ]
    check_untracked_outputs(stages)
    targets = [stage.addressing for stage in stages if stage.outs]
    if targets:
        repo.checkout(targets, force=True, allow_missing=True)


def _delete_temporary_files(repo: Repo) -> None:
    # DVC crashes when it next reads a run cache entry that is only partly written.
    for entry in Path(repo.stage_cache.cache_dir).glob("*/*"):
        for temporary_file in entry.glob("*.tmp"):
            temporary_file.unlink()
        if not any(entry.iterdir()):
            entry.rmdir()
    cache_directory = Path(repo.cache.local.path)
    if cache_directory.is_relative_to(repo.root_dir):  # others may be writing to a shared cache
        for temporary_file in cache_directory.glob("*/.*.tmp"):
            temporary_file.unlink()
    output_directories = {Path(output.fs_path).parent for output in repo.index.outs}
    for directory in {Path(repo.root_dir), *output_directories}:
        for temporary_directory in directory.glob(".stillhouse-tmp-*"):
            shutil.rmtree(temporary_directory)


def _sort_lock_file(repo: Repo) -> None:
    """Order dvc.lock like dvc.yaml, not by completion time, and drop removed stages.

    The content of each entry is unchanged.
    """
    path = Path("dvc.lock")
    if not path.exists():
        return
    lock = parse_yaml_for_update(path.read_text(encoding="utf-8"), path)
    entries = lock["stages"]
    names = [stage.name for stage in repo.stage.collect("dvc.yaml") if stage.name in entries]
    if names != list(entries):
        lock["stages"] = {name: entries[name] for name in names}
        write_bytes_atomically(path, dumps_yaml(lock).encode())
