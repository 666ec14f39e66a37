"""The names in stored files are a format, and must not follow renames in the code."""

import json

import numpy as np
import pytest

from stillhouse.artifacts.dataset import Split
from stillhouse.artifacts.predictions import ModelPredictions, load_predictions, save_predictions
from stillhouse.artifacts.prepared import (
    Caveat,
    PreparedDataset,
    load_prepared_dataset,
    save_prepared_dataset,
)
from stillhouse.artifacts.tensors import load_tensors

SAMPLE_NAMES = np.array(["a", "b"], dtype=object)
DATASET = PreparedDataset(
    classes=["cat", "dog"],
    samples=Split(
        images=np.arange(8, dtype=np.uint8).reshape(2, 2, 2, 1),
        labels=np.array([0, -1]),
        ids=SAMPLE_NAMES,
        digests=np.array([5, 6], np.uint64),
        files=SAMPLE_NAMES + ".png",
    ),
    split_ids=np.array([0, 3], np.int8),
    source_split_sizes={"train": 2},
    fit="resize",
    notes=["A note."],
    unreadable={"c.png": "truncated"},
    source_labels=np.array([0, 1]),
    duplicate_group_ids=np.array([7, 8]),
    perceptual_hashes=np.ones((2, 63), np.int8),
    is_small_grayscale=False,
    bit_depth=12,
    group_keys=np.array([9, 9], np.uint64),
    caveats=[Caveat("fixed_camera", "A finding.", "A remedy.")],
)
PREDICTIONS = ModelPredictions(
    role="teacher",
    seed=1,
    parameter_count=2,
    mac_count=3,
    validation_logits=np.array([[4.0]]),
    test_logits=np.array([[5.0]]),
    learning_curve=np.array([6.0]),
    unlabelled_holdout_logits=np.array([[7.0]]),
    temperature=8.0,
    out_of_fold_predictions=np.array([9]),
    label_error_scores=np.array([10.0]),
)


@pytest.fixture
def prepared_directory(tmp_path):
    save_prepared_dataset(DATASET, tmp_path / "prepared")
    return tmp_path / "prepared"


@pytest.fixture
def predictions_path(tmp_path):
    save_predictions(tmp_path / "scores.safetensors", [PREDICTIONS])
    return tmp_path / "scores.safetensors"


def test_prepared_dataset_file_names(prepared_directory):
    assert {path.name for path in prepared_directory.iterdir()} == {
        "about.json",
        "copies.npy",
        "digests.npy",
        "files.json",
        "groups.npy",
        "ids.json",
        "labels.npy",
        "pixels",
        "pixels.json",
        "roles.npy",
        "sketches.npy",
        "source_labels.npy",
    }


def test_prepared_dataset_metadata(prepared_directory):
    metadata = json.loads((prepared_directory / "about.json").read_text())

    assert metadata == {
        "version": 3,
        "fingerprint": "b8523861526e22b853ce96432f80002f7b721b36b560f385adc5ee4dbdd6d610",
        "classes": ["cat", "dog"],
        "source_splits": {"train": 2},
        "fit": "resize",
        "notes": ["A note."],
        "unreadable": {"c.png": "truncated"},
        "small": False,
        "depth": 12,
        "caveats": [{"kind": "fixed_camera", "message": "A finding.", "remedy": "A remedy."}],
    }


def test_prepared_dataset_round_trip(prepared_directory):
    dataset = load_prepared_dataset(prepared_directory)

    np.testing.assert_equal(vars(dataset.samples), vars(DATASET.samples))
    for name in vars(DATASET).keys() - {"samples", "fingerprint"}:
        np.testing.assert_equal(getattr(dataset, name), getattr(DATASET, name), err_msg=name)


def test_predictions_keys(predictions_path):
    arrays, metadata = load_tensors(predictions_path, "scores")

    assert {name: array.item() for name, array in arrays.items()} == {
        "0.validation": 4,
        "0.test": 5,
        "0.curve": 6,
        "0.probes": 7,
        "0.answers": 9,
        "0.doubts": 10,
    }
    assert metadata["rows"] == [
        {"role": "teacher", "seed": 1, "parameters": 2, "multiply_adds": 3, "temperature": 8}
    ]


def test_predictions_round_trip(predictions_path):
    (predictions,) = load_predictions(predictions_path)

    np.testing.assert_equal(vars(predictions), vars(PREDICTIONS))
