"""Evaluation of a trained model on a labelled source."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.config.data import UnreadablePolicy
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.preparation.near_duplicates import compute_perceptual_hashes
from stillhouse.data.reader import SourceMetadata, SplitMetadata, build_read_options
from stillhouse.data.training_manifest import TrainingManifest, find_training_manifest
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.inference.predictor import PathLike, load_predictor
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class ClassScore:
    images: int  # the class's support
    precision: float | None  # None if the class is never predicted
    recall: float | None  # None if the class has no images

    def to_dict(self) -> dict[str, Any]:
        return {"images": self.images, "precision": self.precision, "recall": self.recall}


@dataclass(frozen=True)
class Evaluation:
    splits: list[str]  # the source's splits that were evaluated
    images: int  # the count of evaluated images
    accuracy: float
    interval: tuple[float, float]  # the accuracy's 95% Wilson interval
    balanced_accuracy: float
    classes: dict[str, ClassScore]
    confusions: list[tuple[str, str, int]]  # (label, predicted class, count), most frequent first
    notes: list[str]
    # How many images of `splits` the model was trained on, near-duplicates included. None if its
    # training record was not found, so that any of them may be a training image.
    training_images: int | None
    include_training: bool  # whether those images were evaluated too

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `stillhouse evaluate --json`."""
        return {
            "splits": self.splits,
            "images": self.images,
            "accuracy": self.accuracy,
            "interval": self.interval,
            "balanced_accuracy": self.balanced_accuracy,
            "classes": {name: score.to_dict() for name, score in self.classes.items()},
            "confusions": self.confusions,
            "notes": self.notes,
            "training_images": self.training_images,
            "include_training": self.include_training,
        }


def evaluate(
    model: PathLike,
    source: PathLike,
    *,
    split: str | None = None,
    include_training: bool = False,
    unreadable: UnreadablePolicy = "fail",
    table: str | None = None,
    column: str | int | None = None,
    pattern: str | None = None,
    depth: int | None = None,
) -> Evaluation:
    """Evaluate a model on a source's test split, or on all its labelled images if it has none.

    `split` selects another split, or "all". Classes are matched by name. Images that the model was
    trained on, and their near-duplicates, are left out unless `include_training` is set. The
    remaining options are those of `stillhouse.load`.

    Raises:
        StillhouseError: If the split has no labels or only training images, or the source and the
            model share no class.
    """
    predictor = load_predictor(Path(model))
    manifest = find_training_manifest(predictor.dataset_fingerprint, Path(model))
    read_options = build_read_options(table=table, column=column, pattern=pattern, depth=depth)
    metadata, predictions = predictor.predict_source(
        source,
        read_options,
        unreadable=unreadable,
        read_labels=True,
        identify_images=manifest is not None,
    )
    split_names = _select_splits(source, metadata, split)
    if set(metadata.classes).isdisjoint(predictor.classes):
        raise StillhouseError(
            f"{source} has the classes {format_truncated_list(metadata.classes)}, but {model} "
            f"predicts {format_truncated_list(predictor.classes)}. "
            "Rename the source's classes to match the model's.",
            reason="class_mismatch",
        )

    # The source's classes come first, so its labels stay valid as indices.
    classes = list(dict.fromkeys([*metadata.classes, *predictor.classes]))
    labels = np.concatenate([np.asarray(metadata.splits[name].labels) for name in split_names])
    model_labels = np.concatenate([predictions[name].labels[:, 0] for name in split_names])
    predicted_labels = predictor.build_label_mapping(classes)[model_labels]

    training_image_count = None
    if manifest is None:
        logger.warning(
            f"The training record of {model} was not found, so training images cannot be left "
            "out. To use the record, run this in the workspace that trained the model."
        )
    else:
        splits = [metadata.splits[name] for name in split_names]
        is_training_image = _match_training_images(manifest, splits)
        training_image_count = int(is_training_image.sum())
        if not include_training:
            labels = labels[~is_training_image]
            predicted_labels = predicted_labels[~is_training_image]
    if not len(labels):
        raise StillhouseError(
            f"{model} was trained on all {training_image_count:,} selected images of {source}, or "
            "on near-duplicates of them. Pass other images, or evaluate these anyway with "
            "`--include-training` or `include_training=True`.",
            reason="only_training_images",
        )
    metrics = ClassificationMetrics.from_predictions(classes, labels, predicted_labels)

    notes = list(metadata.notes)
    unknown_classes = [name for name in metadata.classes if name not in predictor.classes]
    if unknown_classes:
        notes.append(f"The model has no output for {format_truncated_list(unknown_classes)}.")
    return Evaluation(
        splits=split_names,
        images=metrics.image_count,
        accuracy=metrics.accuracy,
        interval=metrics.compute_accuracy_interval(CONFIDENCE_LEVEL),
        balanced_accuracy=metrics.balanced_accuracy,
        classes=_build_class_scores(metrics),
        confusions=_count_confusions(classes, labels, predicted_labels),
        notes=notes,
        training_images=training_image_count,
        include_training=include_training,
    )


def _match_training_images(manifest: TrainingManifest, splits: list[SplitMetadata]) -> np.ndarray:
    """Return a mask over the concatenated `splits`, which must have digests and thumbnails."""
    masks = []
    for split in splits:
        assert split.digests is not None
        assert split.thumbnails is not None
        perceptual_hashes = compute_perceptual_hashes(split.thumbnails)
        masks.append(manifest.match_images(split.digests, perceptual_hashes))
    return np.concatenate(masks)


def _select_splits(source: PathLike, metadata: SourceMetadata, requested: str | None) -> list[str]:
    labelled_splits = [name for name, split in metadata.splits.items() if split.labels is not None]
    selection = requested or ("test" if "test" in labelled_splits else "all")
    selected_splits = [name for name in labelled_splits if selection in (name, "all")]
    if selected_splits:
        return selected_splits

    description = f"labelled {requested} images" if requested else "labelled images"
    if labelled_splits:
        hint = f"Set split to one of: {', '.join(labelled_splits)}, all."
    else:
        hint = "Use `predict` for unlabelled images."
    raise StillhouseError(f"{source} has no {description}. {hint}", reason="no_labelled_images")


def _build_class_scores(metrics: ClassificationMetrics) -> dict[str, ClassScore]:
    columns = metrics.classes, metrics.support.tolist(), metrics.precisions, metrics.recalls
    return {
        name: ClassScore(support, _convert_nan_to_none(precision), _convert_nan_to_none(recall))
        for name, support, precision, recall in zip(*columns, strict=True)
    }


def _count_confusions(
    classes: list[str], labels: np.ndarray, predicted_labels: np.ndarray
) -> list[tuple[str, str, int]]:
    is_error = labels != predicted_labels
    error_pairs = zip(labels[is_error].tolist(), predicted_labels[is_error].tolist(), strict=True)
    return [
        (classes[label], classes[predicted_label], count)
        for (label, predicted_label), count in Counter(error_pairs).most_common()
    ]


def _convert_nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
