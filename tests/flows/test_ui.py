"""The Prefect UI in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect
from support.prefect_server import Server
from support.workspaces import Workspace, parse_executed_stages, wait_until

REFUSE = "from stillhouse import StillhouseError; raise StillhouseError('the real cause')"

expect.set_options(timeout=30_000)


def log_in(browser, url, password):
    context = browser.new_context(http_credentials={"username": "any", "password": password})
    page = context.new_page()
    page.set_viewport_size({"width": 1280, "height": 2400})  # only visible log lines are rendered
    page.goto(url)
    page.locator("input[type=password]").fill(password)
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("dashboard"))
    return page


@pytest.fixture(scope="module")
def page(browser, server):
    page = log_in(browser, server.url, server.password)
    yield page
    page.context.close()


def get_artifact_ids(server, run_id):
    return {entry["key"]: entry["id"] for entry in server.list_by_flow_run("artifacts", run_id)}


def test_task_graph_matches_the_dvc_graph(server, trained_workspace):
    nodes = dict(server.get(f"/flow_runs/{trained_workspace.flow_run_id}/graph-v2")["nodes"])

    parents = {
        node["label"]: {nodes[parent["id"]]["label"] for parent in node["parents"]}
        for node in nodes.values()
    }

    assert set(parents) == {*parse_executed_stages(trained_workspace.first_output), "release"}
    assert parents["student@tiny-mlp"] == {"prepare", "soft_labels"}
    assert parents["release"] == {"report"}


def test_run_page_shows_the_graph_and_the_log(page, server, trained_workspace):
    page.goto(f"{server.url}/v2/runs/flow-run/{trained_workspace.flow_run_id}")

    expect(page.locator("canvas")).to_be_visible()
    expect(page.get_by_role("log")).to_contain_text("3 classes")
    expect(page.get_by_role("log")).to_contain_text("Accuracy:")


def test_run_list_shows_the_release_state(page, server, trained_workspace):
    page.goto(f"{server.url}/v2/runs?flow-run-search=released")

    expect(page.get_by_text("Released", exact=True).first).to_be_visible()


def test_artifacts_show_the_results_and_the_history(page, server, trained_workspace):
    artifact_ids = get_artifact_ids(server, trained_workspace.flow_run_id)

    page.goto(f"{server.url}/v2/artifacts/artifact/{artifact_ids['results']}")
    expect(page.get_by_role("cell", name="tiny-mlp")).to_be_visible()
    image = page.locator("main img[src^='data:image/png']").first
    expect(image).not_to_have_js_property("naturalWidth", 0)

    page.goto(f"{server.url}/v2/artifacts/artifact/{artifact_ids['history']}")
    expect(page.get_by_role("cell", name="released")).to_be_visible()


@pytest.fixture(scope="module")
def release_server(trained_workspace, tmp_path_factory):
    """A trained workspace's own server. `run_id` is a run with a typed name that has released."""
    root = shutil.copytree(trained_workspace.root, tmp_path_factory.mktemp("release") / "own")
    workspace = Workspace(root)
    workspace.call("stillhouse", "release", "teacher")
    workspace.call("stillhouse", "release", "--lift")
    server = Server(workspace)
    server.history_at_start = server.get("/artifacts/history/latest")["data"]
    server.run_id = server.trigger_run(run_name="nightly-check")
    assert server.wait_until_final(server.run_id)["name"] == "Released"
    yield server
    server.stop()


def test_serve_publishes_a_release_made_while_no_server_was_up(release_server):
    assert "lifted" in release_server.history_at_start


def test_typed_run_name_is_kept(release_server):
    assert release_server.get_flow_run(release_server.run_id)["name"] == "nightly-check"


def test_generated_run_name_is_replaced_by_the_outcome(server, trained_workspace):
    assert server.get_flow_run(trained_workspace.flow_run_id)["name"].startswith("released ")


def test_retry_of_a_released_run_keeps_its_outcome(release_server):
    release_server.retry_run(release_server.run_id)

    state = release_server.wait_until_final(release_server.run_id)

    run = release_server.get_flow_run(release_server.run_id)
    assert (state["name"], run["run_count"], run["tags"]) == ("Released", 2, [])


def test_results_link_to_the_report_under_any_host_name(browser, release_server):
    results_id = get_artifact_ids(release_server, release_server.run_id)["results"]
    tunnel_url = release_server.url.replace("127.0.0.1", "localhost")
    page = log_in(browser, tunnel_url, release_server.password)
    page.goto(f"{tunnel_url}/v2/artifacts/artifact/{results_id}")

    page.get_by_role("link", name="Open the full report").click()

    def find_report_page():
        page.wait_for_timeout(50)
        return next((tab for tab in page.context.pages if "/report/" in tab.url), None)

    expect(wait_until(find_report_page).locator("body")).to_contain_text("Released:")
    page.context.close()


def test_pause_is_refused_with_a_message_and_the_run_continues(page, server):
    (server.workspace / "extra").write_text("pause")
    server.workspace.block_stage("left")
    run_id = server.trigger_run()
    server.workspace.wait_until_blocked("left")
    page.goto(f"{server.url}/v2/runs/flow-run/{run_id}")

    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Pause").click()
    page.get_by_role("dialog").get_by_role("button", name="Pause").click()

    expect(page.get_by_text("A run cannot be paused")).to_be_visible()
    server.workspace.unblock_stage("left")
    assert server.wait_until_final(run_id)["name"] == "Completed"


def test_watched_run_shows_its_failure_without_a_reload(page, server):
    server.workspace.run("first", "right")
    server.workspace.inject_code("left", REFUSE)
    page.goto(f"{server.url}/v2/deployments/deployment/{server.get_deployment_id()}/run")
    form = page.get_by_role("tabpanel", name="Form")
    expect(form).to_contain_text("They are written to params.yaml")
    form.get_by_role("button", name="Add item").first.click()
    form.get_by_role("textbox").first.fill("teacher.epochs: 11")

    page.get_by_role("button", name="Submit").click()
    run_filter = {"deployments": {"id": {"any_": [server.get_deployment_id()]}}}
    (run,) = wait_until(
        lambda: [
            run
            for run in server.post("/flow_runs/filter", **run_filter)
            if run["parameters"].get("settings") == ["teacher.epochs: 11"]
        ]
    )
    page.goto(f"{server.url}/v2/runs/flow-run/{run['id']}")

    expect(page.get_by_role("log")).to_contain_text("Stage left failed: the real cause")
    server.wait_until_final(run["id"])
    (server.workspace / "control/left.py").unlink()
    assert server.read_log(run["id"]).count("the real cause") == 1
    assert "Traceback" not in server.read_log(run["id"])
    page.get_by_role("tab", name="Task Runs").click()
    task_list = page.get_by_role("tabpanel", name="Task Runs")
    expect(task_list).to_contain_text("Cached")
    expect(task_list).to_contain_text("Failed")

    page.goto(f"{server.url}/v2/runs/task-run/{server.get_task_runs(run['id'])['left']['id']}")
    expect(page.get_by_role("log")).to_contain_text("the real cause")
