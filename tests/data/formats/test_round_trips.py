"""Saving and then loading preserves a dataset, in any format and any pair of formats."""

import itertools
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.factories import SINGLE_FILE_SUFFIXES, make_dataset, make_random_images

import stillhouse
from stillhouse import Dataset, Split
from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.data.formats.registry import FORMATS

FORMATS_WITH_IDS = {"npz", "imagefolder", "tfrecord", "parquet"}
FORMATS_WITH_SOFT_LABELS = {"npz", "tfrecord", "parquet"}
EDGE_CASE_NAMES = [
    *["../up", "/", ".hidden", "unlabelled", "train", "CON"],
    *["a", "A", "10", "2", "=1+1", "é"],
]
NAME_STRATEGY = st.sampled_from(EDGE_CASE_NAMES) | st.text(
    st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=6
)


@st.composite
def draw_dataset(draw):
    class_names = draw(st.lists(NAME_STRATEGY, min_size=1, max_size=12, unique=True))
    height = draw(st.integers(1, 5))
    width = draw(st.integers(1, 5))
    channels = draw(st.sampled_from([1, 3]))
    split_names = draw(st.sets(st.sampled_from(SPLIT_NAMES), min_size=1))
    splits = {}
    for split_name in sorted(split_names, key=SPLIT_NAMES.index):
        ids = draw(st.lists(NAME_STRATEGY, min_size=1, max_size=5, unique=True))
        rng = np.random.default_rng(draw(st.integers(0, 999)))
        low, high = draw(st.sampled_from([(0, 256), (0, 2), (200, 256)]))
        images = rng.integers(low, high, (len(ids), height, width, channels), dtype=np.uint8)
        labels = soft_labels = None
        if split_name != "unlabelled":
            labels = rng.integers(0, len(class_names), len(ids))
        if draw(st.booleans()):
            soft_labels = rng.random((len(ids), len(class_names)), np.float32)
        splits[split_name] = Split(images, labels, np.array(ids, dtype=object), soft_labels)
    return Dataset(class_names, splits)


def assert_datasets_equal(actual, expected, *format_names):
    """Compare the classes, and every column that all of `format_names` can store."""
    assert actual.classes == expected.classes
    assert list(actual.splits) == list(expected.splits)
    columns = ["images", "labels"]
    if FORMATS_WITH_IDS.issuperset(format_names):
        columns.append("ids")
    if FORMATS_WITH_SOFT_LABELS.issuperset(format_names):
        columns.append("soft_labels")
    for name, expected_split in expected.splits.items():
        actual_split = actual[name]
        assert len(set(actual_split.ids)) == len(expected_split)
        assert actual_split.images.flags.writeable
        assert actual_split.images.flags.c_contiguous
        for column in columns:
            np.testing.assert_array_equal(
                getattr(actual_split, column), getattr(expected_split, column), strict=True
            )


def save_and_load(dataset, path, format_name):
    stillhouse.save(dataset, path, format_name)
    loaded = stillhouse.load(path)
    assert loaded.format == format_name
    return loaded


def read_all_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("first_format", "second_format"), list(itertools.product(FORMATS, repeat=2))
)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(dataset=draw_dataset())
def test_conversion_through_any_two_formats_preserves_the_dataset(
    tmp_path_factory, first_format, second_format, dataset
):
    directory = tmp_path_factory.mktemp("pair")

    intermediate = save_and_load(dataset, directory / "a", first_format)
    loaded = save_and_load(intermediate, directory / "b", second_format)

    assert_datasets_equal(loaded, dataset, first_format, second_format)


@pytest.mark.parametrize("format_name", sorted(SINGLE_FILE_SUFFIXES.keys() - {"csv"}))
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(dataset=draw_dataset())
def test_single_file_holds_the_whole_dataset(tmp_path_factory, format_name, dataset):
    path = tmp_path_factory.mktemp("file") / f"test{SINGLE_FILE_SUFFIXES[format_name]}"

    loaded = save_and_load(dataset, path, format_name)

    assert_datasets_equal(loaded, dataset, format_name)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("split_sizes", [{"train": 6}, {"test": 4}, {"train": 4, "unlabelled": 2}])
def test_single_csv_file_preserves_splits_and_escaped_class_names(tmp_path, split_sizes):
    dataset = make_dataset(["=cmd()", 'z, "y"', "'a", "7"], (2, 3, 3), **split_sizes)

    loaded = save_and_load(dataset, tmp_path / "all.csv", "csv")

    assert_datasets_equal(loaded, dataset, "csv")
    assert ",'=cmd()" in (tmp_path / "all.csv").read_text()


@pytest.mark.parametrize("format_name", FORMATS)
def test_more_than_256_classes_round_trip(tmp_path, format_name):
    dataset = make_dataset(300, (2, 2, 1), train=300)

    loaded = save_and_load(dataset, tmp_path / "out", format_name)

    assert_datasets_equal(loaded, dataset, format_name)


@pytest.mark.parametrize("format_name", FORMATS)
def test_dataset_without_classes_round_trips(tmp_path, format_name):
    dataset = make_dataset([], (3, 3, 1), unlabelled=3)

    loaded = save_and_load(dataset, tmp_path / "out", format_name)

    assert_datasets_equal(loaded, dataset, format_name)


@pytest.mark.parametrize("format_name", ["tfrecord", "parquet", "npz", "csv"])
def test_dataset_larger_than_one_shard_or_block_round_trips(tmp_path, format_name):
    dataset = make_dataset(3, (32, 32, 3), train=2200)

    loaded = save_and_load(dataset, tmp_path / "out", format_name)

    assert_datasets_equal(loaded, dataset, format_name)


def test_npz_manifest_larger_than_a_zip_comment_round_trips(tmp_path):
    dataset = make_dataset([f"{label} {'x' * 100}" for label in range(700)], (2, 2, 1), train=3)

    loaded = save_and_load(dataset, tmp_path / "a.npz", "npz")

    assert_datasets_equal(loaded, dataset, "npz")


@pytest.mark.parametrize("format_name", FORMATS)
def test_saved_bytes_do_not_depend_on_the_time(tmp_path, monkeypatch, format_name):
    dataset = make_dataset()
    soft_labels = make_random_images(24, 10) / np.float32(255)
    dataset.splits["train"] = replace(dataset["train"], soft_labels=soft_labels)

    stillhouse.save(dataset, tmp_path / "a", format_name)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    stillhouse.save(dataset, tmp_path / "b", format_name)

    assert read_all_files(tmp_path / "b") == read_all_files(tmp_path / "a")
