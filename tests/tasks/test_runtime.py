"""Exit statuses and input snapshots, without DVC."""

import errno
import json
import os
from pathlib import Path

import pytest

from stillhouse.tasks.runtime import DISK_FULL_MESSAGE, OUT_OF_MEMORY_MESSAGE, exit_on_user_error
from stillhouse.tasks.runtime.input_snapshot import (
    InputsChangedError,
    InputSnapshot,
    take_input_snapshot,
)
from stillhouse.utils.errors import StillhouseError, TransientError

PIPELINE_YAML = """
stages:
  student:
    foreach: ${students}
    do:
      cmd: train ${key}
      deps: ["${key}.txt", inbox]
      params: ["students.${key}"]
"""


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_message"),
    [
        (StillhouseError("bad input"), os.EX_DATAERR, "bad input"),
        (TransientError("timeout"), os.EX_TEMPFAIL, "timeout"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 1, DISK_FULL_MESSAGE),
        (MemoryError(), 1, OUT_OF_MEMORY_MESSAGE),
    ],
)
def test_stage_error_exits_with_one_line_and_its_status(
    error, expected_status, expected_message, capsys
):
    with pytest.raises(SystemExit) as caught, exit_on_user_error(detailed_exit_status=True):
        raise error

    assert caught.value.code == expected_status
    assert capsys.readouterr().err == f"Error: {expected_message}\n"


@pytest.mark.parametrize("error", [StillhouseError("bad input"), TransientError("timeout")])
def test_default_exit_status_is_1(error):
    with pytest.raises(SystemExit) as caught, exit_on_user_error():
        raise error

    assert caught.value.code == 1


def test_unexpected_exception_propagates():
    with pytest.raises(KeyError), exit_on_user_error():
        raise KeyError("bug")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dvc.yaml").write_text(PIPELINE_YAML)
    Path("params.yaml").write_text("students: {small: 1, large: 2}")
    Path("small.txt").write_text("original")
    Path("inbox").mkdir()
    return take_input_snapshot("student@small", {"students": {"small": 1, "large": 2}}, ["inbox"])


def test_snapshot_round_trips_through_json(snapshot):
    values = json.loads(json.dumps(snapshot.to_dict()))

    assert values.keys() == {"params", "stat_digests"}
    assert InputSnapshot.from_dict(values) == snapshot


@pytest.mark.parametrize(
    ("filename", "content", "changed_name"),
    [
        ("small.txt", "edited", "small.txt"),
        ("params.yaml", "students: {small: 3, large: 2}", "students.small"),
        ("params.yaml", "students: {", "params.yaml"),
    ],
)
def test_verify_names_the_changed_input(snapshot, filename, content, changed_name):
    Path(filename).write_text(content)

    with pytest.raises(InputsChangedError, match=f"^{changed_name} changed") as caught:
        snapshot.verify()

    assert caught.value.reason == "inputs_changed"


def test_verify_ignores_other_params_and_mutable_deps(snapshot):
    Path("params.yaml").write_text("students: {small: 1, large: 3}")
    Path("inbox/new.png").touch()

    snapshot.verify()
