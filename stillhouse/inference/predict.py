"""Classification of images with a trained model."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stillhouse.config.data import UnreadablePolicy
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.reader import SourceMetadata, build_read_options
from stillhouse.inference.predictor import PathLike, TopPredictions, load_predictor
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    id: str
    label: str | None  # the class name, or None if `min_confidence` rejects the prediction
    confidence: float  # the softmax of the model file's logits

    @property
    def is_out_of_distribution(self) -> bool:
        """Whether the image's brightness, contrast or graininess is unlike the training images'.

        This is not a field, so that a prediction unpacks into three values.
        """
        return False


class _OutOfDistributionPrediction(Prediction):
    __slots__ = ()

    @property
    def is_out_of_distribution(self) -> bool:
        return True


def predict(
    model: PathLike,
    *inputs: PathLike | np.ndarray,
    unreadable: UnreadablePolicy = "fail",
    top: int = 1,
    min_confidence: float = 0.0,
    depth: int | None = None,
) -> list[Prediction]:
    """Classify image files, directories, datasets or uint8 arrays of shape (N, H, W, C).

    The confidences are the model file's own, for any input. Out-of-distribution images, such as
    blank frames, can get a high one, so they are flagged and logged as a warning.

    Args:
        model: A .onnx or .safetensors file from models/ or release/.
        *inputs: An image file's id is its path, and an array's ids are its row indices. With
            several inputs, a directory's or dataset's ids are prefixed with its path.
        unreadable: "skip" logs and omits images that cannot be decoded; "fail" raises.
        top: The number of predictions for each image, in descending order of confidence.
        min_confidence: A prediction below this confidence has the label None. If it is above 0,
            so has every prediction for an out-of-distribution image.
        depth: The significant bits of 16-bit images. The default is that of the training data.

    Returns:
        `top` consecutive predictions for each image.

    Raises:
        StillhouseError: If an argument is out of range, or the model or an input is unreadable.
    """
    predictor = load_predictor(Path(model))
    read_options = build_read_options(depth=depth)
    class_count = len(predictor.classes)
    if not 1 <= top <= class_count:
        raise StillhouseError(
            f"top is {top}; expected 1 to {class_count}, the number of classes of {model}.",
            reason="invalid_argument",
        )
    if not 0 <= min_confidence <= 1:
        raise StillhouseError(
            f"min_confidence is {min_confidence}; expected 0 to 1, such as 0.9.",
            reason="invalid_argument",
        )

    predictions: list[Prediction] = []
    for source in inputs:
        if isinstance(source, np.ndarray):
            ids = [str(index) for index in range(len(source))]
            results = [(ids, predictor.predict_top_k(predictor.preprocess_images(source), top))]
        else:
            metadata, splits = predictor.predict_source(
                source, read_options, unreadable=unreadable, read_labels=False, top_k=top
            )
            ids_by_split = _build_ids(os.fspath(source), metadata, add_path_prefix=len(inputs) > 1)
            results = [(ids_by_split[name], splits[name]) for name in splits]
        for ids, top_predictions in results:
            predictions += _iter_predictions(
                ids, top_predictions, predictor.classes, min_confidence
            )
    _warn_out_of_distribution(predictions[::top], min_confidence)
    return predictions


def _warn_out_of_distribution(predictions: list[Prediction], min_confidence: float) -> None:
    flagged_ids = [prediction.id for prediction in predictions if prediction.is_out_of_distribution]
    if not flagged_ids:
        return
    if min_confidence:
        consequence = "They get no class."
    else:
        consequence = "Their confidence is unreliable; with --min-confidence they get no class."
    logger.warning(
        f"Out of distribution: {len(flagged_ids):,} of {len(predictions):,} images "
        f"({format_truncated_list(flagged_ids)}) have a brightness, contrast or graininess far "
        f"outside the training images' range. {consequence}"
    )


def _build_ids(
    source_path: str, metadata: SourceMetadata, add_path_prefix: bool
) -> dict[str, list[str]]:
    """Return each split's ids. They include the split's name if names repeat across splits."""
    names_by_split = {
        split_name: split.ids if split.files is None else split.files
        for split_name, split in metadata.splits.items()
    }
    all_names = [name for names in names_by_split.values() for name in names]
    is_single_image = all_names == [Path(source_path).name] and Path(source_path).is_file()
    if is_single_image:
        return {split_name: [source_path] for split_name in names_by_split}

    path_prefix = f"{source_path.rstrip('/')}/" if add_path_prefix else ""
    has_duplicates = len(set(all_names)) < len(all_names)
    ids_by_split = {}
    for split_name, names in names_by_split.items():
        prefix = f"{path_prefix}{split_name}/" if has_duplicates else path_prefix
        ids_by_split[split_name] = [prefix + name for name in names]
    return ids_by_split


def _iter_predictions(
    ids: list[str], top_predictions: TopPredictions, classes: list[str], min_confidence: float
) -> Iterator[Prediction]:
    labels, confidences, is_out_of_distribution = top_predictions
    class_names = np.array(classes, object)[labels]
    class_names[confidences < min_confidence] = None
    if min_confidence:
        class_names[is_out_of_distribution] = None

    rows = zip(ids, class_names.tolist(), confidences.tolist(), is_out_of_distribution, strict=True)
    for image_id, image_classes, image_confidences, is_flagged in rows:
        prediction_type = _OutOfDistributionPrediction if is_flagged else Prediction
        for class_name, confidence in zip(image_classes, image_confidences, strict=True):
            yield prediction_type(image_id, class_name, confidence)
