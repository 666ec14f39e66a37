"""HEIC files without the optional decoder."""

import io
import sys

import pytest
from PIL import Image
from support.factories import create_image_tree, get_load_error, write_file

import stillhouse
from stillhouse.data.codec import images

HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


@pytest.fixture(autouse=True)
def hide_decoder(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    images._register_heif_decoder.cache_clear()
    yield
    images._register_heif_decoder.cache_clear()


@pytest.mark.parametrize("policy", ["fail", "skip"])
@pytest.mark.parametrize("name", ["b/IMG_1.HEIC", "b/renamed.jpg"])
def test_missing_decoder_stops_the_read_and_names_the_package(tmp_path, name, policy):
    create_image_tree(tmp_path, "a/valid.png", "b/valid.png")
    write_file(tmp_path / name, HEIC_HEADER)

    error = get_load_error(tmp_path, unreadable=policy)

    assert error.reason == "missing_decoder"
    assert name in str(error)
    assert "pillow-heif" in str(error)


def test_avif_file_with_a_heif_signature_needs_no_decoder(tmp_path):
    stream = io.BytesIO()
    Image.new("RGB", (8, 8)).save(stream, "AVIF")
    path = write_file(tmp_path / "photo.avif", stream.getvalue().replace(b"ftypavif", b"ftypmif1"))

    dataset = stillhouse.load(path)

    assert dataset["unlabelled"].images.shape == (1, 8, 8, 3)
