"""Directories and image files that are not classes or training images."""

import shutil
import zipfile

import numpy as np
import pytest
from support.factories import create_image_tree, encode_image, get_load_error, write_file

import stillhouse

PATHS = ["cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"]
MASK = encode_image(np.eye(4, dtype=np.uint8) * 255)


def load_assignments(root, **options):
    dataset = stillhouse.load(root, **options)
    return {
        path: (name, dataset.classes[label])
        for name, split in dataset.splits.items()
        for path, label in zip(split.files, split.labels, strict=True)
    }


@pytest.mark.parametrize(
    "paths",
    [
        ["seg_train/seg_train/a/1.png", "seg_train/seg_train/b/2.png", "seg_test/seg_test/a/3.png"],
        ["download/Training/a/1.png", "download/Training/b/2.png", "download/Testing/A/3.png"],
        ["a/train/1.png", "b/train/2.png", "a/test/3.png"],
        ["train/a/1.png", "train/b/2.png", "eval/a/3.png"],
    ],
)
def test_wrappers_and_splits_are_never_classes(tmp_path, paths):
    assignments = load_assignments(create_image_tree(tmp_path, *paths))
    assert [assignments[path] for path in paths] == [("train", "a"), ("train", "b"), ("test", "a")]


def test_split_in_a_directory_name_survives_a_pattern(tmp_path):
    create_image_tree(tmp_path, "batch/a_1.png", "batch/b_2.png", "final_test/a_3.png")
    assignments = load_assignments(tmp_path, pattern="^(.+)_")
    assert assignments["final_test/a_3.png"] == ("test", "a")


def test_unicode_forms_of_a_name_are_one_class(tmp_path):
    create_image_tree(tmp_path, "train/caf\u00e9/1.png", "train/b/2.png", "test/cafe\u0301/3.png")
    dataset = stillhouse.load(tmp_path)
    assert dataset.classes == ["b", "café"]


def test_test_split_without_any_training_class_is_refused(tmp_path):
    create_image_tree(tmp_path, "train/a/1.png", "train/b/2.png", "test/c/3.png", "test/d/4.png")
    error = get_load_error(tmp_path)
    assert error.reason == "class_mismatch"
    assert "test split" in str(error)


def test_zip_without_the_utf8_flag_keeps_its_class_names(tmp_path):
    create_image_tree(tmp_path, "1.png")
    path = tmp_path / "mac.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("cafXX/1.png", "b/2.png"):
            archive.write(tmp_path / "1.png", name)
    write_file(path, path.read_bytes().replace(b"cafXX", "café".encode()))
    dataset = stillhouse.load(path)
    assert dataset.classes == ["b", "café"]


@pytest.mark.parametrize(
    "mask_path", ["cat/a.gif", "cat/a_mask.png", "masks/a.png", "ground_truth/cat/a.png"]
)
def test_masks_are_excluded_and_reported(tmp_path, mask_path):
    create_image_tree(tmp_path, *PATHS)
    write_file(tmp_path / mask_path, MASK)
    dataset = stillhouse.load(tmp_path)
    assert list(dataset["train"].files) == PATHS
    assert any(mask_path in note for note in dataset.notes)


def test_photographs_in_a_directory_named_mask_are_a_class(tmp_path):
    create_image_tree(tmp_path, "mask/1.png", "mask/2.png", "no_mask/1.png", "no_mask/2.png")
    dataset = stillhouse.load(tmp_path)
    assert dataset.classes == ["mask", "no_mask"]


@pytest.mark.parametrize(
    "copies",
    [
        {"cat": "cat - Copy"},
        {"cat": "all", "dog": "all"},
        {"cat": "old/cat", "dog": "old/dog"},
        {"cat": "#recycle"},
    ],
)
def test_copies_in_sibling_directories_are_excluded(tmp_path, copies):
    create_image_tree(tmp_path, *PATHS)
    for original, copy in copies.items():
        shutil.copytree(tmp_path / original, tmp_path / copy, dirs_exist_ok=True)
    dataset = stillhouse.load(tmp_path)
    assert dataset.classes == ["cat", "dog"]
    assert list(dataset["train"].files) == PATHS


def test_identical_directories_without_a_clear_original_are_refused(tmp_path):
    create_image_tree(tmp_path, *PATHS)
    shutil.copytree(tmp_path / "cat", tmp_path / "kitten")
    error = get_load_error(tmp_path)
    assert error.reason == "duplicate_directory"
    assert "kitten" in str(error)


def test_parallel_trees_are_not_classes(tmp_path):
    create_image_tree(tmp_path, *(f"{top}/{path}" for top in ("color", "gray") for path in PATHS))
    error = get_load_error(tmp_path)
    assert error.reason == "duplicate_directory"
    assert "gray" in str(error)


def test_no_label_directory_is_unlabelled(tmp_path):
    dataset = stillhouse.load(create_image_tree(tmp_path, *PATHS, "no_label/e.png"))
    assert dataset.classes == ["cat", "dog"]
    assert len(dataset["unlabelled"]) == 1
