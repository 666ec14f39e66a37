"""Stages as Prefect tasks: states, durations, retries, timeouts and concurrency limits."""

import os
import re
import signal
import time

import pytest
from support.workspaces import parse_executed_stages, parse_stage_statuses, wait_until

FAIL_ONCE = "if not Path('failed').exists(): Path('failed').touch(); 1 / 0"
REFUSE = "from stillhouse import StillhouseError; raise StillhouseError('bad input')"


@pytest.fixture
def workspace(stub_workspace):
    """A workspace in which `left` and `last` are out of date."""
    (stub_workspace / "extra").write_text("x")
    return stub_workspace


def get_last_run_id(server):
    return server.list_flow_runs()[-1]["id"]


def test_task_duration_matches_console_and_excludes_waiting_for_a_core(workspace, server):
    (workspace / "input").write_text("b")
    workspace.inject_code("left", "time.sleep(3)")
    workspace.inject_code("right", "time.sleep(3)")

    output = workspace.run("--jobs", 1)

    tasks = server.get_task_runs(get_last_run_id(server))
    console_seconds = dict(re.findall(r"^(\w+) +done in ([\d.]+) s$", output, re.MULTILINE))
    assert set(console_seconds) == set(tasks) == {"first", "left", "right", "last"}
    for stage, seconds in console_seconds.items():
        assert tasks[stage]["total_run_time"] == pytest.approx(float(seconds), abs=1.5)
    assert min(tasks[stage]["total_run_time"] for stage in ("left", "right")) >= 3


def test_downstream_task_is_pending_while_its_upstream_runs(workspace, server):
    workspace.block_stage("left")
    workspace.start("stillhouse", "run")
    workspace.wait_until_blocked("left")
    expected = {"first": "Cached", "right": "Cached", "left": "Running", "last": "Pending"}

    wait_until(lambda: server.get_task_states(get_last_run_id(server)) == expected)


def test_default_retries_rerun_a_crashed_stage(workspace, server):
    workspace.inject_code("left", FAIL_ONCE)

    output = workspace.run(env={"PREFECT_TASKS_DEFAULT_RETRIES": "1"})

    assert parse_executed_stages(output) == {"left", "last"}
    assert workspace.pop_stage_calls() == ["left", "left"]
    assert server.get_task_runs(get_last_run_id(server))["left"]["run_count"] == 2
    assert workspace.is_up_to_date()


def test_exhausted_retries_fail_the_run_and_restore_outputs(workspace):
    workspace.inject_code("left", "1 / 0")

    output = workspace.run("--set", "task_options.left.retries=1", should_fail=True)

    assert "Error: Stage left failed: ZeroDivisionError" in output
    assert workspace.pop_stage_calls() == ["left", "left"]
    assert (workspace / "out/left").read_text() == "a6"


@pytest.mark.parametrize(
    ("options", "call_count"), [("{retries: 1}", 1), ("{retries: 1, retry_refused_input: true}", 2)]
)
def test_refused_input_is_retried_only_on_request(workspace, options, call_count):
    workspace.inject_code("left", REFUSE)

    workspace.run("--set", f"task_options.left={options}", should_fail=True)

    assert len(workspace.pop_stage_calls()) == call_count


def test_task_options_do_not_invalidate_the_cache(serverless_workspace):
    output = serverless_workspace.run("--set", "task_options.left={retries: 2, timeout_seconds: 5}")

    assert set(parse_stage_statuses(output).values()) == {"cached"}


def test_options_for_an_unknown_stage_are_refused(serverless_workspace):
    output = serverless_workspace.run("--set", "task_options.lefty.retries=1", should_fail=True)

    assert "task_options" in output and "lefty" in output
    assert "lefty" not in (serverless_workspace / "params.yaml").read_text()


def test_timeout_kills_the_stage_and_restores_its_outputs(workspace, server):
    workspace.block_stage("left")

    output = workspace.run("--set", "task_options.left.timeout_seconds=5", should_fail=True)

    assert "Error: Stage left exceeded its timeout of 5 s" in output
    assert server.get_task_states(get_last_run_id(server))["left"] == "TimedOut"
    assert (workspace / "out/left").read_text() == "a6"
    assert not workspace.list_processes()


def test_ctrl_c_interrupts_a_retry_delay(workspace):
    workspace.inject_code("left", "1 / 0")
    options = "task_options.left={retries: 1, retry_delay_seconds: 600}"
    run = workspace.start("stillhouse", "run", "--set", options)
    wait_until(lambda: "Retrying" in run.read_output())

    os.killpg(run.pid, signal.SIGINT)

    assert run.wait(30) != 0
    assert (workspace / "out/left").read_text() == "a6"


@pytest.fixture
def gpu_limit_id(workspace, server):
    """A concurrency limit of 0 on the tag `gpu`, which `left` has under the name `teacher`."""
    workspace.replace_text("dvc.yaml", "  left:", "  teacher:")
    limit_id = server.post("/concurrency_limits/", tag="gpu", concurrency_limit=1)["id"]
    server.post("/v2/concurrency_limits/increment", names=["tag:gpu"], slots=1)
    yield limit_id
    server.api.delete("/concurrency_limits/tag/gpu").raise_for_status()


def start_run_behind_gpu_limit(workspace, server):
    run = workspace.start("stillhouse", "run")
    wait_until(lambda: "cached" in run.read_output())
    wait_until(lambda: server.get_task_states(get_last_run_id(server)).get("teacher") == "Pending")
    time.sleep(3)
    return run


def test_gpu_concurrency_limit_holds_back_the_process(workspace, server, gpu_limit_id):
    run = start_run_behind_gpu_limit(workspace, server)
    assert workspace.pop_stage_calls() == []

    server.post("/v2/concurrency_limits/decrement", names=["tag:gpu"], slots=1)

    assert run.wait(90) == 0
    assert workspace.pop_stage_calls() == ["left"]


def test_run_waiting_for_a_concurrency_slot_can_be_cancelled(workspace, server, gpu_limit_id):
    run = start_run_behind_gpu_limit(workspace, server)

    server.cancel_run(get_last_run_id(server))

    assert run.wait(30) != 0
    assert "Traceback" not in run.read_output()
    assert workspace.pop_stage_calls() == []


def test_flow_can_be_called_from_a_script_without_a_main_guard(workspace):
    script = "from stillhouse.flows.pipeline import pipeline\nprint('top level')\npipeline()\n"
    (workspace / "script.py").write_text(script)

    output = workspace.call("python", "script.py")

    assert output.count("top level") == 1
    assert workspace.is_up_to_date()


def test_daemon_that_keeps_the_output_pipe_does_not_block_the_run(stub_workspace):
    start_daemon = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
    stub_workspace.replace_text(
        "dvc.yaml", "> out/last", f'> out/last && python -c "{start_daemon}"'
    )

    run = stub_workspace.start("stillhouse", "run")

    try:
        assert run.wait(60) == 0
    finally:
        for process in stub_workspace.list_processes():
            process.kill()
