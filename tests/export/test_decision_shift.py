import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from stillhouse.config.schema import ReportConfig
from stillhouse.export.decision_shift import (
    LOGIT_MARGIN,
    add_logit_offsets,
    build_offset_vector,
    fit_logit_offsets,
    read_logit_offsets,
)
from stillhouse.models.onnx_runtime import OnnxModel
from stillhouse.tasks.export import run_export
from stillhouse.tasks.report import run_report
from stillhouse.tasks.student import run_student
from stillhouse.tasks.teacher import run_teacher
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.workspace import fingerprints

CLASSES = ["a", "b", "c"]
LABELS = np.arange(600) % 3
LOGITS = np.random.default_rng(0).normal(size=(600, 3)) + 1.5 * np.eye(3)[LABELS]


def count_true_positives(offsets, name):
    label = CLASSES.index(name)
    predicted_labels = (LOGITS + build_offset_vector(CLASSES, offsets)).argmax(axis=1)
    return (predicted_labels[label == LABELS] == label).sum()


def test_offset_is_the_smallest_that_meets_the_floor_on_new_images():
    offsets = fit_logit_offsets(LOGITS, LABELS, CLASSES, {"b": 0.95})

    assert list(offsets) == ["b"]
    assert count_true_positives(offsets, "b") >= 191  # 0.95 × (200 + 1), rounded up
    assert count_true_positives({"b": offsets["b"] - 2 * LOGIT_MARGIN}, "b") < 191


def test_floor_that_another_offset_would_break_is_kept():
    floors = {"a": 0.75, "b": 0.9}

    offsets = fit_logit_offsets(LOGITS, LABELS, CLASSES, floors)

    assert count_true_positives(offsets, "a") >= 151
    assert count_true_positives(offsets, "b") >= 181


@pytest.mark.parametrize("floors", [{"a": 0.5}, {"a": 0.99, "b": 0.99}], ids=["met", "conflicting"])
def test_floors_that_are_met_or_conflicting_give_no_offsets(floors):
    assert fit_logit_offsets(LOGITS, LABELS, CLASSES, floors) == {}


def test_tied_logits_are_shifted_apart():
    offsets = fit_logit_offsets(np.zeros((600, 3)), LABELS, CLASSES, {"c": 0.5})

    assert offsets == {"c": LOGIT_MARGIN}


@pytest.mark.parametrize("filename", ["conv.onnx", "conv-int8.onnx"])
def test_file_adds_its_offsets_and_records_them(prepared_dataset, filename):
    content = (paths.MODELS_DIRECTORY / filename).read_bytes()
    images = prepared_dataset["test"].images

    shifted = add_logit_offsets(content, prepared_dataset.classes, {"naïve": 2.5})

    differences = OnnxModel(shifted)(images) - OnnxModel(content)(images)
    np.testing.assert_allclose(differences, np.tile([0, 0, 2.5, 0], (200, 1)), atol=1e-4)
    assert read_logit_offsets(shifted) == {"naïve": 2.5}


def test_results_describe_files_that_meet_the_floor(prepared_dataset, small_config, monkeypatch):
    # Mislabelling 8 validation images as class 2 puts its recall below the floor.
    labels = prepared_dataset.samples.labels.copy()
    indices = prepared_dataset.get_indices("validation")
    labels[indices[labels[indices] == 3][:8]] = 2
    dataset = replace(prepared_dataset, samples=replace(prepared_dataset.samples, labels=labels))
    for stage in ("export", "report"):
        monkeypatch.setattr(f"stillhouse.tasks.{stage}.load_prepared_dataset", lambda _: dataset)
    report_config = ReportConfig(min_recall={"naïve": 0.88}, max_bytes=10**6)
    students = {"flat": small_config.students["flat"]}
    config = replace(small_config, students=students, report=report_config)

    run_export(config, "flat")
    run_report(config)

    table = pd.read_csv(paths.RESULTS_FILE).set_index("file")
    for filename in ("flat.onnx", "flat-int8.onnx"):
        model = OnnxModel(paths.MODELS_DIRECTORY / filename)
        is_correct = model(dataset["validation"].images).argmax(axis=1) == labels[indices]
        assert is_correct[labels[indices] == 2].mean() >= 0.88
        assert table.validation_errors[filename] == (~is_correct).sum()
        assert table.shifted[filename]
    assert "min_recall" in table.refused["teacher.onnx"]  # it was exported without the floor
    recalls = json.loads(paths.METRICS_FILE.read_text())["shift"]["validation_recall"]
    assert recalls["naïve"]["before"] < 0.88 <= recalls["naïve"]["after"]
    assert list(recalls) == dataset.classes


@pytest.mark.parametrize(
    ("run_stage", "arguments"), [(run_teacher, []), (run_student, ["conv"]), (run_export, ["conv"])]
)
def test_unknown_class_is_refused_before_any_work(
    prepared_dataset, small_config, run_stage, arguments
):
    config = replace(small_config, report=ReportConfig(min_recall={"defect": 0.9}))
    paths.MODELS_DIRECTORY.rename("earlier-models")

    with pytest.raises(StillhouseError, match="defect") as raised:
        run_stage(config, *arguments)

    assert raised.value.reason == "unknown_class"
    assert not paths.MODELS_DIRECTORY.exists()


def test_changing_a_floor_reruns_only_the_exports_and_the_report():
    pipeline = fingerprints.load_yaml(fingerprints.TEMPLATE_DIRECTORY / paths.PIPELINE_FILE)

    dependent_stages = [
        name
        for name, stage in fingerprints.get_stage_definitions(pipeline).items()
        if {"report", "report.min_recall"}.intersection(stage.get("params", ()))
    ]

    assert dependent_stages == ["export_teacher", "export", "report"]
