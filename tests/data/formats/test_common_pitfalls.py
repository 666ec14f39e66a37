"""Inputs that other loaders commonly misread: failed downloads, EXIF, alpha, label offsets."""

import gzip
import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.factories import (
    create_image_tree,
    encode_idx,
    encode_image,
    get_label_names,
    get_load_error,
    make_dataset,
    make_random_images,
    write_file,
)

import stillhouse

IMAGES = make_random_images(3, 4, 4)
LABELS = np.array([2, 0, 1], np.uint8)


def load_single_image(directory, content):
    path = write_file(directory / "image", content)
    return stillhouse.load(path)["unlabelled"].images[0]


@pytest.mark.parametrize(
    ("content", "expected_reason", "expected_text"),
    [
        (
            b"<!DOCTYPE html><title>503 Service Unavailable</title>",
            "invalid_content",
            "web page, not data: '503",
        ),
        (b"404: Not Found", "invalid_content", "404: Not Found"),
        (b"version https://git-lfs.github.com/spec/v1\n", "invalid_content", "git lfs pull"),
        (gzip.compress(encode_idx(IMAGES))[:-12], "truncated_file", "truncated"),
        (encode_idx(IMAGES)[:-1], "truncated_file", "truncated"),
        (b"", "invalid_content", "empty"),
    ],
    ids=["html", "http_error", "lfs_pointer", "truncated_gzip", "truncated_idx", "empty"],
)
def test_failed_download_error_names_the_file_and_its_content(
    tmp_path, content, expected_reason, expected_text
):
    path = write_file(tmp_path / "train-images-idx3-ubyte.gz", content)

    for source in (path, tmp_path):
        error = get_load_error(source)

        assert error.reason == expected_reason
        assert expected_text in str(error)
        assert path.name in str(error)


@pytest.mark.parametrize(
    "name_template",
    [
        "t10k-{}-idx{}-ubyte.gz",
        "t10k-{}.idx{}-ubyte",
        "t10k-{0}-idx{1}-ubyte/t10k-{0}.idx{1}-ubyte",
    ],
)
def test_idx_files_extracted_by_a_browser_or_7zip_are_paired(tmp_path, name_template):
    write_file(tmp_path / name_template.format("images", 3), encode_idx(IMAGES))
    write_file(tmp_path / name_template.format("labels", 1), encode_idx(LABELS))

    split = stillhouse.load(tmp_path)["test"]

    assert np.array_equal(split.images[..., 0], IMAGES)
    assert np.array_equal(split.labels, LABELS)


def test_system_files_are_neither_classes_nor_images(tmp_path):
    create_image_tree(
        tmp_path, "a/1.png", "b/1.png", ".ipynb_checkpoints/1.png", "__MACOSX/a/1.png"
    )
    for name in ("a/._1.png", ".DS_Store", "b/.DS_Store", "b/Thumbs.db"):
        write_file(tmp_path / name, b"\0\5\26\7")

    dataset = stillhouse.load(tmp_path)

    assert dataset.classes == ["a", "b"]
    assert get_label_names(dataset) == ["a", "b"]


def test_numbered_classes_are_in_numeric_order(tmp_path):
    create_image_tree(tmp_path, *(f"{name}/x.png" for name in (1, 10, 11, 2)))

    dataset = stillhouse.load(tmp_path)

    assert dataset.classes == ["1", "2", "10", "11"]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_exif_orientation_is_applied(tmp_path, image_format):
    expected = np.zeros((32, 16), np.uint8)
    expected[:8] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6

    image = load_single_image(tmp_path, encode_image(np.rot90(expected), image_format, exif=exif))

    assert np.array_equal(image[..., 0] > 127, expected > 127)


def test_16_bit_pixels_are_scaled_not_clipped(tmp_path):
    samples = np.array([[0, 257 * 100, 257 * 200, 65535]], np.uint16)

    image = load_single_image(tmp_path, encode_image(samples))

    assert image.ravel().tolist() == [0, 100, 200, 255]


@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("channels", [2, 4])
def test_transparent_background_contrasts_with_the_foreground(
    tmp_path, foreground, background, channels
):
    pixels = np.full((2, 2, channels), foreground, np.uint8)
    pixels[..., -1] = [[255, 0], [0, 0]]

    image = load_single_image(tmp_path, encode_image(pixels))

    assert image[..., 0].tolist() == [[foreground, background], [background, background]]


def encode_python_2_array(array):
    """Return the pickle opcodes of a uint8 array as Python 2 writes them, with the data as str."""
    shape = b"".join(b"K" + bytes([size]) for size in array.shape)
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1(%bt"
        b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        b"\x89T%b%btb" % (shape, struct.pack("<I", array.size), array.tobytes())
    )


def test_python_2_pickle_is_loaded(tmp_path):
    content = b"\x80\2" + encode_python_2_array(IMAGES) + encode_python_2_array(LABELS) + b"\x86."

    dataset = stillhouse.load(write_file(tmp_path / "python2.pkl", content))

    assert np.array_equal(dataset["train"].images[..., 0], IMAGES)


@pytest.mark.parametrize("format_name", ["npz", "tfrecord", "parquet"])
def test_soft_labels_stay_aligned_with_shuffled_images(tmp_path, format_name):
    dataset = make_dataset(4, (2, 2, 1), train=20)
    soft_labels = dataset["train"].images.reshape(20, 4).astype(np.float32)
    split = replace(dataset["train"], soft_labels=soft_labels)
    dataset.splits["train"] = split.take(np.random.default_rng(0).permutation(20))
    stillhouse.save(dataset, tmp_path, format_name)

    loaded = stillhouse.load(tmp_path)["train"]

    assert np.array_equal(loaded.soft_labels, loaded.images.reshape(20, 4))


def test_tfrecord_background_offset_loses_no_class(tmp_path):
    dataset = make_dataset(["ant", "bee", "cat"])
    stillhouse.save(dataset, tmp_path, "tfrecord")
    (tmp_path / "stillhouse.json").unlink()

    loaded = stillhouse.load(tmp_path)

    assert loaded.classes == dataset.classes
    assert get_label_names(loaded) == get_label_names(dataset)


@pytest.mark.parametrize("has_mapping_file", [True, False])
def test_emnist_letters_are_transposed_and_have_26_classes(tmp_path, has_mapping_file):
    stored_images = IMAGES.transpose(0, 2, 1)
    stored_labels = np.array([26, 1, 2], np.uint8)
    write_file(tmp_path / "emnist-letters-train-images-idx3-ubyte", encode_idx(stored_images))
    write_file(tmp_path / "emnist-letters-train-labels-idx1-ubyte", encode_idx(stored_labels))
    if has_mapping_file:
        lines = (f"{label} {64 + label} {96 + label}\n" for label in range(1, 27))
        write_file(tmp_path / "emnist-letters-mapping.txt", "".join(lines))

    dataset = stillhouse.load(tmp_path)

    assert len(dataset.classes) == 26
    assert get_label_names(dataset) == ["Z", "A", "B"]
    assert np.array_equal(dataset["train"].images[..., 0], IMAGES)


def test_rewritten_emnist_csv_is_not_transposed_twice(tmp_path):
    rows = (",".join(map(str, [1, *image.T.ravel()])) for image in IMAGES)
    path = write_file(tmp_path / "emnist-digits-train.csv", "\n".join(rows))
    stillhouse.save(stillhouse.load(path), path, "csv", overwrite=True)

    dataset = stillhouse.load(path)

    assert np.array_equal(dataset["train"].images[..., 0], IMAGES)
