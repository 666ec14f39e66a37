"""Small files that expand enormously, read under limits on memory and CPU time."""

import struct
import sys
import zipfile
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.factories import get_load_error
from support.resource_limits import run_cli_with_limits

import stillhouse
from stillhouse.config.data import ReadOptions
from stillhouse.data import preprocessing
from stillhouse.data.codec import images
from stillhouse.data.codec.strings import MAX_LISTED_FILES
from stillhouse.data.source_summary import summarize_source

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def encode_black_png(side):
    """Return a valid RGB file without holding its pixels, by repeating one compressed row."""

    def encode_chunk(chunk_type, content):
        checksum = zlib.crc32(chunk_type + content)
        return len(content).to_bytes(4) + chunk_type + content + checksum.to_bytes(4)

    row = bytes(1 + 3 * side)
    compressor = zlib.compressobj(wbits=-15)
    compressed_row = compressor.compress(row) + compressor.flush(zlib.Z_FULL_FLUSH)
    adler32_of_zeros = (len(row) * side % 65521) << 16 | 1
    stream = b"\x78\x9c" + compressed_row * side + compressor.flush() + adler32_of_zeros.to_bytes(4)
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", stream), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


@requires_linux
def test_png_over_the_pixel_limit_is_refused_before_decoding(tmp_path):
    (tmp_path / "large.png").write_bytes(encode_black_png(13_000))

    result = run_cli_with_limits("inspect", tmp_path / "large.png", cpu_seconds=15)

    assert result.exit_status == 1
    assert "large.png: it is 13,000×13,000" in result.output
    assert result.peak_megabytes < 300


@requires_linux
def test_png_at_the_pixel_limit_is_read_in_under_a_gigabyte(tmp_path):
    (tmp_path / "large.png").write_bytes(encode_black_png(8192))

    result = run_cli_with_limits("inspect", tmp_path / "large.png", cpu_seconds=20)

    assert result.exit_status == 0
    assert result.peak_megabytes < 1000


@requires_linux
def test_zip_of_empty_files_gives_a_short_message(tmp_path):
    file_count = 5_000
    with zipfile.ZipFile(tmp_path / "empty.zip", "w") as archive:
        for index in range(file_count):
            archive.writestr(f"{'ab'[index % 2]}/{index}.png", b"")

    result = run_cli_with_limits("inspect", tmp_path / "empty.zip", cpu_seconds=20)

    assert result.exit_status == 1
    assert f"{file_count - MAX_LISTED_FILES:,} more files" in result.output
    assert len(result.output.splitlines()) <= MAX_LISTED_FILES + 3
    assert result.peak_megabytes < 300


@pytest.fixture
def oversized_jpeg(tmp_path, monkeypatch):
    """A JPEG file that is 400×300 once rotated, with the pixel limit lowered below that."""
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 100_000)
    monkeypatch.setattr(preprocessing, "MAX_IMAGE_PIXELS", 100_000)
    monkeypatch.setattr(preprocessing, "_MIN_OVERSIZED_JPEG_BYTES", 0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (400, 300), "red").save(tmp_path / "photo.jpg", exif=exif)
    return tmp_path / "photo.jpg"


def test_jpeg_over_the_pixel_limit_is_read_if_it_is_resized(oversized_jpeg):
    dataset = stillhouse.load(oversized_jpeg, size=8)

    assert np.allclose(dataset["unlabelled"].images, [255, 0, 0], atol=2)


def test_jpeg_over_the_pixel_limit_is_refused_at_full_size(oversized_jpeg):
    assert get_load_error(oversized_jpeg).reason == "unreadable_images"


def test_jpeg_over_the_pixel_limit_is_reported_with_its_original_shape(oversized_jpeg):
    summary = summarize_source(str(oversized_jpeg), ReadOptions()).content

    assert summary["splits"]["unlabelled"]["shape"] == [400, 300, 3]


@pytest.mark.parametrize(("side", "expected_count"), [(512, 8), (8192, 2)])
def test_large_images_are_decoded_in_fewer_threads(monkeypatch, side, expected_count):
    monkeypatch.setattr(preprocessing, "get_cpu_count", lambda: 64)

    thread_count = preprocessing._select_thread_count([b"", encode_black_png(side)])

    assert thread_count == expected_count


def test_lack_of_memory_does_not_skip_an_image(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    (tmp_path / "photo.png").write_bytes(encode_black_png(8))
    monkeypatch.setattr(preprocessing, "decode_image_with_max_value", raise_memory_error)

    with pytest.raises(MemoryError):
        stillhouse.load(tmp_path, unreadable="skip")
