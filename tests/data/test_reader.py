"""The stream of decoded batches that `load`, `prepare` and `predict` share."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from support.factories import create_image_tree, make_dataset, make_random_images, write_file

import stillhouse
from stillhouse import StillhouseError
from stillhouse.config.data import ReadOptions
from stillhouse.data.codec.records import MAX_BATCH_RECORDS
from stillhouse.data.formats.registry import FORMATS
from stillhouse.data.preprocessing import DecodeOptions, compute_pixel_digest
from stillhouse.data.reader import open_source


def read_all_batches(source, decode_options):
    with open_source(source, decode_options, ReadOptions()) as reader:
        image_batches = [batch.images for batch in reader.iter_batches()]
        return image_batches, reader.resolve_metadata()


@pytest.mark.parametrize("format_name", FORMATS)
def test_gathered_batches_equal_the_loaded_dataset(tmp_path, format_name):
    stillhouse.save(make_dataset(train=24, test=12, unlabelled=3), tmp_path, format_name)
    expected = stillhouse.load(tmp_path, size=8)

    image_batches, metadata = read_all_batches(tmp_path, DecodeOptions(size=8))

    assert metadata.classes == expected.classes
    assert list(metadata.splits) == list(expected.splits)
    for split_name, split in metadata.splits.items():
        assert np.array_equal(split.gather(image_batches), expected[split_name].images)
        assert np.array_equal(split.labels, expected[split_name].labels)
        assert np.array_equal(split.ids, expected[split_name].ids)


def test_streaming_a_whole_file_array_uses_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("stillhouse.data.preprocessing.MAX_BATCH_BYTES", 1)
    monkeypatch.setattr("stillhouse.data.preprocessing.MAX_BATCH_RECORDS", 16)
    image_count = 512
    np.savez(tmp_path / "a.npz", x=make_random_images(image_count, 4, 4), y=np.arange(image_count))
    decode_options = DecodeOptions(size=128, channels=3)

    with open_source(tmp_path / "a.npz", decode_options, ReadOptions()) as reader:
        tracemalloc.start()
        try:
            total_bytes = sum(batch.images.nbytes for batch in reader.iter_batches())
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert total_bytes == image_count * 128 * 128 * 3
    assert peak_bytes < total_bytes / 4


def test_slices_of_an_array_stay_aligned_with_their_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("stillhouse.data.preprocessing.MAX_BATCH_BYTES", MAX_BATCH_RECORDS * 4 * 4)
    images = make_random_images(MAX_BATCH_RECORDS + 5, 4, 4, 1)
    labels = np.arange(len(images)) % 7
    np.savez(tmp_path / "a.npz", x=images, y=labels)

    image_batches, metadata = read_all_batches(tmp_path / "a.npz", DecodeOptions(size=4))

    assert [len(batch) for batch in image_batches] == [MAX_BATCH_RECORDS, 5]
    assert np.array_equal(metadata.splits["train"].gather(image_batches), images)
    assert np.array_equal(metadata.splits["train"].labels, labels)


def test_auto_size_also_resizes_batches_before_the_first_different_image(tmp_path):
    np.savez(tmp_path / "train-1.npz", x=make_random_images(2, 8, 8), y=[0, 1])
    np.savez(tmp_path / "train-2.npz", x=make_random_images(3, 9, 9), y=[0, 1, 0])

    image_batches, _ = read_all_batches(tmp_path, DecodeOptions(size="auto"))

    assert [batch.shape for batch in image_batches] == [(2, 32, 32, 1), (3, 32, 32, 1)]


def test_stream_ends_with_one_error_for_all_unreadable_images(tmp_path):
    create_image_tree(tmp_path, "a/1.png", "b/1.png")
    write_file(tmp_path / "a/2.png", "corrupt")
    write_file(tmp_path / "b/2.png", "corrupt")

    with pytest.raises(StillhouseError) as raised:
        read_all_batches(tmp_path, DecodeOptions(size=4))

    assert raised.value.reason == "unreadable_images"
    assert "a/2.png" in str(raised.value)
    assert "b/2.png" in str(raised.value)


def test_metadata_is_unavailable_before_the_stream_ends(tmp_path):
    create_image_tree(tmp_path, "a/1.png", "b/1.png")

    with open_source(tmp_path, DecodeOptions(size=4), ReadOptions()) as reader:
        next(reader.iter_batches())
        with pytest.raises(RuntimeError, match="iter_batches"):
            reader.resolve_metadata()


def test_pixel_digest_is_stable_across_releases():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)

    digest = compute_pixel_digest(pixels)

    assert digest == 0xB09BA565C5F8A915


def test_loading_an_image_imports_no_library_of_another_format(tmp_path):
    code = "import sys, stillhouse; stillhouse.load(sys.argv[1]); print(*sys.modules)"
    image_path = create_image_tree(tmp_path, "1.png") / "1.png"

    output = subprocess.check_output([sys.executable, "-c", code, image_path], text=True)

    assert not set(output.split()) & {"pyarrow", "pandas", "google.protobuf", "httpx", "torch"}
