"""Downloading and pinning weights, against a loopback server that imitates the hub."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from stillhouse.config.training import TeacherConfig
from stillhouse.models import weights
from stillhouse.utils.errors import StillhouseError, TransientError

TIMM_NAME = "resnet18.a1_in1k"
FIRST_COMMIT = "1" * 40
SECOND_COMMIT = "2" * 40
CONTENT = b"the original weights"
SHA256 = hashlib.sha256(CONTENT).hexdigest()
PIN = f"{TIMM_NAME}@{FIRST_COMMIT}:{SHA256}"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.commits`, of which the last is the main branch, or `server.error`."""

    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        self.wfile.write(self.send_file_headers())

    def send_file_headers(self):
        self.server.user_agents.append(self.headers["User-Agent"])
        revision = self.path.split("/")[-2]
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        content = self.server.commits.get(commit, b"")
        if self.server.error or not content:
            status_code, error_code = self.server.error or (404, "RevisionNotFound")
            self.send_response(status_code)
            self.send_header("X-Error-Code", error_code)
            content = b""
        else:
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Point the hub client at a loopback server and an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.commits = {FIRST_COMMIT: CONTENT}
        server.error = None
        server.user_agents = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry backoff
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def resolve_weights(pin=PIN, timm_name=TIMM_NAME):
    config = TeacherConfig(architecture=f"timm:{timm_name}", pin=pin)
    return weights.resolve_weights_path(config, Path("custom/teacher"))


def get_resolve_error(**options):
    with pytest.raises(StillhouseError) as raised:
        resolve_weights(**options)
    return raised.value


def download_in_subprocess(hub_server, home_directory, first_import, **variables):
    """Run a download with only the given hub variables, after importing `first_import`."""
    code = (
        f"import {first_import}; from stillhouse.models import hub; "
        f"print(hub.download_weights('timm/{TIMM_NAME}').read_text())"
    )
    environment = {
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "HF_ENDPOINT": hub_server.url,
        "HF_HOME": str(home_directory),
        **variables,
    }
    return subprocess.check_output([sys.executable, "-c", code], env=environment).strip()


@pytest.mark.parametrize("first_import", ["stillhouse", "huggingface_hub.file_download"])
def test_very_large_timeouts_are_capped(hub_server, tmp_path, first_import):
    content = download_in_subprocess(
        hub_server,
        tmp_path,
        first_import,
        DO_NOT_TRACK="1",
        HF_HUB_ETAG_TIMEOUT="1500000000",
        HF_HUB_DOWNLOAD_TIMEOUT="1500000000",
    )

    assert content == CONTENT


@pytest.mark.parametrize("first_import", ["stillhouse.tasks", "huggingface_hub.file_download"])
def test_download_sends_no_telemetry(hub_server, tmp_path, first_import):
    download_in_subprocess(hub_server, tmp_path, first_import)

    assert len(hub_server.user_agents) == 2  # HEAD and GET of the file
    assert not any("torch/" in user_agent for user_agent in hub_server.user_agents)


def test_pin_has_the_revision_and_the_hash(hub_server):
    pin = weights.compute_pin(TIMM_NAME)

    assert pin == PIN


def test_pinned_revision_survives_an_upstream_upload(hub_server):
    hub_server.commits[SECOND_COMMIT] = b"new weights"

    path = resolve_weights()

    assert path.read_bytes() == CONTENT


def test_pin_without_a_revision_uses_the_main_branch(hub_server):
    path = resolve_weights(pin=f"{TIMM_NAME}@{SHA256}")

    assert path.read_bytes() == CONTENT


def test_preset_pin_without_a_revision_survives_an_upstream_upload(hub_server, monkeypatch):
    monkeypatch.setitem(weights._REVISIONS_BY_SHA256, SHA256, FIRST_COMMIT)
    hub_server.commits[SECOND_COMMIT] = b"new weights"

    path = resolve_weights(pin=f"{TIMM_NAME}@{SHA256}")

    assert path.read_bytes() == CONTENT


def test_missing_revision_falls_back_to_identical_weights_on_the_main_branch(hub_server):
    hub_server.commits = {SECOND_COMMIT: CONTENT}

    path = resolve_weights()

    assert path.read_bytes() == CONTENT


def test_changed_weights_are_rejected_with_their_new_pin(hub_server):
    hub_server.commits = {SECOND_COMMIT: b"new weights"}

    error = get_resolve_error()

    assert error.reason == "weights_pin_mismatch"
    assert f"pin: {TIMM_NAME}@{SECOND_COMMIT}:" in str(error)


def test_cached_weights_need_no_request(hub_server):
    resolve_weights()
    hub_server.user_agents.clear()

    resolve_weights()

    assert hub_server.user_agents == []


def test_corrupt_cached_weights_are_downloaded_again(hub_server):
    resolve_weights().write_bytes(b"corrupt")

    path = resolve_weights()

    assert path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("status_code", "error_code", "reason", "remedy"),
    [
        (401, "GatedRepo", "hub_access_denied", "HF_TOKEN"),
        (403, "GatedRepo", "hub_access_denied", "HF_TOKEN"),
        (404, "EntryNotFound", "no_pretrained_weights", "Choose another"),
        (503, "", "hub_unreachable", "try again"),
    ],
)
def test_http_error_is_reported_with_its_remedy(
    hub_server, status_code, error_code, reason, remedy
):
    hub_server.error = (status_code, error_code)

    error = get_resolve_error()

    assert error.reason == reason
    assert isinstance(error, TransientError) == (status_code == 503)
    assert f"timm/{TIMM_NAME} (HTTP {status_code})" in str(error)
    assert remedy in str(error)


def test_dropped_connection_is_transient(hub_server, monkeypatch):
    monkeypatch.setattr(HubHandler, "do_HEAD", lambda handler: None)

    error = get_resolve_error()

    assert isinstance(error, TransientError)
    assert error.reason == "hub_unreachable"
    assert "disconnected" in str(error)


def test_unusable_cache_is_named(hub_server):
    Path(constants.HF_HUB_CACHE).write_text("a file in place of the directory")

    error = get_resolve_error()

    assert error.reason == "hub_cache_unusable"
    assert constants.HF_HUB_CACHE in str(error)


def test_offline_mode_is_named(hub_server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    error = get_resolve_error()

    assert error.reason == "hub_offline"
    assert "HF_HUB_OFFLINE" in str(error)


def test_unexpected_error_is_quoted(hub_server, monkeypatch):
    def raise_overflow(*args, **kwargs):
        raise OverflowError("timeout doesn't fit into C timeval")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_overflow)

    error = get_resolve_error()

    assert error.reason == "weights_download_failed"
    assert "OverflowError: timeout doesn't fit" in str(error)


def test_architecture_without_pretrained_weights_is_rejected(hub_server):
    error = get_resolve_error(pin=None, timm_name="resnet200")

    assert error.reason == "no_pretrained_weights"
    assert "weights: none" in str(error)


def test_local_weights_are_described_with_timms_licence():
    config = TeacherConfig(architecture=f"timm:{TIMM_NAME}", weights="custom/teacher/a.safetensors")

    description = weights.describe_weights_source(config)

    assert description.startswith("custom/teacher/a.safetensors, licence apache-2.0")
