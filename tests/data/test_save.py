"""`save` and `stillhouse convert` never delete a user's files, and never leave partial output."""

import errno
import subprocess
import sys
from dataclasses import replace

import pytest
from support.factories import create_image_tree, make_dataset, write_file

import stillhouse
from stillhouse import StillhouseError
from stillhouse.cli.convert import convert
from stillhouse.data.formats import idx
from stillhouse.data.formats.registry import FORMATS

DESTINATIONS = [("a.npz", "npz"), *(("out", format_name) for format_name in FORMATS)]


def read_directory_tree(directory):
    """Return the content of each file under `directory`, and None for each subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def run_convert_with_corrupt_image(directory, *options):
    create_image_tree(directory, "photos/a/1.png", "photos/b/1.png")
    write_file(directory / "photos/b/2.png", "corrupt")
    program = [sys.executable, "-c", "from stillhouse.cli import main; main()"]
    arguments = ["convert", "photos", "out.npz", "--to", "npz", "--size", "2x3", *options]
    return subprocess.run([*program, *arguments], cwd=directory, capture_output=True, text=True)


@pytest.mark.parametrize(("export_name", "format_name"), DESTINATIONS)
def test_existing_export_requires_overwrite(tmp_path, export_name, format_name):
    stillhouse.save(make_dataset(), tmp_path / export_name, format_name)

    with pytest.raises(StillhouseError, match="--overwrite") as raised:
        stillhouse.save(make_dataset(train=3), tmp_path / export_name, format_name)

    assert raised.value.reason == "destination_exists"


@pytest.mark.parametrize(("export_name", "format_name"), DESTINATIONS)
def test_overwrite_replaces_the_whole_export(tmp_path, export_name, format_name):
    stillhouse.save(make_dataset(), tmp_path / export_name, format_name)

    stillhouse.save(make_dataset(train=3), tmp_path / export_name, format_name, overwrite=True)

    dataset = stillhouse.load(tmp_path / export_name)
    assert [len(split) for split in dataset.splits.values()] == [3]
    assert [path.name for path in tmp_path.iterdir()] == [export_name]


@pytest.mark.parametrize("destination", [".", "train"])
def test_overwrite_never_replaces_files_of_the_user(tmp_path, destination):
    stillhouse.save(make_dataset(), tmp_path, "imagefolder")
    write_file(tmp_path / "train/0/notes.txt", "written by the user")
    expected_tree = read_directory_tree(tmp_path)

    with pytest.raises(StillhouseError) as raised:
        stillhouse.save(make_dataset(), tmp_path / destination, "idx", overwrite=True)

    assert raised.value.reason == "destination_not_an_export"
    assert read_directory_tree(tmp_path) == expected_tree


def test_full_disk_preserves_the_previous_export(tmp_path, monkeypatch):
    def write_until_disk_full(array, path):
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    stillhouse.save(make_dataset(), tmp_path / "out", "idx")
    expected_tree = read_directory_tree(tmp_path)
    monkeypatch.setattr(idx, "write_array", write_until_disk_full)

    with pytest.raises(StillhouseError, match="No space left") as raised:
        stillhouse.save(make_dataset(), tmp_path / "out", "idx", overwrite=True)

    assert raised.value.reason == "write_failed"
    assert read_directory_tree(tmp_path) == expected_tree


def test_class_names_and_ids_cannot_escape_the_destination(tmp_path):
    dataset = make_dataset(["../../class", str(tmp_path / "class"), ".."], train=3)
    dataset["train"].ids[:] = ["../../../id", str(tmp_path / "id"), "..\\..\\id"]

    stillhouse.save(dataset, tmp_path / "out", "imagefolder")

    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len(list(tmp_path.rglob("*.png"))) == 3
    assert len(list(tmp_path.glob("out/train/*/*.png"))) == 3


@pytest.mark.parametrize("column_name", ["images", "labels"])
def test_floating_point_column_is_rejected(tmp_path, column_name):
    dataset = make_dataset()
    float_column = getattr(dataset["test"], column_name) / 2
    dataset.splits["test"] = replace(dataset["test"], **{column_name: float_column})

    with pytest.raises(StillhouseError, match=f"test split .*{column_name}") as raised:
        stillhouse.save(dataset, tmp_path / "out", "idx")

    assert raised.value.reason == "invalid_dataset"


@pytest.mark.parametrize(
    ("destination", "format_name", "expected_reason", "expected_text"),
    [
        ("photos", "idx", "destination_overlaps_source", "photos"),
        ("photos/out", "idx", "destination_overlaps_source", "photos"),
        (".", "idx", "destination_overlaps_source", "photos"),
        ("out", "hdf5", "unknown_format", "tfrecord"),
        ("out.csv", "npz", "suffix_mismatch", "csv format"),
    ],
)
def test_convert_rejects_an_invalid_destination(
    tmp_path, destination, format_name, expected_reason, expected_text
):
    expected_tree = read_directory_tree(create_image_tree(tmp_path, "photos/a/1.png"))

    with pytest.raises(StillhouseError, match=expected_text) as raised:
        convert(str(tmp_path / "photos"), tmp_path / destination, format_name, overwrite=True)

    assert raised.value.reason == expected_reason
    assert read_directory_tree(tmp_path) == expected_tree


def test_convert_command_fails_on_an_unreadable_image_without_a_traceback(tmp_path):
    process = run_convert_with_corrupt_image(tmp_path)

    assert process.returncode == 1
    assert "b/2.png" in process.stderr
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "out.npz").exists()


def test_convert_command_skips_an_unreadable_image_on_request(tmp_path):
    process = run_convert_with_corrupt_image(tmp_path, "--unreadable", "skip")

    assert process.returncode == 0
    assert "Skipped b/2.png" in process.stderr
    assert "2 train" in process.stdout
    assert stillhouse.load(tmp_path / "out.npz")["train"].images.shape == (2, 2, 3, 1)
