"""Loading image directories, and fitting their images to one shape."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.factories import (
    create_image_tree,
    encode_image,
    get_label_names,
    get_load_error,
    make_dataset,
    make_random_images,
    write_file,
)

import stillhouse

UNREADABLE_FILES = [
    "a/truncated.jpg",
    "a/truncated.png",
    "b/empty.png",
    "b/link.png",
    "b/phone.heic",
]


@pytest.mark.parametrize(
    ("file_stems", "expected_classes", "expected_sizes"),
    [
        ("a/1 b/1 b/deep/2", "a b", {"train": 3}),
        ("1 2", "", {"unlabelled": 2}),
        ("a/1 b/1 not_labeled/1 Unlabeled/x/2", "a b", {"train": 2, "unlabelled": 2}),
        (
            "x/y/Training/a/1 x/y/val/b/1 x/y/test/1",
            "a b",
            {"train": 1, "validation": 1, "unlabelled": 1},
        ),
        ("train/a/1 train/unlabelled/1", "a", {"train": 1, "unlabelled": 1}),
        ("seg_train/seg_train/a/1 seg_test/seg_test/b/1", "a b", {"train": 1, "test": 1}),
        ("bus/1 train/1 test_tube/1", "bus test_tube train", {"train": 3}),
        ("valid/1 invalid/1", "invalid valid", {"train": 2}),
        ("test/bus/1 test/train/1", "bus train", {"test": 2}),
    ],
)
def test_directory_names_determine_classes_and_splits(
    tmp_path, file_stems, expected_classes, expected_sizes
):
    create_image_tree(tmp_path, *(f"{stem}.png" for stem in file_stems.split()))

    dataset = stillhouse.load(tmp_path)

    assert dataset.classes == expected_classes.split()
    assert {name: len(split) for name, split in dataset.splits.items()} == expected_sizes


def test_directory_that_is_neither_split_nor_class_is_rejected(tmp_path):
    create_image_tree(tmp_path, "train/a/1.png", "extra/a/1.png")

    error = get_load_error(tmp_path)

    assert error.reason == "stray_directory"
    assert "extra" in str(error)


def test_every_image_is_loaded_with_a_unique_id(tmp_path):
    create_image_tree(tmp_path, "a/x.png", "a/x.PNG", "a/no-suffix", "b/x.png")
    write_file(tmp_path / "a/notes.txt", "not an image")

    dataset = stillhouse.load(tmp_path)

    assert list(dataset["train"].ids) == ["a/no-suffix", "a/x", "a/x-2", "b/x"]


def test_symlinks_are_followed_and_cycles_and_fifos_are_skipped(tmp_path):
    create_image_tree(tmp_path, "store/1.png", "data/a/1.png")
    (tmp_path / "data/a/2.png").symlink_to(tmp_path / "store/1.png")
    (tmp_path / "data/b").symlink_to(tmp_path / "store")
    (tmp_path / "data/a/cycle").symlink_to(tmp_path / "data")
    os.mkfifo(tmp_path / "data/a/fifo.png")

    dataset = stillhouse.load(tmp_path / "data")

    assert list(dataset["train"].ids) == ["a/1", "a/2", "b/1"]


@pytest.fixture
def export_directory(tmp_path):
    dataset = make_dataset(["z/z", "a"], (4, 4, 1), train=2, test=2)
    stillhouse.save(dataset, tmp_path, "imagefolder")
    return tmp_path


def test_one_split_of_an_export_keeps_its_class_names(export_directory):
    dataset = stillhouse.load(export_directory / "test")

    assert get_label_names(dataset) == ["z/z", "a"]


def test_edits_to_an_export_are_loaded(export_directory):
    shutil.move(export_directory / "train/0_z_z/train-0.png", export_directory / "train/1_a")
    create_image_tree(export_directory, "train/new/1.png")

    dataset = stillhouse.load(export_directory)

    assert sorted(get_label_names(dataset)) == ["a", "a", "new"]


@pytest.fixture
def partly_unreadable_directory(tmp_path):
    create_image_tree(tmp_path, "a/valid.png", "b/valid.png")
    write_file(tmp_path / "a/truncated.jpg", encode_image(make_random_images(64, 64), "JPEG")[:900])
    write_file(tmp_path / "a/truncated.png", encode_image(make_random_images(4, 4))[:-20])
    write_file(tmp_path / "b/empty.png", b"")
    write_file(tmp_path / "b/phone.heic", b"\0\0\0\x18ftypheic")
    (tmp_path / "b/link.png").symlink_to(tmp_path / "missing")
    return tmp_path


def test_error_names_every_unreadable_image(partly_unreadable_directory):
    error = get_load_error(partly_unreadable_directory)

    assert error.reason == "unreadable_images"
    assert all(name in str(error) for name in UNREADABLE_FILES)


def test_unreadable_images_are_listed_when_skipped(partly_unreadable_directory):
    dataset = stillhouse.load(partly_unreadable_directory, unreadable="skip")

    assert list(dataset.unreadable) == UNREADABLE_FILES
    assert list(dataset["train"].ids) == ["a/valid", "b/valid"]
    assert get_label_names(dataset) == ["a", "b"]


@pytest.mark.parametrize("fit", ["crop", "resize"])
@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB")])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_fitting_matches_pillow_for_files_and_arrays(tmp_path, fit, channels, mode, image_format):
    content = encode_image(make_random_images(150, 210, 3), image_format)
    image_path = write_file(tmp_path / f"photo.{image_format}", content)
    np.savez(tmp_path / "a.npz", x=np.asarray(Image.open(image_path))[None])
    resample = ImageOps.fit if fit == "crop" else Image.Image.resize
    expected = resample(Image.open(image_path).convert(mode), (12, 20), Image.Resampling.BILINEAR)

    for source in (image_path, tmp_path / "a.npz"):
        dataset = stillhouse.load(source, size=(20, 12), fit=fit, channels=channels)

        assert np.array_equal(dataset["unlabelled"].images, [np.atleast_3d(expected)])


@pytest.mark.parametrize(
    ("shapes", "expected_shape"),
    [
        ([(64, 20), (64, 20)], (64, 20, 1)),
        ([(65, 20), (65, 20)], (32, 32, 1)),
        ([(8, 8), (8, 8, 3), (8, 8)], (8, 8, 3)),
        ([(8, 8), (8, 8, 3), (9, 8), (8, 8)], (32, 32, 3)),
    ],
)
@pytest.mark.parametrize("split_names", [["train"] * 4, ["train", "val", "test", "test"]])
def test_auto_size_matches_the_explicit_shape(tmp_path, shapes, expected_shape, split_names):
    for index, shape in enumerate(shapes):
        path = tmp_path / split_names[index] / f"a/{index}.png"
        write_file(path, encode_image(make_random_images(*shape)))

    auto_sized = stillhouse.load(tmp_path, size="auto")
    expected = stillhouse.load(tmp_path, size=expected_shape[:2], channels=expected_shape[2])

    for name, split in auto_sized.splits.items():
        assert split.images.shape[1:] == expected_shape
        assert np.array_equal(split.images, expected[name].images)


def test_mixed_sizes_error_names_both_images_and_the_option(tmp_path):
    create_image_tree(tmp_path, "a/1.png")
    write_file(tmp_path / "b/2.png", encode_image(make_random_images(5, 6)))

    error = get_load_error(tmp_path)

    assert error.reason == "mixed_image_sizes"
    assert "a/1.png is 4×4 and b/2.png is 5×6" in str(error)
    assert "--size" in str(error)


def test_digests_depend_only_on_the_original_pixels_and_shape(tmp_path):
    pixels = make_random_images(4, 6)
    write_file(tmp_path / "files/1.png", encode_image(pixels))
    write_file(tmp_path / "files/2.bmp", encode_image(pixels, "BMP"))
    write_file(tmp_path / "files/3.png", encode_image(pixels.reshape(6, 4)))
    np.savez(tmp_path / "a.npz", x=pixels[None])

    from_files = stillhouse.load(tmp_path / "files", size=2, channels=3, digests=True)
    from_array = stillhouse.load(tmp_path / "a.npz", digests=True)

    [array_digest] = from_array["unlabelled"].digests
    assert (from_files["unlabelled"].digests == array_digest).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("option", "value"), [("size", 0), ("size", "big"), ("fit", "pad"), ("channels", 2)]
)
def test_invalid_option_is_named(tmp_path, option, value):
    create_image_tree(tmp_path, "1.png")

    error = get_load_error(tmp_path, **{option: value})

    assert error.reason == "invalid_argument"
    assert str(error).startswith(option)
