"""Atomic replacement of several files."""

import errno
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from stillhouse.release.directory import update_directory

DIRECTORY = Path("release")
OLD_FILES = {"model": b"old", "card": b"old", "obsolete": b"old", "notes": b"the user's"}
CHANGES = {"model": b"new", "card": b"new", "obsolete": None, "previous": b"old"}
NEW_FILES = {name: content for name, content in (OLD_FILES | CHANGES).items() if content}

# Updates the directory, but is killed before file system operation number argv[1].
KILLED_UPDATE_SCRIPT = f"""
import itertools, os, signal, sys
from pathlib import Path
from stillhouse.release.directory import update_directory

counter = itertools.count()
def kill_at_operation(event, _):
    if event in ("os.rename", "ctypes.dlopen") and next(counter) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_operation)
update_directory(Path("release"), {CHANGES!r})
"""


@pytest.fixture(autouse=True)
def old_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    update_directory(DIRECTORY, OLD_FILES)


def read_files():
    return {path.name: path.read_bytes() for path in DIRECTORY.iterdir()}


def test_update_keeps_the_directory_inode():
    inode = DIRECTORY.stat().st_ino

    update_directory(DIRECTORY, CHANGES)

    assert read_files() == NEW_FILES
    assert DIRECTORY.stat().st_ino == inode


def test_kill_at_any_rename_leaves_all_old_or_all_new_files():
    snapshots = []
    for operation_index in count():
        update_directory(DIRECTORY, OLD_FILES | {"previous": None})
        process = subprocess.run([sys.executable, "-c", KILLED_UPDATE_SCRIPT, str(operation_index)])
        if process.returncode != -signal.SIGKILL:
            break
        snapshots.append(read_files())

    assert (snapshots[0], snapshots[-1]) == (OLD_FILES, NEW_FILES)
    assert all(snapshot in (OLD_FILES, NEW_FILES) for snapshot in snapshots)


def test_full_disk_leaves_the_old_files(monkeypatch):
    call_counter = count()

    def fail_on_last_file(_):
        if next(call_counter) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail_on_last_file)

    with pytest.raises(OSError, match="No space"):
        update_directory(DIRECTORY, CHANGES)

    assert read_files() == OLD_FILES


def test_files_are_renamed_where_directories_cannot_be_exchanged(monkeypatch):
    monkeypatch.setattr("stillhouse.release.directory._exchange_paths", lambda *_: False)

    update_directory(DIRECTORY, CHANGES)

    assert read_files() == NEW_FILES
