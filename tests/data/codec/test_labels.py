"""Resolving stored labels to class indices."""

from pathlib import Path

import numpy as np
import pytest

from stillhouse.data.codec.labels import resolve_labels
from stillhouse.data.codec.records import RecordBatch


@pytest.mark.parametrize(
    ("labels", "expected_classes", "expected_labels"),
    [
        (["100", "5", "20"], ["5", "20", "100"], [2, 0, 1]),
        (["1,000", "1"], ["1", "1,000"], [1, 0]),
        ([2, 0], ["0", "1", "2"], [2, 0]),
    ],
)
def test_strings_are_class_names_and_integers_are_indices(
    labels, expected_classes, expected_labels
):
    batch = RecordBatch(Path("a.npz"), "train", [b""] * len(labels), np.array(labels))

    class_names, [resolved_batch] = resolve_labels([batch])

    assert class_names == expected_classes
    assert resolved_batch.labels.tolist() == expected_labels
