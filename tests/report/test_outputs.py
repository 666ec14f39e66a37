"""The files that the report stage and the soft-label export write."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from stillhouse.artifacts.predictions import get_export_record_path, get_predictions_path
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.evaluation.error_analysis import compute_probabilities
from stillhouse.report import summary
from stillhouse.tasks.report import delete_removed_student_outputs, run_report
from stillhouse.tasks.soft_npz import run_soft_npz
from stillhouse.utils import paths

pytestmark = pytest.mark.usefixtures("prepared_dataset")


@pytest.fixture
def results_table(prepared_dataset):
    return pd.read_csv(paths.RESULTS_FILE)


@pytest.fixture
def metrics(prepared_dataset):
    return json.loads(paths.METRICS_FILE.read_text())


@pytest.fixture
def page_html(prepared_dataset):
    return paths.REPORT_FILE.read_text(encoding="utf-8")


def test_results_table_has_a_row_per_model_and_seed(results_table):
    assert [f"{row.model} {row.role} {row.seed}" for row in results_table.itertuples()] == [
        "teacher teacher 0",
        "flat distilled 3",
        "flat distilled 1",
        "flat control 3",
        "flat control 1",
        "conv distilled 0",
        "conv control 0",
    ]


def test_results_table_has_the_documented_columns(results_table):
    assert ",".join(results_table) == (
        "model,role,seed,parameters,test_errors,test_accuracy,validation_errors,"
        "validation_accuracy,worst_class,worst_recall,teacher_agreement,multiply_adds,"
        "balanced_validation_accuracy,faults,faults_error,onnx_bytes,int8_kind,int8_bytes,"
        "int8_agreement,int8_test_errors,file,competes,refused,int8_test_accuracy,recommended,"
        "beaten_by_teacher,shifted"
    )


def test_results_table_has_each_models_size_and_cost(results_table):
    flat = results_table.iloc[1]

    assert flat.parameters == 360 * 16 + 16 + 16 * 4 + 4
    assert flat.multiply_adds == 360 * 16 + 16 * 4
    assert flat.onnx_bytes == Path("models/flat.onnx").stat().st_size
    assert flat.onnx_bytes > 2 * flat.int8_bytes


def test_results_table_accuracies_match_the_error_counts(results_table):
    assert np.allclose(results_table.test_accuracy, 1 - results_table.test_errors / 200)
    assert results_table.int8_test_accuracy.min() > 0.9


def test_results_table_and_metrics_recommend_the_same_single_file(results_table, metrics):
    assert results_table.file[results_table.recommended].tolist() == [
        metrics["recommended"]["file"]
    ]


def test_metrics_have_the_documented_keys(metrics):
    assert list(metrics) == [
        "test_accuracy",
        "test_errors",
        "validation_errors",
        "gain",
        "test_images",
        "recommended",
    ]
    assert list(metrics["gain"]["flat"]) == ["errors", "low", "high", "verdict"]
    assert list(metrics["recommended"]) == [
        "file",
        "validation_accuracy",
        "worst_class",
        "worst_recall",
        "unmeasured_classes",
    ]


def test_page_escapes_class_names(page_html):
    assert "<script" not in page_html
    assert "&lt;script&gt;" in page_html
    assert "naïve" in page_html


def test_page_is_self_contained(page_html):
    assert "href=" not in page_html
    assert "url(" not in page_html
    assert page_html.count('src="') == page_html.count('src="data:image/png') > 2


def test_page_states_each_students_seed_count(page_html):
    assert page_html.count("With one seed") == 1
    assert page_html.count("The mean of 2 seeds") == 1


def test_page_lists_dataset_notes_and_unreadable_files(page_html):
    assert "A note." in page_html
    assert "x.png" in page_html


def test_page_header_names_the_candidate_and_points_to_the_release(page_html, metrics):
    header, _, _ = page_html.partition("</header>")

    assert f"models/{metrics['recommended']['file']}" in header
    assert "stillhouse release" in header


def test_terminal_summary_ends_with_the_report_path():
    text = summary.format_terminal_summary()

    assert "flat" in text
    assert text.endswith("report.html")


def test_terminal_summary_prefers_the_release_page():
    paths.RELEASE_PAGE_FILE.touch()

    assert summary.format_terminal_summary().endswith("release.html")


def test_summary_accuracy_matches_the_results_table(results_table):
    expected_accuracy = results_table.set_index("file").test_accuracy["flat-control.onnx"]

    _, flat_row, _ = summary.load_summary_rows()

    assert flat_row[summary.HEADINGS.index("Control")] == f"{expected_accuracy:.1%}"


def test_removed_students_models_are_deleted_unless_edited(small_config):
    Path("models/flat-int8.onnx").write_text("Edited by its user.")

    delete_removed_student_outputs(replace(small_config, students={}))

    assert [path.name for path in paths.MODELS_DIRECTORY.glob("flat*")] == ["flat-int8.onnx"]


@pytest.mark.parametrize("kept_names", [["conv"], []])
def test_removed_students_are_absent_from_the_results(small_config, kept_names):
    students = {name: small_config.students[name] for name in kept_names}
    config = replace(small_config, students=students)

    delete_removed_student_outputs(config)
    run_report(config)

    assert set(pd.read_csv(paths.RESULTS_FILE).model) == {"teacher", *kept_names}
    assert not list(paths.MODELS_DIRECTORY.glob("flat*"))
    assert not get_predictions_path("flat").exists()
    assert "flat" not in summary.format_markdown_summary()


def test_teacher_without_an_onnx_file_is_never_recommended(small_config):
    get_export_record_path("teacher").write_text('{"teacher": {}}')

    run_report(replace(small_config, students={}))

    metrics = json.loads(paths.METRICS_FILE.read_text())
    assert metrics["recommended"]["file"] is None
    assert metrics["refused"]["reason_codes"] == ["no_onnx_file"]


def test_image_table_lists_every_image_by_descending_doubt():
    table = pd.read_csv(paths.IMAGES_FILE)

    assert list(table) == ["file", "split", "label", "answer", "doubt", "copies"]
    assert len(table) == 1000
    assert table.doubt.is_monotonic_decreasing


def test_image_table_escapes_spreadsheet_formulas():
    table = pd.read_csv(paths.IMAGES_FILE)

    assert "'=1+1" in set(table.label)


@pytest.mark.parametrize("temperature", ["3.0", "3"])
def test_soft_npz_has_soft_labels_for_every_image(prepared_dataset, small_config, temperature):
    logits = load_soft_labels(paths.SOFT_LABELS_FILE, prepared_dataset).arrays["plain"]

    run_soft_npz(small_config, temperature)

    with np.load(f"data/stripes_soft_{temperature}.npz") as arrays:
        soft_labels = arrays["train_y_soft"]
        labels = arrays["train_y"][:, 0]
    np.testing.assert_array_equal(soft_labels, compute_probabilities(logits, 3))
    assert len(soft_labels) == 1000
    assert (soft_labels.argmax(1) == labels).mean() > 0.9
