"""Archives and URLs as sources."""

import io
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support.factories import create_image_tree, get_load_error, make_dataset, write_file

import stillhouse
from stillhouse.data.codec import limits
from stillhouse.data.formats.registry import FORMATS
from stillhouse.data.locate import SourceUnavailableError

ARCHIVE_TYPES = ["zip", "gztar", "tar", "zip", "bztar", "xztar", "zip"]


def create_export_archive(directory, format_name, archive_type):
    """Write directory/export, and return the path of an archive of it."""
    stillhouse.save(make_dataset(), directory / "export", format_name)
    return shutil.make_archive(directory / "archive", archive_type, directory, "export")


@pytest.fixture
def base_url(tmp_path):
    """The URL of a local HTTP server for the files in `tmp_path`."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        serve = partial(server.serve_forever, poll_interval=0.01)
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("format_name", "archive_type"), list(zip(FORMATS, ARCHIVE_TYPES, strict=True))
)
def test_archived_export_loads(tmp_path, format_name, archive_type):
    archive_path = create_export_archive(tmp_path, format_name, archive_type)

    dataset = stillhouse.load(archive_path)

    assert np.array_equal(dataset["test"].images, make_dataset()["test"].images)


def test_archive_names_in_a_directory_are_split_names(tmp_path):
    create_image_tree(tmp_path / "images", "a/1.png", "b/1.png")
    for split_name in ("train", "test"):
        shutil.make_archive(tmp_path / "archives" / split_name, "zip", tmp_path / "images")

    dataset = stillhouse.load(tmp_path / "archives")

    assert dataset.classes == ["a", "b"]
    assert list(dataset.splits) == ["train", "test"]


def test_single_top_level_directory_is_not_a_class(tmp_path):
    create_image_tree(tmp_path, "photos/1.png")
    archive_path = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "photos")

    dataset = stillhouse.load(archive_path)

    assert dataset.classes == []
    assert list(dataset.splits) == ["unlabelled"]


def test_label_table_beside_an_archive_labels_its_images(tmp_path):
    create_image_tree(tmp_path, "images/1.png", "images/2.png")
    shutil.make_archive(tmp_path / "source/images", "zip", tmp_path, "images")
    write_file(tmp_path / "source/labels.csv", "file,label\n1.png,cat\n2.png,dog\n")

    dataset = stillhouse.load(tmp_path / "source")

    assert dataset.classes == ["cat", "dog"]
    assert dataset["train"].labels.tolist() == [0, 1]


def test_file_both_inside_and_beside_an_archive_does_not_prevent_loading(tmp_path):
    create_image_tree(tmp_path / "images", "a/1.png", "b/1.png")
    write_file(tmp_path / "images/README.md", "Inside the archive.")
    shutil.make_archive(tmp_path / "source/images", "zip", tmp_path / "images")
    write_file(tmp_path / "source/README.md", "Beside the archive.")

    dataset = stillhouse.load(tmp_path / "source")

    assert dataset.classes == ["a", "b"]


def test_url_with_a_query_string_loads(tmp_path, base_url):
    create_export_archive(tmp_path, "idx", "gztar")

    dataset = stillhouse.load(f"{base_url}/archive.tar.gz?token=1")

    assert len(dataset["train"]) == 24


def test_missing_url_reports_the_http_status(base_url):
    error = get_load_error(f"{base_url}/absent.zip")

    assert isinstance(error, SourceUnavailableError)
    assert "404" in str(error)


def test_error_names_the_download_without_its_temporary_directory(tmp_path, base_url):
    write_file(tmp_path / "cut.npz", b"PK\3\4")

    error = get_load_error(f"{base_url}/cut.npz")

    assert error.reason == "truncated_file"
    assert str(error).startswith("cut.npz ")


@pytest.mark.parametrize(
    "member_name", ["../../escaped.png", "..\\..\\escaped.png", "{}/escaped.png"]
)
def test_member_outside_the_archive_root_is_rejected(tmp_path, monkeypatch, member_name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member_name.format(tmp_path), b"x")

    error = get_load_error(tmp_path / "a.zip")

    assert error.reason == "unsafe_archive_member"
    assert [path.name for path in tmp_path.iterdir()] == ["a.zip"]


def test_tar_link_to_a_member_is_extracted_as_a_copy(tmp_path):
    create_image_tree(tmp_path, "data/a/1.png", "data/b/1.png")
    (tmp_path / "data/a/2.png").symlink_to("1.png")
    archive_path = shutil.make_archive(tmp_path / "a", "tar", tmp_path / "data")

    dataset = stillhouse.load(archive_path)

    assert len(dataset["train"]) == 3


def test_tar_link_to_an_external_file_is_rejected(tmp_path):
    create_image_tree(tmp_path, "external.png", "data/a/1.png", "data/b/1.png")
    (tmp_path / "data/a/2.png").symlink_to(tmp_path / "external.png")
    archive_path = shutil.make_archive(tmp_path / "a", "tar", tmp_path / "data")

    error = get_load_error(archive_path)

    assert error.reason == "unsafe_archive_member"


def test_tar_truncated_between_members_is_rejected(tmp_path):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for path in sorted(create_image_tree(tmp_path, "1.png", "2.png").iterdir()):
            archive.add(path, path.name)
    first_member = buffer.getvalue()[: 2 * tarfile.BLOCKSIZE]

    error = get_load_error(write_file(tmp_path / "a.tar", first_member))

    assert error.reason == "truncated_file"


@pytest.mark.parametrize("format_name", FORMATS)
def test_size_limit_applies_to_exports_and_their_archives(tmp_path, monkeypatch, format_name):
    archive_path = create_export_archive(tmp_path, format_name, "zip")
    monkeypatch.setattr(limits, "MAX_BYTES", 20_000)

    export_error = get_load_error(tmp_path / "export")
    archive_error = get_load_error(archive_path)

    assert export_error.reason == "size_limit_exceeded"
    assert archive_error.reason == "size_limit_exceeded"
    assert str(archive_error).startswith(f"{archive_path} ")
