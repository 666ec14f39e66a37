"""Kills, full disks and crashes."""

import os
import signal
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
from support.workspaces import parse_executed_stages, parse_stage_statuses, wait_until


def start_and_block_left(workspace):
    """Return the run's process, and the process ID of its blocked stage `left`."""
    (workspace / "input").write_text("b")
    workspace.block_stage("left")
    run = workspace.start("stillhouse", "run", "--jobs", 1)
    return run, workspace.wait_until_blocked("left")


def read_flow_run_id(workspace):
    return (workspace / ".stillhouse/in-progress").read_text()


def assert_rerun_finishes_the_work(workspace):
    workspace.unblock_stage("left")
    output = workspace.run()
    assert parse_executed_stages(output) == {"left", "right", "last"}
    assert (workspace / "out/last").read_text() == "b6b"
    assert workspace.is_up_to_date()


def query_database(workspace, query):
    with closing(sqlite3.connect(workspace / ".stillhouse/prefect/prefect.db")) as database:
        return [value for (value,) in database.execute(query)]


@pytest.mark.parametrize("kill_target", ["Ctrl-C", "SIGTERM", "stage", "worker", "cancel"])
def test_stopped_run_leaves_no_process_and_restores_outputs(stub_workspace, server, kill_target):
    run, stage_pid = start_and_block_left(stub_workspace)
    ancestors = psutil.Process(stage_pid).parents()
    worker = next(process for process in ancestors if process.parent().ppid() == run.pid)
    actions = {
        "Ctrl-C": lambda: os.killpg(run.pid, signal.SIGINT),
        "SIGTERM": run.terminate,
        "stage": lambda: os.kill(stage_pid, signal.SIGKILL),
        "worker": worker.kill,
        "cancel": lambda: server.cancel_run(read_flow_run_id(stub_workspace)),
    }

    actions[kill_target]()

    wait_until(lambda: not stub_workspace.list_processes(), timeout=15)
    assert run.wait() != 0
    assert "Traceback" not in run.read_output()
    assert ("memory" in run.read_output()) == (kill_target in ("stage", "worker"))
    assert (stub_workspace / "out/left").read_text() == "a6"
    assert_rerun_finishes_the_work(stub_workspace)


def test_sigkill_ends_stages_and_server_and_the_next_run_marks_it_crashed(serverless_workspace):
    workspace = serverless_workspace
    run, _ = start_and_block_left(workspace)
    assert any("uvicorn" in process.cmdline() for process in workspace.list_processes())
    open_tasks = "select state_name from task_run where state_type in ('RUNNING', 'PENDING')"
    wait_until(lambda: "Running" in query_database(workspace, open_tasks))

    run.kill()

    wait_until(lambda: not workspace.list_processes(), timeout=10)
    assert_rerun_finishes_the_work(workspace)
    assert not workspace.list_processes()
    flow_states = query_database(workspace, "select state_name from flow_run order by created")
    assert flow_states == ["Crashed", "Completed"]
    assert query_database(workspace, open_tasks) == []


def test_truncated_state_files_and_dvc_rwlock_are_ignored(serverless_workspace):
    state_directory = serverless_workspace / ".stillhouse"
    (state_directory / "prefect").mkdir(parents=True, exist_ok=True)
    (state_directory / "prefect/migrated").write_text(version("prefect"))
    (state_directory / "prefect/prefect.db").write_text("")
    (state_directory / "password").write_text("")
    (state_directory / "in-progress").write_text("9f44ba87-13")
    (serverless_workspace / ".dvc/tmp/rwlock").write_text('{"wri')

    output = serverless_workspace.run()

    assert set(parse_stage_statuses(output).values()) == {"cached"}


def test_temporary_files_of_a_killed_run_are_deleted(stub_workspace):
    entries = list((stub_workspace / ".dvc/cache/runs").glob("*/*/*"))
    for entry in entries:
        entry.rename(entry.with_name(".cut.tmp")).write_text("")
    (stub_workspace / "out/.stillhouse-tmp-1").mkdir()
    (stub_workspace / "dvc.lock").unlink()
    (stub_workspace / ".stillhouse").mkdir(exist_ok=True)
    (stub_workspace / ".stillhouse/in-progress").write_text("")

    output = stub_workspace.run()

    assert len(parse_executed_stages(output)) == len(entries) == 4
    assert not (stub_workspace / "out/.stillhouse-tmp-1").exists()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        pytest.param(
            "Path('/dev/full').write_bytes(b'x')",
            "The disk is full",
            marks=pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full"),
        ),
        ("bytearray(1 << 60)", "Out of memory"),
        ("1 / 0", "ZeroDivisionError: division by zero"),
    ],
)
def test_failure_names_its_cause_and_stops_other_stages(stub_workspace, server, code, cause):
    (stub_workspace / "input").write_text("b")
    stub_workspace.inject_code("left", code)
    stub_workspace.block_stage("right")

    output = stub_workspace.run(should_fail=True)

    assert f"Error: Stage left failed: {cause}" in output
    assert parse_stage_statuses(output).get("right", "stopped") == "stopped"
    assert (stub_workspace / "out/left").read_text() == "a6"
    assert (stub_workspace / "out/right").read_text() == "a"
    assert cause in server.list_flow_runs()[-1]["state"]["message"]
    assert "Traceback" in output or output.count(cause) == 1
    assert not stub_workspace.list_processes()
