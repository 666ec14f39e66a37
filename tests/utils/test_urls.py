"""No entry point prints, stores or misdirects the credentials of a URL, however they are typed."""

import base64
import io
import random
import re

import httpx
import numpy as np
import pytest
from support.factories import make_random_images
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli.app import build_app
from stillhouse.config.editing import apply_overrides
from stillhouse.config.loading import load_config
from stillhouse.data.sources.credentials import resolve_url_reference
from stillhouse.data.sources.descriptor import load_source_spec
from stillhouse.data.sources.mirrors import MIRROR_ENV, download_from_mirrors
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.transaction import FileTransaction
from stillhouse.utils.urls import find_url_error, redact_urls, strip_credentials
from stillhouse.workspace.creation import create_workspace
from stillhouse.workspace.credentials import extract_credentials

SECRET = "s3cret"
SEPARATORS = [*"/?#@ :'\"\\%&=,;[]{}()$*+!é", "//", " #", ": ", "1234/"]


def generate_urls(count, host="127.0.0.1:9"):
    """Yield seeded URLs whose user and password alternate `SECRET` with special characters."""
    rng = random.Random(0)

    def generate_credential():
        parts = [rng.choice(SEPARATORS) + SECRET for _ in range(rng.randint(0, 2))]
        return rng.choice([SECRET, "8080", ""]) + "".join(parts)

    for _ in range(count):
        credentials = ":".join(generate_credential() for _ in range(rng.randint(1, 2)))
        query = rng.choice(["", "", f"?token={SECRET}", f"?user={SECRET}@{SECRET}.org"])
        yield f"http://{credentials}@{host}/x.npz{query}"


@pytest.fixture
def workspace(source_workspace):
    create_workspace(source_workspace)
    return source_workspace


def test_stripped_url_has_no_credentials():
    assert [url for url in generate_urls(3000) if SECRET in strip_credentials(url)] == []


@pytest.mark.parametrize("template", ["{0}", "Got {0!r}, not {0}.", "({0}) for student@tiny"])
@pytest.mark.parametrize("scheme", ["http://", "HTTPS://", "ftp://", "http:/"])
def test_redacted_text_has_no_credentials(template, scheme):
    texts = [template.format(scheme + url.removeprefix("http://")) for url in generate_urls(1000)]

    assert [text for text in texts if SECRET in redact_urls(text)] == []


@pytest.mark.parametrize(
    "text",
    [
        "Fetched http://example.org/x.zip for student@tiny.",
        "See http://127.0.0.1:4200, or http://[::1]:4200/runs for soft_npz@3.0",
        "http://example.org: mail me@example.org",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_urls(text) == text


def test_each_url_in_a_line_keeps_its_host():
    text = "Moved http://a/x to http://me:p w@b/y and 'http://c/z?t=1'."

    assert redact_urls(text) == "Moved http://a/x to http://b/y and 'http://c/z'."


def test_url_is_accepted_only_if_httpx_finds_the_intended_host():
    accepted_urls = [url for url in generate_urls(3000) if not find_url_error(url)]

    assert len(accepted_urls) > 1000
    assert {httpx.URL(url).netloc for url in accepted_urls} == {b"127.0.0.1:9"}


@pytest.mark.parametrize(
    ("typed", "sent"), [("p@s s", "p@s s"), ("p[s]s", "p[s]s"), ("p%2F%3F%23s", "p/?#s")]
)
def test_server_receives_the_password(source_workspace, http_server, typed, sent):
    content = io.BytesIO()
    np.savez(content, x_train=make_random_images(2, 4, 4, 1), y_train=[0, 1])
    headers = []

    def send_dataset(handler):
        headers.append(handler.headers["Authorization"])
        handler.send_body(content.getvalue())

    http_server.responses["/x.npz"] = [send_dataset]

    stillhouse.load(http_server.url.replace("//", f"//me:{typed}@") + "/x.npz")

    assert headers == ["Basic " + base64.b64encode(f"me:{sent}".encode()).decode()]


@pytest.mark.parametrize("password", ["pa/ss", "12/34", "pa?ss", "pa#ss", "pa\nss"])
def test_init_refuses_an_ambiguous_url_and_creates_nothing(tmp_path, password):
    with pytest.raises(StillhouseError) as caught:
        create_workspace(tmp_path / "new", f"http://localhost:{password}@127.0.0.1:9/x.zip")

    assert caught.value.reason == "invalid_url"
    assert password not in str(caught.value)
    assert not (tmp_path / "new").exists()


def test_init_prints_and_tracks_no_credentials(source_workspace, http_server):
    for index, url in enumerate(generate_urls(8, http_server.url.removeprefix("http://"))):
        root = source_workspace / str(index)
        try:
            texts = create_workspace(root, url)
        except StillhouseError as error:
            texts = [str(error)]
        texts += [path.read_text() for path in root.rglob("*.yaml")]

        assert SECRET not in "".join(texts), url


def test_override_prints_and_tracks_no_credentials(workspace):
    for index, url in enumerate(generate_urls(9)):
        key = ("data.source", "data.unlabelled", "data.seed")[index % 3]
        messages = []
        try:
            with FileTransaction() as transaction:
                config = apply_overrides([f"{key}={url}"], transaction)
                extract_credentials(config.data, transaction)
                transaction.commit(messages.append)
        except StillhouseError as error:
            messages.append(str(error))
        texts = [path.read_text() for path in workspace.rglob("*.yaml")]

        assert SECRET not in "".join([*messages, *texts]), url


def test_truncated_value_in_an_error_has_no_credentials(workspace):
    with FileTransaction() as transaction, pytest.raises(StillhouseError) as caught:
        apply_overrides([f"data.seed=http://me:{SECRET * 20}@127.0.0.1:9/x"], transaction)

    assert SECRET not in str(caught.value)


def test_ambiguous_url_in_params_is_refused(workspace):
    url = f"http://me:{SECRET}/x@127.0.0.1:9/x.zip"
    text = paths.PARAMS_FILE.read_text()
    paths.PARAMS_FILE.write_text(re.sub(r"(?m)^  source: .*", f"  source: {url}", text))

    with pytest.raises(StillhouseError, match=r"data\.source") as caught:
        load_config()

    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("template", ["url: {}", "url: '{}'", "files: {{}}\nfrom: [{}]"])
def test_descriptor_error_has_no_credentials(tmp_path, template):
    path = tmp_path / "source.yaml"
    for url in generate_urls(150):
        path.write_text(template.format(url))
        try:
            load_source_spec(path)
        except StillhouseError as error:
            assert SECRET not in str(error), url


def test_ambiguous_url_in_the_environment_is_refused(workspace, monkeypatch):
    url = f"http://localhost:9/{SECRET}@127.0.0.1:9/"
    monkeypatch.setenv("STILLHOUSE_URL_A", url)
    monkeypatch.setenv(MIRROR_ENV, url)

    with pytest.raises(StillhouseError) as reference_error:
        resolve_url_reference("$STILLHOUSE_URL_A")
    with pytest.raises(StillhouseError) as mirror_error:
        download_from_mirrors(workspace / "sources/mnist.yaml", workspace / "raw")

    assert reference_error.value.reason == mirror_error.value.reason == "invalid_url"


@pytest.mark.parametrize(
    "command",
    [
        "inspect URL",
        "inspect x URL",
        "inspect x --depth URL",
        "convert URL out.npz --to npz",
        "predict x --model URL",
        "evaluate x --model URL",
        "manual URL",
        "init new --preset URL",
        "URL",
    ],
)
def test_command_prints_no_credentials(source_workspace, command):
    url = f"http://me:{SECRET}/{SECRET} {SECRET}@127.0.0.1:9/x.npz"
    arguments = [url if word == "URL" else word for word in command.split()]

    result = CliRunner().invoke(build_app(), arguments)

    assert result.exit_code != 0
    assert SECRET not in f"{result.output}{result.exception}"
