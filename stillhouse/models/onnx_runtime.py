"""Running exported models in ONNX Runtime, and the metadata that they carry. No torch is needed."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from stillhouse.artifacts.tensors import load_tensors
from stillhouse.models.resizing import resize_images
from stillhouse.utils.errors import StillhouseError

METADATA_VERSION = 2  # version 1 had only `classes` and `fit`
BATCH_PIXELS = 2**16

_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_SEVERITY_FATAL = 4


def build_metadata(
    classes: Sequence[str],
    fit: str,
    dataset_image_size: Sequence[int],
    *,
    mac_count: int | None = None,
    bit_depth: int | None = None,
    input_statistics_range: Sequence[float] = (),
    weights_source: str = "",
    dataset_fingerprint: str = "",
) -> dict[str, str]:
    """Return an ONNX file's metadata, omitting empty values. See `ModelSpec` for their meaning.

    The keys are part of the file format.
    """
    values = {
        "classes": list(classes),
        "stored": list(dataset_image_size),
        "multiply_adds": mac_count,
        "depth": bit_depth,
        "familiar": list(input_statistics_range),
        "origin": weights_source,
        "data": dataset_fingerprint,
    }
    encoded_values = {key: json.dumps(value) for key, value in values.items() if value}
    return {"stillhouse_version": str(METADATA_VERSION), "fit": fit, **encoded_values}


def read_embedded_onnx(weights_path: Path) -> bytes | None:
    """Return the ONNX model in an imported teacher's safetensors file; None for a torch model."""
    arrays, _ = load_tensors(weights_path, "model", ["onnx"])
    return arrays["onnx"].tobytes() if arrays else None


class OnnxModel:
    """An ONNX Runtime session with Stillhouse's metadata, as attributes named as in `ModelSpec`.

    Args:
        content: A serialized model, or its path.
        thread_count: Batches that run concurrently on a CPU.
        gpu_index: The GPU to use if ONNX Runtime was built with CUDA.

    Raises:
        StillhouseError: If the metadata is missing or too new. The message is a clause, which the
            caller prefixes with the file name.
    """

    def __init__(
        self, content: bytes | Path, thread_count: int = 1, gpu_index: int | None = None
    ) -> None:
        self.session = _create_session(content, gpu_index)
        self.is_on_gpu = _CUDA_PROVIDER in self.session.get_providers()
        self.thread_count = 1 if self.is_on_gpu else thread_count

        metadata = self.session.get_modelmeta().custom_metadata_map
        if "stillhouse_version" not in metadata:
            raise StillhouseError("it was not exported by Stillhouse", reason="foreign_onnx_model")
        if int(metadata["stillhouse_version"]) > METADATA_VERSION:
            raise StillhouseError("it comes from a newer Stillhouse", reason="unsupported_version")

        def decode_value(key: str, default: Any = None) -> Any:
            return json.loads(metadata[key]) if key in metadata else default

        self.input_shape: tuple[int, int, int] = tuple(self.session.get_inputs()[0].shape[1:])
        self.fit: str = metadata["fit"]
        self.classes: list[str] = json.loads(metadata["classes"])
        self.dataset_image_size: tuple[int, int] | None = tuple(decode_value("stored", ())) or None
        self.mac_count: int | None = decode_value("multiply_adds")
        self.bit_depth: int | None = decode_value("depth")
        self.input_statistics_range: tuple[float, ...] = tuple(decode_value("familiar", ()))
        self.weights_source: str = decode_value("origin", "")
        self.dataset_fingerprint: str = decode_value("data", "")

    def __call__(self, images: Any, indices: np.ndarray | None = None) -> np.ndarray:
        """Return float32 logits for `images[indices]`, or for all `images`.

        Args:
            images: uint8 (N, H, W, C) at the dataset's image size, as an array or any object that
                an integer array can index.
        """
        if indices is None:
            indices = np.arange(len(images))
        height, width, _ = self.input_shape
        batch_size = max(1, BATCH_PIXELS // (height * width))

        def run_batch(start: int) -> np.ndarray:
            batch = resize_images(images[indices[start : start + batch_size]], self.input_shape)
            return self.session.run(None, {"images": batch})[0]

        no_logits = np.empty((0, len(self.classes)), np.float32)  # the result for zero images
        with ThreadPoolExecutor(self.thread_count) as executor:
            batch_logits = executor.map(run_batch, range(0, len(indices), batch_size))
            return np.concatenate([no_logits, *batch_logits])


def _create_session(content: bytes | Path, gpu_index: int | None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a thread per batch scales better
    options.log_severity_level = _LOG_SEVERITY_FATAL  # errors are raised as exceptions too
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu_index is not None and _CUDA_PROVIDER in onnxruntime.get_available_providers():
        # Disable TF32, to keep full float32 precision.
        providers = [(_CUDA_PROVIDER, {"device_id": gpu_index, "use_tf32": 0})]
    return onnxruntime.InferenceSession(content, options, providers)
