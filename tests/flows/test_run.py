"""`stillhouse run` on stub stages."""

import os
import pty
import subprocess
from contextlib import suppress

import pytest
from support.workspaces import Workspace, parse_executed_stages, parse_stage_statuses, wait_until

from stillhouse.utils.resources import get_cpu_count

STAGES = ["first", "left", "right", "last"]
ALL_CACHED = dict.fromkeys(STAGES, "cached")


def test_run_with_nothing_to_do_starts_no_server(serverless_workspace):
    output = serverless_workspace.run()

    assert parse_stage_statuses(output) == ALL_CACHED
    assert not (serverless_workspace / ".stillhouse/prefect").exists()


def test_param_change_reruns_its_readers_and_reverting_uses_the_run_cache(stub_workspace):
    changed_output = stub_workspace.run("--set", "teacher.epochs=2")
    assert parse_executed_stages(changed_output) == {"left", "last"}
    assert (stub_workspace / "out/last").read_text() == "a2a"
    assert stub_workspace.is_up_to_date()

    reverted_output = stub_workspace.run("--set", "teacher.epochs=6")

    assert parse_stage_statuses(reverted_output) == ALL_CACHED
    assert (stub_workspace / "out/last").read_text() == "a6a"
    assert stub_workspace.pop_stage_calls() == ["left"]


def test_target_runs_with_its_ancestors_from_a_subdirectory(stub_workspace):
    (stub_workspace / "input").write_text("b")

    output = Workspace(stub_workspace / "inbox", stub_workspace.env).run("right")

    assert parse_executed_stages(output) == {"first", "right"}


@pytest.mark.skipif(get_cpu_count() < 2, reason="needs two cores")
def test_independent_stages_run_concurrently_while_a_second_run_waits(stub_workspace):
    (stub_workspace / "input").write_text("b")
    stub_workspace.block_stage("left")
    stub_workspace.block_stage("right")
    first_run = stub_workspace.start("stillhouse", "run")
    assert stub_workspace.wait_until_blocked("left") != stub_workspace.wait_until_blocked("right")

    second_run = stub_workspace.start("stillhouse", "run")
    wait_until(lambda: "Waiting for another run" in second_run.read_output())
    stub_workspace.unblock_stage("right")
    stub_workspace.unblock_stage("left")

    assert (first_run.wait(90), second_run.wait(90)) == (0, 0)
    assert parse_stage_statuses(second_run.read_output()) == ALL_CACHED
    assert list(stub_workspace.read_lock_file()) == STAGES


def test_terminal_shows_progress_bars(stub_workspace):
    (stub_workspace / "extra").write_text("x")
    stub_workspace.block_stage("left")
    controller_fd, terminal_fd = pty.openpty()
    screen = b""

    with subprocess.Popen(
        [stub_workspace.bin_directory / "stillhouse", "run"],
        cwd=stub_workspace.root,
        env={**stub_workspace.env, "TERM": "xterm"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd),
    ) as run:
        os.close(terminal_fd)
        with suppress(OSError):  # the terminal has closed
            while chunk := os.read(controller_fd, 4096):
                screen += chunk
                if b"40%" in screen:
                    (stub_workspace / "control/left").unlink(missing_ok=True)
    os.close(controller_fd)

    assert run.returncode == 0
    assert "━".encode() in screen
    assert b"::progress::" not in screen


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["lefty"], "no stage 'lefty'. There are: first, left, right, last."),
        (["--device", "gpu"], "No device named 'gpu'"),
        (["--set", "teacher.epoch=3"], "teacher.epoch"),
    ],
)
def test_invalid_argument_is_named_and_params_are_unchanged(serverless_workspace, args, message):
    params_text = (serverless_workspace / "params.yaml").read_text()

    output = serverless_workspace.run(*args, "--set", "teacher.epochs=99", should_fail=True)

    assert (serverless_workspace / "params.yaml").read_text() == params_text
    assert message in output
    assert "Traceback" not in output


def test_wrong_password_for_a_remote_server_refuses_the_run(stub_workspace):
    env = {"PREFECT_API_AUTH_STRING": "wrong"}

    output = stub_workspace.run("--set", "teacher.epochs=99", should_fail=True, env=env)

    assert "epochs: 99" not in (stub_workspace / "params.yaml").read_text()
    assert output.startswith("Error: Cannot use the Prefect server")


def test_run_outside_a_workspace_suggests_init(tmp_path):
    (tmp_path / "empty").mkdir()

    output = Workspace(tmp_path / "empty").run(should_fail=True)

    assert "stillhouse init" in output
