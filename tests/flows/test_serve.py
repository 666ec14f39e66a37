"""`stillhouse serve` on stub stages."""

import signal
import sqlite3
import stat
import threading
import uuid
from datetime import timedelta

import httpx
import psutil
import pytest
from support.prefect_server import Server
from support.workspaces import wait_until

from stillhouse.flows.server.deployments import parse_interval
from stillhouse.flows.server.run_history import MAX_IDLE_RUNS
from stillhouse.utils.errors import StillhouseError


def assert_server_is_locked_down(workspace):
    (process,) = wait_until(
        lambda: [
            process for process in workspace.list_processes() if "uvicorn" in process.cmdline()
        ]
    )
    connections = process.net_connections()
    (address,) = {entry.laddr for entry in connections if entry.status == psutil.CONN_LISTEN}
    assert address.ip == "127.0.0.1"
    assert process.environ()["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"
    password_file = workspace / ".stillhouse/password"
    assert stat.S_IMODE(password_file.stat().st_mode) == 0o600
    assert workspace.git("check-ignore", password_file)
    auth = tuple(password_file.read_text().strip().split(":"))
    with httpx.Client(base_url=f"http://127.0.0.1:{address.port}", trust_env=False) as client:
        client.timeout = 90
        assert client.get("/api/admin/version").status_code == 401
        other_origin = {"Origin": "http://other.test"}
        response = client.get("/api/admin/version", auth=auth, headers=other_origin)
        assert response.status_code == 200
        assert "access-control-allow-origin" not in response.headers
        report_path = f"/report/{uuid.uuid4()}"
        assert client.get(report_path).status_code == 401
        assert client.get(report_path, auth=("a", "b")).status_code == 401
        assert client.get(report_path, auth=auth).status_code == 404
        assert client.post("/api/flows/filter", auth=auth).status_code == 403  # no CSRF token


def test_server_is_locked_down(server):
    assert_server_is_locked_down(server.workspace)


def test_settings_parameter_edits_params_and_logs_the_edit(server):
    run_id = server.trigger_run(settings=["teacher.epochs=9"])

    assert server.wait_until_final(run_id)["name"] == "Completed"
    assert (server.workspace / "out/left").read_text() == "a9"
    assert "epochs: 9" in (server.workspace / "params.yaml").read_text()
    log = server.read_log(run_id)
    assert "teacher.epochs=9" in log and "left says hello" in log


def test_invalid_setting_fails_the_run_by_name(server):
    run_id = server.trigger_run(settings=["teacher.epoch=9"])

    assert "teacher.epoch" in server.wait_until_final(run_id)["message"]


def test_refused_run_changes_nothing_and_stores_no_secret(server):
    params_text = (server.workspace / "params.yaml").read_text()
    settings = ["data.source=http://a:s3cret@127.0.0.1/x"]

    run_id = server.trigger_run(stages=["nosuch"], settings=settings)

    assert "no stage 'nosuch'" in server.wait_until_final(run_id)["message"]
    assert (server.workspace / "params.yaml").read_text() == params_text
    assert "s3cret" not in str(server.get_flow_run(run_id)) + server.read_log(run_id)


def run_until_idle(server):
    """Return the ID of a new idle run."""
    for _ in range(2):
        run_id = server.trigger_run()
        if server.wait_until_final(run_id)["name"] == "Idle":
            return run_id
    pytest.fail("a second run still had work to do")


def test_idle_run_stores_no_tasks_and_prunes_older_idle_runs(server):
    for _ in range(MAX_IDLE_RUNS + 3):
        path = f"/deployments/{server.get_deployment_id()}/create_flow_run"
        server.post(path, tags=["idle"], state={"type": "COMPLETED"})

    run_id = run_until_idle(server)

    assert not server.get_task_states(run_id)
    assert not server.list_by_flow_run("artifacts", run_id)
    assert sum("idle" in run["tags"] for run in server.list_flow_runs()) == MAX_IDLE_RUNS


def test_retried_idle_run_that_does_work_loses_its_tag(server):
    run_id = run_until_idle(server)
    (server.workspace / "note").write_text("retry")

    server.retry_run(run_id)

    assert server.wait_until_final(run_id)["name"] == "Completed"
    assert server.get_flow_run(run_id)["tags"] == []


def test_cancel_ends_a_served_run_and_the_run_that_waits_for_it(server):
    workspace = server.workspace
    (workspace / "extra").write_text("cancel")
    workspace.block_stage("left")
    run_id = server.trigger_run()
    stage_pid = workspace.wait_until_blocked("left")
    wait_until(lambda: "40% of blocking" in server.read_log(run_id))
    waiting_id = server.trigger_run()
    wait_until(lambda: server.get_flow_run(waiting_id)["state_name"] == "Waiting")
    assert (
        server.get_flow_run(run_id)["name"] in server.get_flow_run(waiting_id)["state"]["message"]
    )
    server.cancel_run(waiting_id)
    server.wait_until_final(waiting_id)
    run_processes = psutil.Process(stage_pid).parents()[:3]

    server.cancel_run(run_id)

    wait_until(lambda: not psutil.pid_exists(stage_pid), timeout=10)
    assert server.wait_until_final(run_id)["name"] == "Cancelled"
    wait_until(lambda: not set(run_processes) & set(workspace.list_processes()), timeout=15)
    wait_until(lambda: server.get_task_states(run_id)["left"] == "Stopped")
    workspace.unblock_stage("left")


def test_terminal_run_is_recorded_by_the_workspaces_server(server):
    server.workspace.run("first")
    (server.workspace / "note").write_text("terminal")

    server.workspace.run()

    task_states = server.get_task_states(server.list_flow_runs()[-1]["id"])
    assert (task_states["first"], task_states["last"]) == ("Cached", "Completed")


def test_sigkill_of_a_served_run_crashes_its_tasks(server):
    workspace = server.workspace
    (workspace / "extra").write_text("kill")
    workspace.block_stage("left")
    run_id = server.trigger_run()
    ancestors = psutil.Process(workspace.wait_until_blocked("left")).parents()
    wait_until(lambda: server.get_task_states(run_id).get("left") == "Running")
    fork_server = [process for process in ancestors if "forkserver" in str(process.cmdline())][-1]

    fork_server.parent().kill()

    assert server.wait_until_final(run_id)["name"] == "Crashed"
    wait_until(lambda: server.get_task_states(run_id)["left"] == "Crashed", timeout=30)
    workspace.unblock_stage("left")


def test_busy_database_does_not_fail_a_request(server):
    database_file = server.workspace / ".stillhouse/prefect/prefect.db"
    database = sqlite3.connect(database_file, timeout=30, check_same_thread=False)
    database.execute("begin immediate")
    threading.Timer(0.7, database.close).start()

    run_id = server.trigger_run()

    assert server.wait_until_final(run_id)["type"] == "COMPLETED"


def test_workspace_cannot_be_served_twice(server):
    output = server.workspace.call("stillhouse", "serve", should_fail=True)

    assert f"already served at {server.url}" in output


def test_temporary_server_then_a_schedule_beside_another_server(serverless_workspace, server):
    workspace = serverless_workspace
    (workspace / "extra").write_text("x")
    workspace.block_stage("left")
    terminal_run = workspace.start("stillhouse", "run")
    workspace.wait_until_blocked("left")
    assert_server_is_locked_down(workspace)
    workspace.unblock_stage("left")
    assert terminal_run.wait(90) == 0

    (workspace / "extra").write_text("y")
    workspace.block_stage("left")
    scheduled = Server(workspace, "--every", "5s")
    expected = {"first": "Cached", "right": "Cached", "left": "Completed", "last": "Completed"}
    assert scheduled.get_task_states(scheduled.list_flow_runs()[0]["id"]) == expected

    # While one scheduled run is blocked, one more waits and the rest are skipped.
    workspace.wait_until_blocked("left")
    wait_until(lambda: "Skipped" in [run["state_name"] for run in scheduled.list_flow_runs()])
    assert workspace.pop_stage_calls() == ["left", "left"]

    scheduled.process.send_signal(signal.SIGINT)
    wait_until(lambda: not workspace.list_processes(), timeout=30)
    assert scheduled.stop() == 0
    assert "Traceback" not in scheduled.process.read_output()
    assert server.process.poll() is None


def test_serve_uses_the_server_in_prefect_api_url(stub_workspace, server):
    serve = stub_workspace.start("stillhouse", "serve", "--cron", "0 2 29 2 *")
    name_filter = {"name": {"like_": "my-stüb-"}}

    def list_deployments():
        return server.post("/deployments/filter", deployments=name_filter)

    wait_until(lambda: len(list_deployments()) == 3)
    schedules = [entry for item in list_deployments() for entry in item["schedules"]]
    assert [entry["schedule"]["cron"] for entry in schedules] == ["0 2 29 2 *"]
    (stub_workspace / "extra").write_text("x")
    stub_workspace.block_stage("left")
    run_id = server.trigger_run(name=list_deployments()[0]["name"])
    stub_workspace.wait_until_blocked("left")
    assert not (stub_workspace / ".stillhouse/prefect").exists()

    serve.kill()

    wait_until(lambda: not stub_workspace.list_processes(), timeout=15)
    assert server.wait_until_final(run_id)["name"] in ("Cancelled", "Crashed")
    assert (stub_workspace / "out/left").read_text() == "a6"


def test_prefect_yaml_deploys_to_a_work_pool(stub_workspace, server):
    stub_workspace.env["PWD"] = str(stub_workspace.root)
    stub_workspace.call("prefect", "work-pool", "create", "stillhouse", "--type", "process")
    stub_workspace.call("prefect", "--no-prompt", "deploy", "--all")
    run_id = server.trigger_run(name="nightly", settings=["teacher.epochs=3"])

    stub_workspace.call("prefect", "worker", "start", "--pool", "stillhouse", "--run-once")

    assert server.wait_until_final(run_id)["name"] == "Completed"
    assert server.get_task_states(run_id)["left"] == "Completed"
    assert (stub_workspace / "out/left").read_text() == "a3"


@pytest.mark.parametrize("text", ["6h", "0.25 D"])
def test_parse_interval_accepts_units(text):
    assert parse_interval(text) == timedelta(hours=6)


@pytest.mark.parametrize("text", ["6", "0s", "-1h", "often"])
def test_parse_interval_rejects_other_text(text):
    with pytest.raises(StillhouseError) as error:
        parse_interval(text)

    assert error.value.reason == "invalid_interval"
