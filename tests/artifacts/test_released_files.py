"""The files that each earlier release stored can still be read."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support.synthetic import STUDENT_CONFIG, compute_accuracy

import stillhouse
from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.artifacts.tensors import FORMAT_VERSIONS
from stillhouse.config.loading import load_config
from stillhouse.data.sources.descriptor import load_source_spec
from stillhouse.data.sources.snapshot import load_fetch_records
from stillhouse.models.classifier import Classifier
from stillhouse.release import registry
from stillhouse.release.promotion import pin_model
from stillhouse.training.students import train_student
from stillhouse.utils import paths

pytestmark = [
    pytest.mark.usefixtures("legacy_workspace"),
    pytest.mark.parametrize("legacy_workspace", ["0.1.0", "0.2.0", "0.3.0"], indirect=True),
]

CLASSES = ["bottom", "top"]


def test_prepared_dataset_matches_the_source():
    source = stillhouse.load("bars.npz")["train"]

    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)

    assert dataset.classes == CLASSES
    assert dataset.samples.ids.tolist() == source.ids.tolist()
    np.testing.assert_array_equal(dataset.samples.images[:], source.images)
    np.testing.assert_array_equal(dataset.samples.labels, source.labels)


def test_exports_match_the_source():
    source = stillhouse.load("bars.npz")["train"]

    soft_export = stillhouse.load("data/bars_soft_3.0.npz")["train"]
    idx_export = stillhouse.load("data/export/idx")

    np.testing.assert_array_equal(soft_export.images, source.images)
    assert soft_export.soft_labels.shape == (60, 2)
    assert idx_export.classes == CLASSES


@pytest.mark.parametrize("name", ["teacher", "tiny-mlp"])
def test_model_reproduces_its_stored_predictions(name, cpu_context):
    model = Classifier.load(paths.MODELS_DIRECTORY / f"{name}.safetensors")
    stored = load_predictions(get_predictions_path(name))[0]
    images = torch.tensor(load_prepared_dataset(paths.PREPARED_DIRECTORY)["test"].images)

    logits = model.build_predictor(cpu_context)(images)

    np.testing.assert_allclose(logits, stored.test_logits, atol=1e-4)
    assert model.count_parameters() == stored.parameter_count
    assert model.count_macs() == stored.mac_count


def test_student_can_be_trained_on_the_soft_label_store(cpu_context):
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    store = load_soft_labels(paths.SOFT_LABELS_FILE, dataset)
    config = replace(STUDENT_CONFIG, hard_weight=0)

    (_, predictions), _ = train_student("student", config, dataset, store, cpu_context)

    assert compute_accuracy(predictions.test_logits, dataset) == 1


def test_released_model_reproduces_its_predictions():
    expected = pd.read_csv("answers.csv")

    predictions = stillhouse.predict("release/model.onnx", "bars.npz")

    ids, labels, confidences = zip(*predictions, strict=True)
    assert list(ids) == list(expected["id"])
    assert list(labels) == list(expected["class"])
    np.testing.assert_allclose(confidences, expected["confidence"], atol=1e-4)


def test_release_history_can_be_extended():
    previous_length = len(registry.load_history()) if registry.HISTORY_FILE.exists() else 0

    record = pin_model(registry.MODEL_FILE, load_config())

    assert record.test_accuracy == 1
    assert len(registry.load_history()) == previous_length + 1


def test_descriptor_is_readable():
    spec = load_source_spec(Path("sources/mnist.yaml"))

    assert len(spec.files) == 4


def test_fetch_index_is_readable():
    records = load_fetch_records()

    assert list(records["source"].files) == ["bars.npz"]


def test_format_version_is_checked_per_artifact_kind(monkeypatch):
    monkeypatch.setitem(FORMAT_VERSIONS, "scores", 0)

    Classifier.load(paths.TEACHER_FILE)  # another kind, so it still loads
    with pytest.raises(stillhouse.StillhouseError, match=r"teacher\.safetensors") as exc_info:
        load_predictions(get_predictions_path("teacher"))

    assert exc_info.value.reason == "unsupported_version"
