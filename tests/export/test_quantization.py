from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.export import quantization
from stillhouse.export.portability import find_opencv_failure
from stillhouse.models.onnx_runtime import OnnxModel
from stillhouse.utils.errors import StillhouseError

FLOAT_MODEL_PATH = Path("models/flat.onnx")


def zero_weight_matrices(content, *_):
    model = onnx.load_from_string(content)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2:
            tensor.raw_data = bytes(len(tensor.raw_data))
    return model.SerializeToString()


def quantize_student(dataset):
    predictions = load_predictions(get_predictions_path("flat"))[0]
    content = FLOAT_MODEL_PATH.read_bytes()
    return quantization.quantize_with_fallback(content, predictions, dataset, recall_floors={})


def test_full_quantization_is_preferred(prepared_dataset):
    _, record = quantize_student(prepared_dataset)

    assert record.kind == "whole"


def test_inaccurate_full_quantization_falls_back_to_weights_only(prepared_dataset, monkeypatch):
    monkeypatch.setattr(quantization, "quantize_fully", zero_weight_matrices)

    content, record = quantize_student(prepared_dataset)

    assert record.kind == "weights"
    assert len(content) < FLOAT_MODEL_PATH.stat().st_size / 2


def test_inaccurate_int8_file_is_a_model_with_its_own_logits_on_record(
    prepared_dataset, monkeypatch
):
    monkeypatch.setattr(quantization, "quantize_fully", zero_weight_matrices)
    monkeypatch.setattr(quantization, "quantize_weights", zero_weight_matrices)

    content, record = quantize_student(prepared_dataset)

    logits = OnnxModel(content)(prepared_dataset["validation"].images)
    np.testing.assert_array_equal(record.file.unshifted_logits.validation, logits)
    assert record.agreement < 0.5


@pytest.mark.parametrize("student_name", ["flat", "conv"])
def test_fully_quantized_model_has_only_int8_zero_points_of_zero(prepared_dataset, student_name):
    content = Path(f"models/{student_name}.onnx").read_bytes()

    int8_content = quantization.quantize_fully(content, prepared_dataset["train"].images)

    graph = onnx.load_from_string(int8_content).graph
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [
        initializers[node.input[2]]
        for node in graph.node
        if node.op_type in ("QuantizeLinear", "DequantizeLinear")
    ]
    assert {zero_point.dtype for zero_point in zero_points} == {np.dtype(np.int8)}
    assert not any(zero_point.any() for zero_point in zero_points)


def test_fully_quantized_cnn_gives_the_same_logits_in_opencv(prepared_dataset):
    images = prepared_dataset["train"].images
    content = quantization.quantize_fully(Path("models/conv.onnx").read_bytes(), images)

    failure = find_opencv_failure(content, images, OnnxModel(content)(images))

    assert failure is None


def test_different_logits_in_opencv_are_a_failure(prepared_dataset):
    images = prepared_dataset["test"].images
    content = FLOAT_MODEL_PATH.read_bytes()

    failure = find_opencv_failure(content, images, 1.2 * OnnxModel(content)(images))

    assert "differ" in failure


def replace_opencv(source, directory, monkeypatch):
    (directory / "cv2.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(directory))


def test_crash_in_opencv_falls_back_to_weights_only(prepared_dataset, tmp_path, monkeypatch):
    replace_opencv("import os; os.abort()", tmp_path, monkeypatch)

    _, record = quantize_student(prepared_dataset)

    assert record.kind == "weights"


def test_killed_opencv_is_an_error_instead_of_another_result(
    prepared_dataset, tmp_path, monkeypatch
):
    replace_opencv("import os; os.kill(os.getpid(), 9)", tmp_path, monkeypatch)

    with pytest.raises(StillhouseError) as error:
        quantize_student(prepared_dataset)

    assert error.value.reason == "opencv_killed"


def test_missing_opencv_is_an_error_instead_of_a_cached_result(
    prepared_dataset, tmp_path, monkeypatch
):
    replace_opencv("raise ImportError('no libGL')", tmp_path, monkeypatch)

    with pytest.raises(StillhouseError, match="no libGL") as raised:
        quantize_student(prepared_dataset)

    assert raised.value.reason == "opencv_unavailable"
