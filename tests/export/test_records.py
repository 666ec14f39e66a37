import json

import pytest

from stillhouse.artifacts.predictions import get_export_logits_path, get_export_record_path
from stillhouse.artifacts.tensors import load_tensors
from stillhouse.export.records import load_export_records


def test_stored_keys(prepared_dataset):
    record = json.loads(get_export_record_path("conv").read_text())
    arrays, _ = load_tensors(get_export_logits_path("conv"), "export logits")

    assert list(record) == ["version", "distilled", "control", "files"]
    assert " ".join(record["control"]) == (
        "onnx_bytes onnx_logit_offsets int8_bytes "
        "int8_logit_offsets int8_kind int8_agreement int8_test_errors"
    )
    assert set(arrays) == {
        f"{role}.int8.{split}"
        for role in ("distilled", "control")
        for split in ("validation", "test", "probes")
    }


@pytest.mark.parametrize("legacy_workspace", ["0.1.0", "0.2.0"], indirect=True)
def test_record_of_an_earlier_release_opens(legacy_workspace):
    records = load_export_records("tiny-mlp")

    expected_bytes = (legacy_workspace / "models/tiny-mlp.onnx").stat().st_size
    assert records["distilled"].float32.file_bytes == expected_bytes
