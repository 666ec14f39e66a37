"""Fixtures for tests of data sources: a working directory, an HTTP server and image files."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def source_workspace(tmp_path, monkeypatch):
    """Change to a directory with the empty descriptor none.yaml, and disable fetch's delays."""
    from stillhouse.data.sources import download, listing, mirrors

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(mirrors.MIRROR_ENV, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(listing, "STABLE_AGE_SECONDS", 0)
    (tmp_path / "none.yaml").write_text("files: {}")
    return tmp_path


class ScriptedHandler(BaseHTTPRequestHandler):
    """Serves the list `server.responses[path]` in order, and then repeats its last element.

    A response is a body, an error status code, or a function that takes this handler. A HEAD
    request does not consume a response.
    """

    def do_GET(self):
        responses = self.server.responses.get(self.path, [404])
        response = responses[0]
        if self.command == "GET":
            self.server.requested_paths.append(self.path)
            responses[:] = responses[1:] or responses
        if callable(response):
            response(self)
        elif isinstance(response, int):
            self.send_error(response)
        else:
            self.send_body(response)

    do_HEAD = do_GET

    def send_body(self, body, headers=None):
        self.send_response(200)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server():
    """A server on the loopback interface, with `url`, `responses` and `requested_paths`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.responses = {}
        server.requested_paths = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(
            target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        )
        thread.start()
        yield server
        server.shutdown()


@pytest.fixture
def add_images(source_workspace):
    """A function that writes `NUMBER.png` files of random pixels, each seeded by its number."""

    def write_images(directory, numbers, side=8):
        output_directory = source_workspace / directory
        output_directory.mkdir(parents=True, exist_ok=True)
        for number in numbers:
            pixels = np.random.default_rng(number).integers(0, 256, (side, side), np.uint8)
            Image.fromarray(pixels).save(output_directory / f"{number}.png")

    return write_images


@pytest.fixture
def photo_directory(source_workspace, add_images):
    """The directory photos/, with 40 images in each of cat/ and dog/."""
    add_images("photos/cat", range(40))
    add_images("photos/dog", range(40, 80))
    return source_workspace / "photos"
