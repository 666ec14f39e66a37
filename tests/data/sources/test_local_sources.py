"""Local sources, which fetch lists and prepare then reads in place."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from stillhouse import StillhouseError
from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.config.data import DataConfig
from stillhouse.data.preparation.prepare import prepare_dataset
from stillhouse.data.sources import listing
from stillhouse.data.sources.fetching import fetch_sources
from stillhouse.data.sources.snapshot import REFETCH_TRIGGER_FILE, is_fetch_stale
from stillhouse.utils import paths
from stillhouse.utils.errors import TransientError

pytestmark = pytest.mark.usefixtures("photo_directory")

REPOSITORY_ROOT = Path(__file__).parents[3]


def run_fetch(source="photos", unlabelled="none.yaml", **options):
    """Fetch into a new data/raw, and return the config that was used."""
    config = DataConfig(source=source, unlabelled=unlabelled, validation=0.2, **options)
    shutil.rmtree(paths.RAW_DIRECTORY, ignore_errors=True)
    fetch_sources(config, paths.RAW_DIRECTORY)
    return config


def run_prepare(config):
    return prepare_dataset(config, paths.RAW_DIRECTORY)


def run_dvc(*arguments):
    environment = os.environ | {"DVC_NO_ANALYTICS": "1", "CI": "1"}
    subprocess.run([sys.executable, "-m", "dvc", *arguments], check=True, env=environment)


def test_raw_directory_is_one_index_that_depends_only_on_content():
    run_fetch()
    (index_path,) = paths.RAW_DIRECTORY.iterdir()
    original_index = index_path.read_bytes()
    os.utime("photos/cat/0.png", (0, 0))
    Path("photos/.DS_Store").touch()

    config = run_fetch()

    assert not is_fetch_stale(config)
    assert index_path.read_bytes() == original_index


def test_index_keys():
    run_fetch()

    index = json.loads((paths.RAW_DIRECTORY / "index.json").read_text())

    assert list(index) == ["version", "late", "sources"]
    assert list(index["sources"]) == ["source", "unlabelled"]
    record_keys = list(index["sources"]["source"])
    assert record_keys == ["source", "files", "arriving", "classes", "edition", "sha256"]


def test_file_added_after_fetch_is_not_prepared(add_images):
    config = run_fetch()
    add_images("photos/dog", [80])

    dataset = run_prepare(config)

    assert len(dataset.samples) == 80
    assert is_fetch_stale(config)


def test_added_file_is_prepared_after_the_next_fetch(add_images):
    run_fetch()
    add_images("photos/dog", [80])

    config = run_fetch()
    dataset = run_prepare(config)

    assert len(dataset.samples) == 81
    assert not is_fetch_stale(config)


def test_files_changed_after_fetch_are_skipped_with_a_note():
    image_path = Path("photos/cat/0.png")
    complete_content = image_path.read_bytes()
    image_path.write_bytes(complete_content[:40])
    config = run_fetch()
    image_path.write_bytes(complete_content)
    Path("photos/cat/1.png").unlink()

    dataset = run_prepare(config)

    assert len(dataset.samples) == 78
    assert "next run: 2, such as cat/0.png" in dataset.notes[0]


@pytest.fixture
def growing_file(monkeypatch):
    """A file that is modified while fetch waits for the source to become stable."""
    path = Path("photos/cat/0.png")
    monkeypatch.setattr(listing.time, "sleep", lambda _: path.write_text("x"))
    return path


def test_file_modified_during_listing_is_pending(growing_file):
    stable_files, pending_files = listing.list_stable_files(Path("photos"))

    assert len(stable_files) == 79
    assert pending_files == ["cat/0.png"]


def test_source_with_only_pending_files_is_a_transient_failure(growing_file):
    with pytest.raises(TransientError, match=r"cat/0\.png") as exc_info:
        run_fetch(str(growing_file))

    assert exc_info.value.reason == "source_incomplete"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a file's open mode")
def test_file_open_for_writing_is_left_for_the_next_run():
    with Path("photos/cat/new.png").open("wb", buffering=0) as stream:
        stream.write(b"\x89PNG")
        config = run_fetch()
        dataset = run_prepare(config)

    assert len(dataset.samples) == 80
    assert is_fetch_stale(config)


def test_unreadable_image_is_reported_by_its_source_path():
    Path("photos/cat/bad.png").write_bytes(b"\x89PNG")
    config = run_fetch(unreadable="fail")

    with pytest.raises(StillhouseError, match=r"cat/bad\.png") as exc_info:
        run_prepare(config)

    assert exc_info.value.reason == "unreadable_images"
    assert str(paths.STATE_DIRECTORY) not in str(exc_info.value)


def test_unreadable_image_and_broken_link_can_be_skipped():
    Path("photos/cat/bad.png").write_bytes(b"\x89PNG")
    Path("photos/dog/link.png").symlink_to("missing.png")

    dataset = run_prepare(run_fetch(unreadable="skip"))

    assert list(dataset.unreadable) == ["cat/bad.png", "dog/link.png"]


def test_archive_is_combined_with_unlabelled_images_of_another_size(add_images):
    shutil.make_archive("all", "zip", "photos")
    add_images("more", range(100, 105), side=20)
    add_images("more", range(80))

    dataset = run_prepare(run_fetch("all.zip", unlabelled="more"))

    unlabelled_count = len(dataset["unlabelled"]) + len(dataset.unlabelled_holdout_indices)
    assert dataset.classes == ["cat", "dog"]
    assert dataset.image_shape == (8, 8, 1)
    # Copies of the validation and test images are excluded.
    assert unlabelled_count == 5 + len(dataset["train"])


def test_source_without_labels_is_rejected(add_images):
    add_images("no-labels", range(5))
    config = run_fetch("no-labels")

    with pytest.raises(StillhouseError, match="no-labels") as exc_info:
        run_prepare(config)

    assert exc_info.value.reason == "no_training_images"


@pytest.mark.slow
def test_dvc_repro_refetches_a_file_that_arrives_as_fetch_ends(add_images):
    """The file arrives after fetch has listed the directory, and before DVC hashes it."""
    add_images("late", [80])
    shutil.copytree(REPOSITORY_ROOT / "sources", "sources")
    config_dict = YAML().load(REPOSITORY_ROOT / "params.yaml")
    config_dict["data"].update(source="photos", validation=0.2)
    YAML().dump(config_dict, paths.PARAMS_FILE)
    command_prefix = f'"{sys.executable}" -m stillhouse.tasks'
    stages = {
        "fetch": {
            "cmd": f"{command_prefix}.fetch && cp late/80.png photos/dog",
            "deps": ["photos", str(REFETCH_TRIGGER_FILE)],
            "outs": ["data/raw"],
        },
        "prepare": {
            "cmd": f"{command_prefix}.prepare",
            "deps": ["data/raw"],
            "outs": ["data/prepared"],
        },
    }
    YAML().dump({"stages": stages}, paths.PIPELINE_FILE)
    run_dvc("init", "--no-scm")

    image_counts = []
    for _ in range(2):
        run_dvc("repro")
        image_counts.append(len(load_prepared_dataset(paths.PREPARED_DIRECTORY).samples))

    assert image_counts == [80, 81]
    run_dvc("status", "--quiet")  # fails unless the pipeline is up to date
