"""A trained model, loaded from an ONNX or safetensors file and run on the CPU."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from stillhouse.config.data import FitMode, ReadOptions, UnreadablePolicy
from stillhouse.data.codec.images import fit_images
from stillhouse.data.codec.strings import format_file_errors
from stillhouse.data.preprocessing import DecodeOptions
from stillhouse.data.reader import SourceMetadata, open_source
from stillhouse.evaluation.error_analysis import compute_probabilities
from stillhouse.evaluation.metrics import UNKNOWN_LABEL
from stillhouse.export.placeholders import reject_placeholder
from stillhouse.models.calibration import is_in_distribution
from stillhouse.models.onnx_runtime import OnnxModel, read_embedded_onnx
from stillhouse.models.resizing import resize_images
from stillhouse.utils import resources
from stillhouse.utils.errors import StillhouseError

if TYPE_CHECKING:
    from stillhouse.models.spec import ModelSpec

logger = logging.getLogger(__name__)

type PathLike = str | os.PathLike[str]
type LogitsFn = Callable[[np.ndarray], np.ndarray]

MAX_THREAD_COUNT = 8
_DEFAULT_HINT = "Pass a .onnx or .safetensors file from models/ or release/."


class TopPredictions(NamedTuple):
    """The most probable classes of N images, in descending order."""

    labels: np.ndarray  # (N, top_k), indices into the model's classes
    confidences: np.ndarray  # (N, top_k), the softmax of the model's logits
    is_out_of_distribution: np.ndarray  # (N,); see `calibration.is_in_distribution`


class SourcePredictions(NamedTuple):
    metadata: SourceMetadata
    splits: dict[str, TopPredictions]  # rows are aligned with those of `metadata.splits`


@dataclass(frozen=True)
class Predictor:
    """A model and the preprocessing that it was trained with. See `ModelSpec` for the fields."""

    classes: list[str]
    input_shape: tuple[int, int, int]  # (H, W, C)
    dataset_image_size: tuple[int, int] | None  # None for a file of format version 1
    fit: FitMode
    bit_depth: int | None
    input_statistics_range: tuple[float, ...]
    weights_source: str
    dataset_fingerprint: str  # of the training data; empty if unknown
    mac_count: int | None  # per image; None if the file does not record it
    compute_logits: LogitsFn  # preprocessed uint8 images to temperature-scaled logits

    @property
    def preprocessed_shape(self) -> tuple[int, int, int]:
        """The (H, W, C) of the training dataset. `compute_logits` resizes it to `input_shape`."""
        input_height, input_width, channels = self.input_shape
        height, width = self.dataset_image_size or (input_height, input_width)
        return height, width, channels

    def preprocess_images(self, images: np.ndarray) -> np.ndarray:
        """Convert uint8 (N, H, W, C) images of any size to `preprocessed_shape`."""
        if images.ndim != 4 or images.dtype != np.uint8 or images.shape[3] not in (1, 3):
            raise StillhouseError(
                f"The image array has dtype {images.dtype} and shape {images.shape}; "
                "expected uint8 of shape (N, H, W, C) with 1 or 3 channels.",
                reason="invalid_image_array",
            )
        return fit_images(images, self.preprocessed_shape, self.fit)

    def predict_top_k(self, images: np.ndarray, top_k: int) -> TopPredictions:
        """Return the `top_k` most probable classes of each preprocessed image."""
        logits = self.compute_logits(images)
        # The copy releases the full (N, classes) array, which a view would keep in memory.
        labels = (-logits).argsort(axis=1, kind="stable")[:, :top_k].copy()
        confidences = np.take_along_axis(compute_probabilities(logits), labels, axis=1)
        in_distribution = is_in_distribution(images, self.input_statistics_range)
        return TopPredictions(labels, confidences, ~in_distribution)

    def predict_source(
        self,
        source: PathLike,
        read_options: ReadOptions,
        *,
        unreadable: UnreadablePolicy,
        read_labels: bool,
        top_k: int = 1,
        identify_images: bool = False,
    ) -> SourcePredictions:
        """Decode and classify a source batch by batch, keeping only the top `top_k` of each image.

        Files that `unreadable="skip"` leaves out are logged as warnings. With `identify_images`,
        the metadata has each image's digest and thumbnail.
        """
        height, width, channels = self.preprocessed_shape
        decode_options = DecodeOptions(
            size=(height, width),
            fit=self.fit,
            channels=channels,
            compute_digests=identify_images,
            compute_thumbnails=identify_images,
            # A model of format version 1 was trained on JPEG files decoded at full size.
            use_jpeg_draft=self.dataset_image_size is not None,
        )
        read_options = replace(read_options, depth=read_options.depth or self.bit_depth)
        with open_source(
            source, decode_options, read_options, unreadable=unreadable, read_labels=read_labels
        ) as reader:
            batches = [self.predict_top_k(batch.images, top_k) for batch in reader.iter_batches()]
            metadata = reader.resolve_metadata()

        for line in format_file_errors(metadata.unreadable):
            logger.warning("Skipped %s", line)
        columns = list(zip(*batches, strict=True))  # each field of TopPredictions, by batch
        splits = {
            name: TopPredictions(*map(split.gather, columns))
            for name, split in metadata.splits.items()
        }
        return SourcePredictions(metadata, splits)

    def build_label_mapping(self, target_classes: list[str]) -> np.ndarray:
        """Return each model class's index in `target_classes`, or `UNKNOWN_LABEL` if absent."""
        labels_by_name = {name: label for label, name in enumerate(target_classes)}
        return np.array([labels_by_name.get(name, UNKNOWN_LABEL) for name in self.classes])


def load_predictor(path: Path, *, hint: str = _DEFAULT_HINT) -> Predictor:
    """Load a .onnx file with ONNX Runtime, or a .safetensors file with torch.

    Raises:
        StillhouseError: If `path` is not a Stillhouse model. For an ONNX file, the message ends
            with the remedy `hint`.
    """
    if path.suffix != ".safetensors":
        return _load_onnx_predictor(path, path, hint)
    embedded_onnx = read_embedded_onnx(path)  # a teacher that the user supplied as ONNX
    if embedded_onnx:
        return _load_onnx_predictor(path, embedded_onnx, hint)
    return _load_torch_predictor(path)


def _load_onnx_predictor(path: Path, content: Path | bytes, hint: str) -> Predictor:
    if not path.is_file():
        raise StillhouseError(
            f"Cannot load {path}: there is no such file. {hint}", reason="model_not_found"
        )
    thread_count = min(resources.get_cpu_count(), MAX_THREAD_COUNT)
    try:
        model = OnnxModel(content, thread_count)
    except StillhouseError as error:
        raise error.with_message(f"Cannot load {path}: {error}. {hint}") from None
    except Exception:  # ONNX Runtime's errors share no base class
        reject_placeholder(path)
        raise StillhouseError(
            f"Cannot load {path}: it is not an ONNX model. {hint}", reason="invalid_model_file"
        ) from None
    return _build_predictor(model, model, model.mac_count)


def _load_torch_predictor(path: Path) -> Predictor:
    import torch  # slow to import, and not needed for an ONNX file

    from stillhouse.models.classifier import Classifier
    from stillhouse.models.devices import DeviceContext

    classifier = Classifier.load(path)
    model_spec = classifier.model_spec
    predict_fn = classifier.build_predictor(DeviceContext(torch.device("cpu")))

    def compute_logits(images: np.ndarray) -> np.ndarray:
        inputs = torch.tensor(resize_images(images, model_spec.input_shape))
        return predict_fn(inputs) / model_spec.temperature

    return _build_predictor(model_spec, compute_logits, mac_count=None)


def _build_predictor(
    metadata: OnnxModel | ModelSpec, compute_logits: LogitsFn, mac_count: int | None
) -> Predictor:
    return Predictor(
        classes=list(metadata.classes),
        input_shape=metadata.input_shape,
        dataset_image_size=metadata.dataset_image_size,
        fit=cast(FitMode, metadata.fit),
        bit_depth=metadata.bit_depth,
        input_statistics_range=metadata.input_statistics_range,
        weights_source=metadata.weights_source,
        dataset_fingerprint=metadata.dataset_fingerprint,
        mac_count=mac_count,
        compute_logits=compute_logits,
    )
