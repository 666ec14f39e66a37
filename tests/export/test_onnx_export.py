"""Models that exceed protobuf's size limit, which the tests lower to 0."""

from dataclasses import replace
from pathlib import Path

import pytest

from stillhouse.config.schema import ReportConfig
from stillhouse.export import onnx_export
from stillhouse.export.placeholders import build_oversize_placeholder
from stillhouse.models.onnx_runtime import OnnxModel
from stillhouse.release.promotion import promote_candidate
from stillhouse.release.registry import MODEL_FILE
from stillhouse.tasks.export import run_export
from stillhouse.tasks.report import run_report
from stillhouse.utils.errors import StillhouseError

TEACHER_ONNX_PATH = Path("models/teacher.onnx")


@pytest.fixture
def oversize_models(prepared_dataset, monkeypatch):
    monkeypatch.setattr(onnx_export, "MAX_WEIGHT_BYTES", 0)


def test_oversize_teacher_gets_a_placeholder(oversize_models, small_config):
    run_export(small_config, "teacher")

    assert TEACHER_ONNX_PATH.read_bytes() == build_oversize_placeholder()


def test_oversize_teacher_does_not_block_the_release(oversize_models, small_config):
    # With a budget, the teacher is eligible for release.
    config = replace(small_config, report=ReportConfig(max_multiply_adds=10**12))

    run_export(config, "teacher")
    run_report(config)
    promote_candidate(config)

    assert OnnxModel(MODEL_FILE).classes


def test_size_error_of_the_exporter_also_gives_a_placeholder(
    prepared_dataset, small_config, monkeypatch
):
    def raise_size_error(*args, **kwargs):
        raise RuntimeError("The serialized model is larger than the 2GiB limit imposed by protobuf")

    monkeypatch.setattr("torch.onnx.export", raise_size_error)

    run_export(small_config, "teacher")

    assert TEACHER_ONNX_PATH.read_bytes() == build_oversize_placeholder()


def test_oversize_student_is_rejected(oversize_models, small_config):
    with pytest.raises(StillhouseError, match=r"models/flat\.safetensors") as raised:
        run_export(small_config, "flat")

    assert raised.value.reason == "onnx_too_large"
