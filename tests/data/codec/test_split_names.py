"""Inferring a split from a filename or path."""

import pytest

from stillhouse.data.codec.split_names import infer_split


@pytest.mark.parametrize(
    ("name", "expected_split"),
    [
        ("eval-00000-of-00001.parquet", "test"),
        ("data/Evaluation/a.npz", "test"),
        ("val.npz", "validation"),
        ("train/no_label", "unlabelled"),
        ("medieval.npz", None),
    ],
)
def test_last_whole_word_alias_determines_the_split(name, expected_split):
    split = infer_split(name)

    assert split == expected_split
