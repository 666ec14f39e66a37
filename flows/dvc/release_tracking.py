"""Tracks the release in release.dvc. It depends on earlier releases, so it cannot be a stage.

That file has two outputs, so that one write records both: release/ and data/manifests/.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from dvc.repo import Repo
from dvc.stage.serialize import to_single_stage_file
from dvc.utils.serialize import dumps_yaml

from stillhouse.config.schema import PipelineConfig
from stillhouse.data.manifest_paths import MANIFEST_DIRECTORY
from stillhouse.flows.dvc.release_checkout import check_out_release
from stillhouse.flows.dvc.repo import open_locked_repo
from stillhouse.release import registry
from stillhouse.release.decision_key import is_decision_current
from stillhouse.release.headline import clear_change
from stillhouse.release.registry import ReleaseRecord
from stillhouse.release.summary_key import is_summary_current
from stillhouse.release.workspace_state import (
    DVC_FILE,
    capture_workspace_state,
    load_workspace_state,
    read_dvc_file,
    save_workspace_state,
)
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError


def is_release_current(config: PipelineConfig) -> bool:
    """Return whether the last release decision and its summary are those of the current results."""
    synchronize_release()
    record = registry.recover_release_record()
    return is_decision_current(record, config) and is_summary_current(config)


def update_release(config: PipelineConfig) -> tuple[ReleaseRecord, bool]:
    """Return the release decision for the current results, and whether this call made it."""
    with track_release_directory():
        record = registry.recover_release_record()
        is_current = is_decision_current(record, config)
        if is_current and is_summary_current(config):
            return clear_change(record), False
        from stillhouse.release import promotion  # imports ONNX Runtime

        if is_current:
            return clear_change(promotion.refresh_summary(config)), False
        return promotion.promote_candidate(config), True


@contextmanager
def track_release_directory() -> Iterator[None]:
    """Synchronize the release, and record any change that the block makes in release.dvc."""
    synchronize_release()
    save_workspace_state(capture_workspace_state(is_changing=True))
    try:
        yield
    finally:
        try:
            with open_locked_repo() as repo:
                _commit_release(repo)
        except StillhouseError as error:
            message = f"{DVC_FILE} could not be updated, which the next run will do: {error}"
            raise error.with_message(message) from None


def synchronize_release() -> None:
    """Make release/ and release.dvc agree. The caller holds the workspace lock.

    release.dvc takes precedence, unless a process was killed before it could record its change.
    """
    state = load_workspace_state()
    has_uncommitted_change = (
        state is not None
        and state.is_changing
        and state.dvc_file_text == read_dvc_file()
        and registry.is_release_intact()
    )
    with open_locked_repo() as repo:
        if DVC_FILE.exists() and not has_uncommitted_change:
            check_out_release(repo, state)
        _commit_release(repo)


def _commit_release(repo: Repo) -> None:
    """Like `dvc add`, but release.dvc is replaced atomically and the files are not relinked."""
    if not registry.is_release_intact():
        return
    registry.write_release_files({})  # upgrades the directory of an earlier version
    directories = (paths.RELEASE_DIRECTORY, MANIFEST_DIRECTORY)
    output_paths = [path.as_posix() for path in directories if path.exists()]
    is_first_release = not DVC_FILE.exists()
    if is_first_release or _has_changed(repo, output_paths):
        stage = repo.stage.create(
            single_stage=True, validate=False, fname=str(DVC_FILE), outs=output_paths
        )
        for output in stage.outs:
            output.save()
            output.commit(relink=False)
        write_bytes_atomically(DVC_FILE, dumps_yaml(to_single_stage_file(stage)).encode())
    if is_first_release:  # so that a nightly `git commit -a` includes it
        subprocess.run(["git", "add", DVC_FILE], capture_output=True)
    save_workspace_state(capture_workspace_state())


def _has_changed(repo: Repo, output_paths: list[str]) -> bool:
    stage = repo.stage.load_one(DVC_FILE)
    return [output.def_path for output in stage.outs] != output_paths or stage.changed()
