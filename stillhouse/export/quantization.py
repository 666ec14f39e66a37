"""Post-training int8 quantization of ONNX models."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.export.decision_shift import build_offset_vector
from stillhouse.export.finalization import FinalizedFile, compute_holdout_logits, finalize_file
from stillhouse.export.portability import find_opencv_failure
from stillhouse.export.records import HoldoutLogits, Int8Record
from stillhouse.models.onnx_runtime import OnnxModel
from stillhouse.models.resizing import resize_images

logger = logging.getLogger(__name__)

MIN_CALIBRATION_IMAGES = 32
MAX_CALIBRATION_IMAGES = 1000
CALIBRATION_PIXEL_BYTES = 2**22  # sets the image count between those limits
CALIBRATION_BATCH_SIZE = 25
MIN_QUANTIZED_WEIGHT_COUNT = 4096  # quantizing a smaller layer costs accuracy and saves little
# Beyond these limits, only the weights are quantized.
MAX_ACCURACY_LOSS = 0.01  # on the validation split
MIN_AGREEMENT = 0.97  # with float32 on held-out images, since the validation split may be small

MIN_PORTABILITY_IMAGES = 2
MAX_PORTABILITY_IMAGES = 16
PORTABILITY_MAC_BUDGET = 10**10  # a large network is checked on fewer images


def quantize_with_fallback(
    content: bytes,
    predictions: ModelPredictions,
    dataset: PreparedDataset,
    recall_floors: Mapping[str, float],
) -> tuple[bytes, Int8Record]:
    """Quantize a model fully or, if that is inaccurate or not portable, quantize only its weights.

    The result is always a working model. The quality gate decides whether it may be released.

    Args:
        content: The serialized float32 ONNX model, without logit offsets.
        predictions: Its logits on the held-out images.
        recall_floors: See `finalize_file`. The int8 model gets offsets for its own logits.
    """
    calibration_images = _sample_calibration_images(dataset, OnnxModel(content).input_shape)
    int8_content = quantize_fully(content, calibration_images)
    logits = compute_holdout_logits(int8_content, dataset)
    if _preserves_accuracy(logits, predictions, dataset):
        file = finalize_file(int8_content, logits, dataset, recall_floors)
        failure = _find_portability_failure(file.content, dataset)
        if not failure:
            return file.content, _build_record("whole", file, logits, predictions, dataset)
        logger.info("Discarding the fully quantized model, since %s.", failure)

    int8_content = quantize_weights(content)
    logits = compute_holdout_logits(int8_content, dataset)
    file = finalize_file(int8_content, logits, dataset, recall_floors)
    return file.content, _build_record("weights", file, logits, predictions, dataset)


def quantize_fully(content: bytes, calibration_images: np.ndarray) -> bytes:
    """Quantize weights (per channel) and activations to symmetric int8, in QDQ form.

    Args:
        calibration_images: uint8 images at the model's input size, which set the activation ranges.
    """
    with TemporaryDirectory() as directory, _suppress_quantizer_warnings():
        input_path = Path(directory, "float.onnx")
        output_path = Path(directory, "int8.onnx")
        input_path.write_bytes(content)
        quantize_static(
            input_path,
            output_path,
            _CalibrationReader(calibration_images),
            op_types_to_quantize=["Conv", "Gemm", "MatMul", "Relu"],
            per_channel=True,
            reduce_range=True,  # full-range weights overflow on x86 CPUs without VNNI
            activation_type=QuantType.QInt8,
            extra_options={
                "ActivationSymmetric": True,  # TensorRT requires zero points of 0
                "QuantizeBias": False,  # OpenCV mishandles a dequantized int32 bias
            },
        )
        return output_path.read_bytes()


def quantize_weights(content: bytes) -> bytes:
    """Store large weight tensors as int8 with a scale per channel. Arithmetic stays in float32."""
    model = onnx.load_from_string(content)
    graph = model.graph
    dequantization_nodes = []
    for tensor in list(graph.initializer):
        weight = numpy_helper.to_array(tensor)
        if not _should_quantize(weight):
            continue
        max_magnitude = np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True)
        scale = max_magnitude.clip(1e-20) / 127
        int8_weight = np.rint(weight / scale).astype(np.int8)
        int8_name = f"{tensor.name}.int8"
        scale_name = f"{tensor.name}.scale"
        float_name = f"{tensor.name}.float"
        # A runtime constant-folds these nodes when it loads the file.
        dequantization_nodes += [
            onnx.helper.make_node("Cast", [int8_name], [float_name], to=onnx.TensorProto.FLOAT),
            onnx.helper.make_node("Mul", [scale_name, float_name], [tensor.name]),
        ]
        graph.initializer.remove(tensor)
        graph.initializer.append(numpy_helper.from_array(int8_weight, int8_name))
        graph.initializer.append(numpy_helper.from_array(scale, scale_name))
    nodes = [*dequantization_nodes, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model.SerializeToString()


def _preserves_accuracy(
    logits: HoldoutLogits, predictions: ModelPredictions, dataset: PreparedDataset
) -> bool:
    labels = dataset.get_labels("validation")
    float_accuracy = (predictions.validation_logits.argmax(axis=1) == labels).mean()
    int8_accuracy = (logits.validation.argmax(axis=1) == labels).mean()
    if float_accuracy - int8_accuracy > MAX_ACCURACY_LOSS:
        return False
    return _compute_agreement(logits, predictions) >= MIN_AGREEMENT


def _compute_agreement(logits: HoldoutLogits, predictions: ModelPredictions) -> float:
    """Return the top-1 agreement with float32, on the validation and unlabelled holdout images."""
    pairs = (
        (logits.validation, predictions.validation_logits),
        (logits.unlabelled_holdout, predictions.unlabelled_holdout_logits),
    )
    matches = [int8.argmax(axis=1) == float32.argmax(axis=1) for int8, float32 in pairs]
    return float(np.concatenate(matches).mean())


def _build_record(
    kind: str,
    file: FinalizedFile,
    logits: HoldoutLogits,
    predictions: ModelPredictions,
    dataset: PreparedDataset,
) -> Int8Record:
    test_logits = logits.test + build_offset_vector(dataset.classes, file.record.logit_offsets)
    test_error_count = int((test_logits.argmax(axis=1) != dataset.get_labels("test")).sum())
    return Int8Record(file.record, kind, _compute_agreement(logits, predictions), test_error_count)


@contextmanager
def _suppress_quantizer_warnings() -> Iterator[None]:
    """Hide the recommendation of a preprocessing step, which these graphs do not need."""
    root_logger = logging.getLogger()
    original_level = root_logger.level
    # The quantizer calls logging.warning, which configures the root logger if it has no handler.
    null_handler = logging.NullHandler()
    root_logger.addHandler(null_handler)
    root_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        root_logger.setLevel(original_level)
        root_logger.removeHandler(null_handler)


def _should_quantize(weight: np.ndarray) -> bool:
    if weight.dtype != np.float32 or weight.ndim < 2:
        return False
    is_depthwise = weight.shape[1] == 1  # these kernels are small and sensitive to rounding
    return not is_depthwise and weight.size >= MIN_QUANTIZED_WEIGHT_COUNT


def _sample_calibration_images(
    dataset: PreparedDataset, input_shape: tuple[int, int, int]
) -> np.ndarray:
    max_count = CALIBRATION_PIXEL_BYTES // math.prod(input_shape)
    max_count = min(MAX_CALIBRATION_IMAGES, max(MIN_CALIBRATION_IMAGES, max_count))
    train_indices = dataset.get_indices("train")
    stride = len(train_indices) // max_count + 1
    return resize_images(dataset.samples.images[train_indices[::stride]], input_shape)


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self.batches = (
            {"images": images[start : start + CALIBRATION_BATCH_SIZE]}
            for start in range(0, len(images), CALIBRATION_BATCH_SIZE)
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def _find_portability_failure(content: bytes, dataset: PreparedDataset) -> str | None:
    model = OnnxModel(content)
    image_count = PORTABILITY_MAC_BUDGET // (model.mac_count or 1)
    image_count = min(MAX_PORTABILITY_IMAGES, max(MIN_PORTABILITY_IMAGES, image_count))
    indices = dataset.get_indices("validation")[:image_count]
    images = resize_images(dataset.samples.images[indices], model.input_shape)
    return find_opencv_failure(content, images, model(images))
