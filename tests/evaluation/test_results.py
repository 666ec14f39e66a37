from dataclasses import replace

import numpy as np
import pytest

from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.config.schema import ReportConfig
from stillhouse.evaluation.results import compute_run_results
from stillhouse.export.records import load_export_records

INT8_BYTES = 100  # the only size that fits `SIZE_BUDGET`
SIZE_BUDGET = ReportConfig(max_bytes=INT8_BYTES)


@pytest.fixture
def predictions(prepared_dataset):
    return {name: load_predictions(get_predictions_path(name)) for name in ("teacher", "conv")}


@pytest.fixture
def export_records(predictions):
    return {name: load_export_records(name) for name in predictions}


@pytest.fixture
def compute_results(prepared_dataset, predictions, export_records):
    def compute(config, group_size=1):
        group_keys = np.arange(200) // group_size
        return compute_run_results(
            prepared_dataset, predictions, export_records, group_keys, config
        )

    return compute


def edit_float32_record(records, role, **changes):
    records[role] = replace(records[role], float32=replace(records[role].float32, **changes))


def edit_int8_record(records, role, **changes):
    int8 = records[role].int8
    records[role] = replace(records[role], int8=replace(int8, file=replace(int8.file, **changes)))


def set_validation_errors(predictions, dataset, error_count):
    labels = dataset.get_labels("validation")
    predictions.validation_logits[:] = np.eye(len(dataset.classes))[labels]
    predictions.validation_logits[:error_count] *= -1


def list_failure_reasons(results, filename):
    (export,) = [file.export for file in results.files if file.export.filename == filename]
    return [failure.reason for failure in export.gate_failures]


@pytest.mark.parametrize(("group_size", "expected_outcome"), [(1, "hurt"), (30, "unclear")])
def test_errors_in_one_group_count_as_one_observation(
    predictions, compute_results, group_size, expected_outcome
):
    distilled = predictions["conv"][0]
    distilled.test_logits[:30] *= -1

    results = compute_results(ReportConfig(), group_size)

    assert results.gains["conv"].outcome == expected_outcome


@pytest.mark.parametrize(
    ("teacher_bytes", "teacher_error_count", "is_beaten"),
    [(999, 4, True), (1000, 4, False), (999, 5, False), (None, 4, False)],
)
def test_teacher_must_be_both_smaller_and_more_accurate_to_beat_a_model(
    prepared_dataset,
    predictions,
    export_records,
    compute_results,
    teacher_bytes,
    teacher_error_count,
    is_beaten,
):
    edit_float32_record(export_records["teacher"], "teacher", file_bytes=teacher_bytes)
    set_validation_errors(predictions["teacher"][0], prepared_dataset, teacher_error_count)
    edit_float32_record(export_records["conv"], "distilled", file_bytes=1000)
    set_validation_errors(predictions["conv"][0], prepared_dataset, 5)

    results = compute_results(ReportConfig())

    assert results.models[1].export.is_beaten_by_teacher == is_beaten


def test_int8_files_do_not_compete_without_a_size_budget(compute_results):
    results = compute_results(ReportConfig(max_multiply_adds=10**9))

    assert [file.export.is_eligible for file in results.files if file.export.is_int8] == [False] * 2


def test_int8_file_is_the_candidate_if_only_it_fits(export_records, compute_results):
    edit_int8_record(export_records["conv"], "control", file_bytes=INT8_BYTES)

    results = compute_results(SIZE_BUDGET)

    assert results.candidate_export.filename == "conv-control-int8.onnx"
    assert results.candidate_export.gate_failures == []


def test_int8_file_is_judged_on_its_own_logits(export_records, compute_results):
    edit_int8_record(export_records["conv"], "distilled", file_bytes=INT8_BYTES)
    export_records["conv"]["distilled"].int8.file.unshifted_logits.validation[:] *= -1

    results = compute_results(SIZE_BUDGET)

    assert "not_better_than_chance" in list_failure_reasons(results, "conv-int8.onnx")
    assert list_failure_reasons(results, "conv.onnx") == ["over_budget"]
