"""Format detection, and sources that are not one complete dataset."""

import pytest
from support.factories import (
    create_image_tree,
    encode_idx,
    get_load_error,
    make_dataset,
    make_random_images,
    write_file,
)

import stillhouse


@pytest.mark.parametrize("format_name", ["tfrecord", "parquet"])
def test_missing_shard_is_named(tmp_path, format_name):
    stillhouse.save(make_dataset(), tmp_path, format_name)
    (shard_path,) = tmp_path.glob("train-*")
    shard_path.rename(tmp_path / shard_path.name.replace("of-00001", "of-00002"))

    error = get_load_error(tmp_path)

    assert error.reason == "missing_shard"
    assert "train-00001-of-00002" in str(error)


@pytest.mark.parametrize("format_name", ["pickle", "csv", "tfrecord", "parquet"])
def test_missing_export_file_is_named(tmp_path, format_name):
    stillhouse.save(make_dataset(), tmp_path, format_name)
    (train_path,) = tmp_path.glob("train*")
    train_path.unlink()

    error = get_load_error(tmp_path)

    assert error.reason == "missing_export_file"
    assert train_path.name in str(error)


@pytest.mark.parametrize("export_name", ["out", "out.tfrecord"])
def test_tfrecord_truncated_at_a_record_boundary_is_rejected(tmp_path, export_name):
    stillhouse.save(make_dataset(), tmp_path / export_name, "tfrecord")
    path = next(tmp_path.glob("out/train-*"), tmp_path / export_name)
    content = path.read_bytes()
    first_record_bytes = 16 + int.from_bytes(content[:8], "little")  # framing and payload
    path.write_bytes(content[:first_record_bytes])

    error = get_load_error(tmp_path / export_name)

    assert error.reason == "image_count_mismatch"
    assert " 36" in str(error)


def test_different_image_and_label_counts_are_rejected(tmp_path):
    write_file(tmp_path / "train-images-idx3-ubyte", encode_idx(make_random_images(3, 4, 4)))
    write_file(tmp_path / "train-labels-idx1-ubyte", encode_idx(make_random_images(2)))

    error = get_load_error(tmp_path)

    assert error.reason == "length_mismatch"
    assert "3 images but 2 labels" in str(error)


def test_images_file_without_its_labels_file_is_named(tmp_path):
    write_file(tmp_path / "train-images-idx3-ubyte", encode_idx(make_random_images(3, 4, 4)))
    write_file(tmp_path / "train-labels-idx1-ubyte", encode_idx(make_random_images(3)))
    write_file(tmp_path / "t10k-images-idx3-ubyte", encode_idx(make_random_images(3, 4, 4)))

    error = get_load_error(tmp_path)

    assert error.reason == "missing_labels_file"
    assert "t10k-images-idx3-ubyte" in str(error)


def test_two_datasets_in_one_directory_are_not_merged(tmp_path):
    for filename in ("digits.npz", "clothes.npz"):
        stillhouse.save(make_dataset(), tmp_path / filename, "npz")

    error = get_load_error(tmp_path)

    assert error.reason == "ambiguous_split_files"
    assert "train split" in str(error)


def test_two_formats_in_one_directory_are_rejected(tmp_path):
    stillhouse.save(make_dataset(), tmp_path / "clothes.npz", "npz")
    stillhouse.save(make_dataset(), tmp_path / "digits.pkl", "pickle")

    error = get_load_error(tmp_path)

    assert error.reason == "mixed_formats"
    assert "npz (clothes.npz) and pickle (digits.pkl)" in str(error)


def test_export_of_a_newer_version_is_rejected(tmp_path):
    stillhouse.save(make_dataset(), tmp_path, "idx")
    write_file(tmp_path / "stillhouse.json", '{"version": 99}')

    error = get_load_error(tmp_path)

    assert error.reason == "unsupported_version"


@pytest.mark.parametrize("directory_name", ["#recycle", "#snapshot"])
def test_file_server_directory_is_not_a_class(tmp_path, directory_name):
    create_image_tree(tmp_path, "a/1.png", "b/1.png", f"{directory_name}/1.png")

    dataset = stillhouse.load(tmp_path)

    assert dataset.classes == ["a", "b"]


def test_missing_source_is_rejected(tmp_path):
    error = get_load_error(tmp_path / "absent")

    assert error.reason == "source_not_found"
    assert "absent" in str(error)


def test_empty_directory_is_rejected(tmp_path):
    error = get_load_error(tmp_path)

    assert error.reason == "no_images"
