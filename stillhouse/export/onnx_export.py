"""Exporting a saved model to ONNX, and verifying the result against torch."""

import io
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import torch

from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.export.finalization import finalize_file
from stillhouse.export.placeholders import build_oversize_placeholder
from stillhouse.export.quantization import quantize_with_fallback
from stillhouse.export.records import ExportRecord, FileRecord
from stillhouse.models.classifier import Classifier
from stillhouse.models.onnx_runtime import OnnxModel, build_metadata, read_embedded_onnx
from stillhouse.models.resizing import resize_images
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)

OPSET_VERSION = 17
MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit of 2 GiB, less a reserve for the graph
MIN_VERIFIED_IMAGES = 4
MAX_VERIFIED_IMAGES = 1000
VERIFICATION_MAC_BUDGET = 2 * 10**10  # a large network is verified on fewer images
LOGIT_TOLERANCE = 1e-3  # relative to the largest logit, if that exceeds 1


def export_model(
    weights_path: Path,
    predictions: ModelPredictions,
    dataset: PreparedDataset,
    recall_floors: Mapping[str, float],
) -> ExportRecord:
    """Write NAME.onnx next to `weights_path` and, except for the teacher, NAME-int8.onnx.

    Each file is shifted to meet `recall_floors`. A teacher that is too large for ONNX gets a
    placeholder.

    Raises:
        StillhouseError: If the model cannot be exported, or its ONNX logits differ from torch's.
    """
    onnx_path = weights_path.with_suffix(".onnx")
    content = read_embedded_onnx(weights_path)
    if content is None:
        try:
            content = _convert_and_verify(weights_path, predictions, dataset)
        except StillhouseError as error:
            if error.reason != "onnx_too_large" or predictions.role != "teacher":
                raise
            logger.warning(
                "%s exceeds ONNX's limit of 2 GiB, so the teacher is not exported and cannot be "
                "released. Its students are unaffected.",
                weights_path,
            )
            write_bytes_atomically(onnx_path, build_oversize_placeholder())
            return ExportRecord(FileRecord(file_bytes=None))

    float32_file = finalize_file(content, None, dataset, recall_floors)
    write_bytes_atomically(onnx_path, float32_file.content)
    if predictions.role == "teacher":
        return ExportRecord(float32_file.record)

    int8_content, int8_record = quantize_with_fallback(content, predictions, dataset, recall_floors)
    write_bytes_atomically(weights_path.with_name(f"{weights_path.stem}-int8.onnx"), int8_content)
    return ExportRecord(float32_file.record, int8_record)


def convert_to_onnx(model: Classifier, mac_count: int | None = None) -> bytes:
    """Return `model` as a serialized ONNX graph from `images` to `logits`, with its metadata."""
    model_spec = model.model_spec
    buffer = io.BytesIO()
    # The tracing exporter is deprecated, but the torch.export-based one takes seconds for each
    # model and needs onnxscript.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.zeros(2, *model_spec.input_shape, dtype=torch.uint8),),
            buffer,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "N"}, "logits": {0: "N"}},
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    onnx_model = onnx.load_from_string(buffer.getvalue())
    metadata = build_metadata(
        model_spec.classes,
        model_spec.fit,
        model_spec.dataset_image_size or (),
        mac_count=mac_count,
        bit_depth=model_spec.bit_depth,
        input_statistics_range=model_spec.input_statistics_range,
        weights_source=model_spec.weights_source,
        dataset_fingerprint=model_spec.dataset_fingerprint,
    )
    onnx.helper.set_model_props(onnx_model, metadata)
    return onnx_model.SerializeToString()


def _convert_and_verify(
    weights_path: Path, predictions: ModelPredictions, dataset: PreparedDataset
) -> bytes:
    float32_bytes = 4 * predictions.parameter_count
    if float32_bytes > MAX_WEIGHT_BYTES:  # checked first, to avoid loading and tracing the model
        raise _build_oversize_error(weights_path)
    model = Classifier.load(weights_path)
    mac_count = predictions.mac_count
    try:
        content = convert_to_onnx(model, mac_count)
    except RuntimeError as error:
        if "2GiB" in str(error):  # buffers and constants count as well as parameters
            raise _build_oversize_error(weights_path) from None
        if not isinstance(error, torch.onnx.errors.OnnxExporterError):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise StillhouseError(
            f"{weights_path} cannot be exported to ONNX: {cause} Choose another architecture.",
            reason="onnx_export_failed",
        ) from None

    image_count = VERIFICATION_MAC_BUDGET // (mac_count or 1)
    image_count = min(MAX_VERIFIED_IMAGES, max(MIN_VERIFIED_IMAGES, image_count))
    indices = dataset.get_indices("validation")[:image_count]
    images = resize_images(dataset.samples.images[indices], model.model_spec.input_shape)
    with torch.no_grad():
        expected = np.concatenate([model(batch) for batch in torch.from_numpy(images).split(64)])
    max_difference = np.abs(OnnxModel(content)(images) - expected).max()
    tolerance = LOGIT_TOLERANCE * max(1, np.abs(expected).max())
    if not max_difference <= tolerance:  # also true for NaN
        raise StillhouseError(
            f"{weights_path}: its logits in ONNX Runtime differ from torch's by up to "
            f"{max_difference:.3g}. An architecture must not branch on its input or be random in "
            "eval mode.",
            reason="onnx_output_mismatch",
        )
    return content


def _build_oversize_error(weights_path: Path) -> StillhouseError:
    return StillhouseError(
        f"{weights_path} exceeds ONNX's limit of 2 GiB. Choose a smaller architecture.",
        reason="onnx_too_large",
    )
