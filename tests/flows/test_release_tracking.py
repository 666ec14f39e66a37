"""release.dvc and the release, through damage, interruptions and git, in a workspace of 0.2.0."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from dvc.repo import Repo

from stillhouse.config.loading import load_config
from stillhouse.data.manifest_paths import LEGACY_MANIFEST_DIRECTORY, MANIFEST_DIRECTORY
from stillhouse.flows.dvc import release_tracking
from stillhouse.flows.dvc.release_tracking import (
    is_release_current,
    synchronize_release,
    track_release_directory,
    update_release,
)
from stillhouse.release import registry
from stillhouse.release.promotion import pin_model
from stillhouse.release.registry import CARD_FILE, HISTORY_FILE, MODEL_FILE, RECORD_FILE
from stillhouse.release.status import load_status_headline
from stillhouse.release.workspace_state import DVC_FILE
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

pytestmark = pytest.mark.parametrize("legacy_workspace", ["0.2.0"], indirect=True)

TEACHER_FILE = paths.MODELS_DIRECTORY / "teacher.onnx"


@pytest.fixture
def config(legacy_workspace):
    """Give the workspace a git repository and a DVC cache with its release."""
    subprocess.run(["git", "init", "-q"], check=True)
    with Repo() as repo:
        repo.add(str(paths.RELEASE_DIRECTORY))
    return load_config()


@pytest.fixture
def upgraded_config(config):
    update_release(config)
    return config


def read_directory(directory=paths.RELEASE_DIRECTORY):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def pin_teacher(config):
    with track_release_directory():
        pin_model(TEACHER_FILE, config)


def is_tracked():
    with Repo() as repo:
        return not repo.status([str(DVC_FILE)])


def test_upgrade_moves_the_manifests_and_adds_no_history_row(config):
    manifests = list(read_directory(LEGACY_MANIFEST_DIRECTORY).values())
    history = registry.load_history()

    _, is_new = update_release(config)

    assert not LEGACY_MANIFEST_DIRECTORY.exists()
    assert [path.read_bytes() for path in MANIFEST_DIRECTORY.glob("*.safetensors")] == manifests
    assert (is_new, registry.load_history()) == (False, history)
    assert "ORT_DISABLE_TELEMETRY" in CARD_FILE.read_text()
    assert is_release_current(config)


def test_manifests_survive_push_and_pull(upgraded_config, tmp_path):
    manifests = read_directory(MANIFEST_DIRECTORY)
    with Repo(config={"remote": {"store": {"url": str(tmp_path / "remote")}}}) as repo:
        repo.push([str(DVC_FILE)], remote="store")
        for directory in (".dvc/cache", MANIFEST_DIRECTORY, paths.RELEASE_DIRECTORY):
            shutil.rmtree(directory)

        repo.pull([str(DVC_FILE)], remote="store")

    assert read_directory(MANIFEST_DIRECTORY) == manifests


def test_dvc_file_of_an_earlier_version_does_not_restore_manifests_into_the_release(config):
    legacy_dvc_file = DVC_FILE.read_bytes()
    update_release(config)
    DVC_FILE.write_bytes(legacy_dvc_file)

    synchronize_release()

    assert not LEGACY_MANIFEST_DIRECTORY.exists()
    assert is_tracked()


@pytest.mark.parametrize("path", [MODEL_FILE, RECORD_FILE, HISTORY_FILE, CARD_FILE])
def test_truncated_file_is_restored(upgraded_config, path):
    files = read_directory()
    path.write_bytes(files[path][:100])

    assert is_release_current(upgraded_config)
    assert read_directory() == files


def test_model_that_is_corrupted_without_a_new_modification_time_is_restored(upgraded_config):
    content, status = MODEL_FILE.read_bytes(), MODEL_FILE.stat()
    MODEL_FILE.write_bytes(content[::-1])
    os.utime(MODEL_FILE, ns=(status.st_atime_ns, status.st_mtime_ns))

    synchronize_release()

    assert MODEL_FILE.read_bytes() == content


def test_edited_card_is_kept(upgraded_config):
    CARD_FILE.write_text("Edited.")

    synchronize_release()

    assert CARD_FILE.read_text() == "Edited."
    assert is_tracked()


def test_release_that_dvc_could_not_record_is_recorded_by_the_next_run(
    upgraded_config, monkeypatch
):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StillhouseError):
        patch.setattr(release_tracking, "write_bytes_atomically", raise_disk_full)
        pin_teacher(upgraded_config)

    synchronize_release()

    assert MODEL_FILE.read_bytes() == TEACHER_FILE.read_bytes()
    assert is_tracked()


@pytest.mark.parametrize("is_checked_out", [False, True])
def test_run_reports_a_model_that_git_changed_and_keeps_the_history(
    upgraded_config, is_checked_out
):
    old_dvc_file, old_model = DVC_FILE.read_bytes(), MODEL_FILE.read_bytes()
    pin_teacher(upgraded_config)
    history = registry.load_history()
    DVC_FILE.write_bytes(old_dvc_file)
    if is_checked_out:
        with Repo() as repo:
            repo.checkout([str(DVC_FILE)], force=True)

    is_current = is_release_current(upgraded_config)
    record, _ = update_release(upgraded_config)

    assert not is_current
    assert MODEL_FILE.read_bytes() == old_model
    assert "live model changed from teacher.onnx" in dict(record.headline)["Change"]
    *earlier_rows, restored_row, _ = registry.load_history()
    assert (earlier_rows, restored_row["decision"]) == (history, "restored")


def test_status_changes_nothing_after_git_changed_the_dvc_file(upgraded_config):
    old_dvc_file = DVC_FILE.read_bytes()
    pin_teacher(upgraded_config)
    DVC_FILE.write_bytes(old_dvc_file)
    files = read_directory(Path())

    lines = dict(load_status_headline())

    assert lines["Released"].startswith("teacher.onnx")
    assert str(DVC_FILE) in lines["Warning"]
    assert read_directory(Path()) == files
