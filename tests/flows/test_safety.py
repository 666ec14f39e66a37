"""With the real stages: no file is lost, no secret leaks, and unusual hosts and servers work."""

import io
import itertools
import shutil
import zipfile

import pytest
from support.tiny import configure_tiny_pipeline, write_bar_images
from support.workspaces import Workspace, parse_executed_stages, wait_until

from stillhouse.workspace.creation import create_workspace

SECRETS = ("alice", "s3cret", "t0ken")


@pytest.fixture
def workspace(server, tmp_path):
    create_workspace(tmp_path / "workspace")
    configure_tiny_pipeline(tmp_path / "workspace")
    workspace = Workspace(
        tmp_path / "workspace", {**server.env, "PREFECT_HOME": str(tmp_path / "home")}
    )
    yield workspace
    workspace.close()


def write_file(file, text="mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def test_untracked_file_among_the_outputs_stops_the_run(workspace):
    params_text = (workspace / "params.yaml").read_text()
    holiday = write_file(workspace / "data/holiday/beach.jpg")
    output = workspace.run(
        "convert", "--set", "convert.imagefolder={to: data/holiday}", should_fail=True
    )
    assert "data/holiday/beach.jpg" in output and holiday.exists()
    assert (workspace / "params.yaml").read_text() == params_text

    workspace.run("convert", "--set", "convert={npz: null, imagefolder: {to: data/out}}")
    edited = next((workspace / "data/out").rglob("*.png"))
    added = ["data/out/train/new.png", "data/raw/original.png"]
    for file in (*(workspace / name for name in added), edited):
        write_file(file)
        assert str(file.relative_to(workspace.root)) in workspace.run("convert", should_fail=True)
        assert file.name in workspace.dvc("repro", "convert", should_fail=True)
        assert file.read_text() == "mine"
        file.unlink()
    hidden = write_file(
        workspace / "data/prepared/pixels/.ipynb_checkpoints/notes"
    )  # .dvcignore hides it from DVC
    assert (
        "notes" in workspace.run("prepare", "--set", "data.seed=1", should_fail=True)
        and hidden.exists()
    )


def test_run_tolerates_dangling_links_nologin_shell_and_socks_proxy(workspace, tmp_path):
    source = shutil.move(workspace / "images", tmp_path / "images")
    (source / "top/gone.png").symlink_to("nowhere.png")
    write_file(source / ".dvcignore", "*.bak\n")
    env = {
        "SHELL": "/usr/sbin/nologin",
        "ALL_PROXY": "socks5://127.0.0.1:9",
        "http_proxy": "socks://127.0.0.1:9",
        "PREFECT_API_URL": "",
    }
    workspace.replace_text("params.yaml", "source: images", f"source: {source}")
    output = workspace.run("prepare", "--set", "data.unreadable=skip", env=env)
    assert "top/gone.png" in output and "Traceback" not in output
    shutil.rmtree(source)
    output = workspace.run(should_fail=True)
    assert output.startswith(f"Error: The source {source} does not exist")


@pytest.fixture
def archive_server(http_server, tmp_path):
    """Serves a zip behind a redirect that is signed anew each time."""
    write_bar_images(tmp_path / "served")
    content, signatures = io.BytesIO(), itertools.count()
    with zipfile.ZipFile(content, "w") as zipped:
        for file in (tmp_path / "served").rglob("*.png"):
            zipped.write(file, file.relative_to(tmp_path))

    def redirect(handler):
        signed = f"/store?signature={next(signatures)}"
        http_server.responses[signed] = [
            lambda h: h.send_body(content.getvalue(), {"Last-Modified": http_server.modified})
        ]
        handler.send_response(302)
        handler.send_header("Location", signed)
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    def redirect_if_authorized(handler):
        redirect(handler) if "Authorization" in handler.headers else handler.send_error(401)

    http_server.modified = "Mon, 04 Jan 2027 10:00:00 GMT"
    http_server.responses |= {"/x.zip": [redirect], "/x.zip?token=t0ken": [redirect_if_authorized]}
    return http_server


def test_signed_redirect_is_not_a_change(workspace, archive_server):
    assert "Fetched" in workspace.run("fetch", "--set", f"data.source={archive_server.url}/x.zip")
    assert not parse_executed_stages(workspace.run("fetch"))
    assert "has not changed" in workspace.dvc("repro", "fetch")
    archive_server.modified = "Tue, 05 Jan 2027 10:00:00 GMT"
    assert "Fetched" in workspace.run("fetch")


@pytest.mark.parametrize("entry_point", ["init", "set", "descriptor"])
def test_private_url_works_and_is_in_no_tracked_file_or_log(
    workspace, archive_server, server, tmp_path, entry_point
):
    url = archive_server.url.replace("//", "//alice:s3cret@") + "/x.zip?token=t0ken"
    if entry_point == "init":
        create_workspace(tmp_path / "new", url)
        workspace = Workspace(tmp_path / "new", workspace.env)
    elif entry_point == "descriptor":
        write_file(workspace / "sources/own.yaml", f"version: 2\nurl: {url}\n")
    source = {"init": [], "set": [url], "descriptor": ["sources/own.yaml"]}[entry_point]
    output = workspace.run("fetch", *(f"--set=data.source={value}" for value in source))
    assert "Fetched" in output and not parse_executed_stages(workspace.run("fetch"))
    archive_server.modified = "Tue, 05 Jan 2027 10:00:00 GMT"
    output += workspace.run("fetch")
    assert output.count("Fetched") == 2
    archive_server.responses.clear()
    output += workspace.run("fetch", should_fail=True)
    workspace.commit()
    recorded_text = (
        output + workspace.git("log", "-p") + (workspace / "data/raw/index.json").read_text()
    )
    recorded_text += str(server.list_flow_runs()[-2:]) + wait_until(
        lambda: server.read_log(server.list_flow_runs()[-1]["id"])
    )
    assert not [secret for secret in SECRETS if secret in recorded_text]
    assert (workspace / ".stillhouse/urls").stat().st_mode & 0o77 == 0


def test_prefect_retries_fetch_after_a_transient_failure(workspace, archive_server, server):
    (redirect,) = archive_server.responses["/x.zip"]
    outage_marker = workspace / ".stillhouse/unfinished/fetch"
    failed_downloads = []

    def fail_during_first_attempt(handler):
        is_download = handler.command == "GET" and "httpx" in handler.headers["User-Agent"]
        if is_download and outage_marker.exists() and len(failed_downloads) < 3:
            failed_downloads.append(handler.path)
            handler.send_error(503)
        else:
            redirect(handler)

    archive_server.responses["/x.zip"] = [fail_during_first_attempt]
    source = f"--set=data.source={archive_server.url}/x.zip"

    output = workspace.run("fetch", source, "--set=task_options.fetch.retry_delay_seconds=0")

    assert "503" in output and parse_executed_stages(output) == {"fetch"}
    assert server.get_task_runs(server.list_flow_runs()[-1]["id"])["fetch"]["run_count"] == 2


def test_bare_dvc_refuses_a_private_url(workspace, archive_server):
    archive_server.responses["/x.zip?token=t0ken"] = archive_server.responses["/x.zip"]
    workspace.replace_text(
        "params.yaml", "source: images", f"source: {archive_server.url}/x.zip?token=t0ken"
    )
    assert "stillhouse run fetch" in workspace.dvc("repro", "fetch", should_fail=True)
    assert not (workspace / "dvc.lock").exists()
