"""`stillhouse inspect`."""

import json

import numpy as np
import pytest
from PIL import Image
from support.factories import make_random_images

from stillhouse.cli.inspect import inspect
from stillhouse.config.data import ReadOptions
from stillhouse.data.example_grid import MAX_EXAMPLE_CLASSES, MAX_TILE_SIDE
from stillhouse.data.source_summary import summarize_source

IMAGES = make_random_images(3, 5, 6, 3)


@pytest.fixture
def source(tmp_path):
    """A dataset in which image 0 is in train twice, and image 1 is in both train and test."""
    path = tmp_path / "dataset.npz"
    np.savez(path, x_train=IMAGES[[0, 0, 1]], y_train=[0, 0, 1], x_test=IMAGES[1:], y_test=[1, 1])
    return str(path)


def test_json_output_counts_classes_and_duplicates(source, capsys):
    inspect(source, as_json=True)

    summary = json.loads(capsys.readouterr().out)
    assert summary["format"] == "npz"
    assert summary["duplicates_across_splits"] == {"train/test": 1}
    assert summary["splits"]["train"]["duplicates"] == 1
    assert summary["splits"]["test"]["class_counts"] == {"0": 0, "1": 2}


def test_text_output_reports_duplicates_across_splits(source, capsys):
    inspect(source)

    assert "1 test image is also in train" in capsys.readouterr().out


@pytest.fixture
def photo_source(tmp_path):
    """Distinct 300×400 photographs, of which test/a/copy.jpg is train/a/0.jpg at half size."""
    rng = np.random.default_rng(0)
    for name in ("train/a/0", "train/a/1", "train/b/2", "test/a/3", "test/b/4"):
        path = tmp_path / f"photos/{name}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((400, 300)).save(path)
    with Image.open(tmp_path / "photos/train/a/0.jpg") as original:
        original.reduce(2).save(tmp_path / "photos/test/a/copy.jpg")
    return str(tmp_path / "photos")


def test_shapes_are_those_of_the_source(photo_source):
    splits = summarize_source(photo_source, ReadOptions()).content["splits"]

    assert splits["train"]["shape"] == splits["train"]["smallest_shape"] == [300, 400, 3]
    assert splits["test"]["shape"] == splits["test"]["largest_shape"] == [300, 400, 3]
    assert splits["test"]["images_with_shape"] == 2
    assert splits["test"]["smallest_shape"] == [150, 200, 3]


def test_near_duplicates_across_splits_are_counted_and_named(photo_source, capsys):
    inspect(photo_source)

    output = capsys.readouterr().out
    assert "1 test image has a near-duplicate in train" in output
    assert "test/a/copy.jpg ~ train/a/0.jpg" in output


def test_identical_image_is_not_also_a_near_duplicate(source):
    summary = summarize_source(source, ReadOptions()).content

    assert summary["near_duplicates_across_splits"] == {"train/test": 0}


def test_examples_of_photographs_are_large_and_uncropped(photo_source):
    examples = summarize_source(photo_source, ReadOptions(), collect_examples=True).examples

    assert [example.name for example in examples["b"]] == ["train/b/2.jpg", "test/b/4.jpg"]
    assert examples["b"][0].tile.size == (MAX_TILE_SIDE, MAX_TILE_SIDE * 3 // 4)


def test_small_examples_are_magnified_without_interpolation(source):
    examples = summarize_source(source, ReadOptions(), collect_examples=True).examples

    expected = IMAGES[1].repeat(19, axis=0).repeat(19, axis=1)
    assert list(examples) == ["0", "1"]
    assert np.array_equal(examples["1"][0].tile, expected)


def test_examples_are_limited_to_the_first_classes(tmp_path):
    np.savez(tmp_path / "many.npz", x=make_random_images(30, 4, 4, 1), y=np.arange(30))

    summary = summarize_source(str(tmp_path / "many.npz"), ReadOptions(), collect_examples=True)

    assert list(summary.examples) == [str(label) for label in range(MAX_EXAMPLE_CLASSES)]


def test_grid_of_unlabelled_images_is_saved(tmp_path):
    np.savez(tmp_path / "unlabelled.npz", x=make_random_images(20, 28, 28, 1))

    inspect(str(tmp_path / "unlabelled.npz"), grid=tmp_path / "grid.png")

    with Image.open(tmp_path / "grid.png") as grid:
        assert grid.width > 8 * 112
        assert grid.height > 3 * 112
