"""`stillhouse init`."""

import os
from pathlib import Path

import pytest
from support.tiny import write_bar_images
from support.workspaces import REPOSITORY, Workspace

from stillhouse.config.loading import load_config
from stillhouse.utils.errors import StillhouseError
from stillhouse.workspace.creation import create_workspace
from stillhouse.workspace.template import list_presets


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)  # git then has no identity
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="module")
def default_workspace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("default"))
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        create_workspace(Path("new wörk"))
        return Workspace(Path("new wörk").absolute())


def test_all_files_are_committed(default_workspace):
    status = default_workspace.git("status", "--porcelain")

    assert status == ""


def test_default_params_equal_the_repositorys(default_workspace):
    params_text = (default_workspace / "params.yaml").read_text()

    assert params_text == (REPOSITORY / "params.yaml").read_text()


def test_no_file_contains_the_installation_path(default_workspace):
    filenames = default_workspace.git("ls-files").split()

    for filename in filenames:
        assert str(REPOSITORY) not in (default_workspace / filename).read_text()


def test_dvc_accepts_the_pipeline(default_workspace):
    stage_names = default_workspace.dvc("stage", "list", "--name-only")

    assert "student@tiny-mlp" in stage_names


@pytest.mark.parametrize("name", ["params.yaml", "data/prepared", "data/mnist.npz", "models"])
def test_existing_file_is_not_overwritten(tmp_path, name):
    user_file = tmp_path / name
    user_file.parent.mkdir(exist_ok=True)
    user_file.write_text("user content")

    with pytest.raises(StillhouseError, match=name) as caught:
        create_workspace(tmp_path)

    contents = {file: file.read_text() for file in tmp_path.rglob("*") if file.is_file()}
    assert caught.value.reason == "path_exists"
    assert contents == {user_file: "user content"}


@pytest.mark.parametrize(
    ("source", "expected_name", "expected_source"),
    [
        ("my photos", "my-photos", "{tmp_path}/my photos"),
        ("data", "data", "{tmp_path}/data"),
        ("work/inside", "inside", "inside"),
        ("{url}/pets.tar.gz", "pets", "{url}/pets.tar.gz"),
        ("sources/fashion-mnist.yaml", "fashion-mnist", "sources/fashion-mnist.yaml"),
    ],
)
def test_source_sets_the_data_section_and_disables_exports(
    tmp_path, http_server, source, expected_name, expected_source
):
    for directory in ("my photos", "data", "work/inside"):
        Path(directory).mkdir(parents=True)
    url = http_server.url  # it responds with 404

    create_workspace(Path("work"), source.format(url=url))

    config = load_config(Path("work/params.yaml"))
    assert config.data.name == expected_name
    assert config.data.source == expected_source.format(tmp_path=tmp_path, url=url)
    assert config.convert == {}


def test_small_grayscale_images_select_the_digits_preset():
    write_bar_images(Path("bars"), images_per_class=2)

    messages = create_workspace(Path("work"), "bars")

    config = load_config(Path("work/params.yaml"))
    assert messages[-1].startswith("Preset: digits")
    assert config.data.size == 12
    assert config.data.channels == 1


@pytest.mark.parametrize(
    ("options", "expected_reason", "expected_text"),
    [
        ({"source": "missing"}, "source_not_found", "--source missing"),
        ({"source": "."}, "workspace_inside_source", "inside its source"),
        ({"preset": "nope"}, "unknown_preset", ", ".join(list_presets())),
    ],
)
def test_invalid_option_creates_nothing(options, expected_reason, expected_text):
    with pytest.raises(StillhouseError, match=expected_text) as caught:
        create_workspace(Path("work"), **options)

    assert caught.value.reason == expected_reason
    assert not Path("work").exists()


@pytest.mark.parametrize("preset", list_presets())
def test_preset_keeps_the_comments(preset):
    first_line = (REPOSITORY / "params.yaml").read_text().splitlines()[0]

    create_workspace(Path("work"), preset=preset)

    assert Path("work/params.yaml").read_text().startswith(first_line)
