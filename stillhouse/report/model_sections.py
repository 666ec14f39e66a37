"""The content of the sections about one model file: the released one, or a run's candidate."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stillhouse.data.loaders.visualization import save_image
from stillhouse.evaluation.error_analysis import ConfusionMatrix, compute_confusion_matrix
from stillhouse.evaluation.holdout_outputs import HoldoutOutputs
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.evaluation.thresholds import ThresholdResult, evaluate_thresholds, select_threshold
from stillhouse.report.galleries import GalleryItem, build_error_gallery

MAX_CONFUSION_CLASSES = 20
MAX_TABLE_CLASSES = 1000  # rows of a per-class table
MAX_PICTURE_IMAGES = 10


class ShiftCost(NamedTuple):
    """A shifted file's metrics without its logit offsets."""

    unshifted_validation: ClassificationMetrics
    unshifted_test: ClassificationMetrics
    table_labels: list[int]  # the shifted classes, then the others by descending loss of recall


@dataclass(frozen=True, eq=False)
class ModelSections:
    outputs: HoldoutOutputs
    validation: ClassificationMetrics
    test: ClassificationMetrics
    excluded_count: int  # validation and test images that the model was trained on
    confusion: ConfusionMatrix
    worst_errors: list[GalleryItem]
    thresholds: list[ThresholdResult]
    suggested_threshold: float | None
    threshold_table_labels: list[int]  # the classes with validation images, by ascending recall
    shift_cost: ShiftCost | None


def build_model_sections(outputs: HoldoutOutputs) -> ModelSections:
    validation = outputs.select_split("validation").compute_metrics()
    holdout_count = len(outputs.dataset.get_indices("validation", "test"))
    thresholds = evaluate_thresholds(outputs)
    labels_by_recall = validation.recalls.argsort(kind="stable")
    present_labels = labels_by_recall[validation.support[labels_by_recall] > 0]
    return ModelSections(
        outputs=outputs,
        validation=validation,
        test=outputs.select_split("test").compute_metrics(),
        excluded_count=holdout_count - len(outputs.indices),
        confusion=compute_confusion_matrix(
            outputs.classes, outputs.labels, outputs.predicted_labels, MAX_CONFUSION_CLASSES
        ),
        worst_errors=build_error_gallery(outputs),
        thresholds=thresholds,
        suggested_threshold=select_threshold(thresholds),
        threshold_table_labels=present_labels[:MAX_TABLE_CLASSES].tolist(),
        shift_cost=_build_shift_cost(outputs, validation) if outputs.logit_offsets else None,
    )


def write_errors_picture(worst_errors: list[GalleryItem], path: Path) -> None:
    """Write the first errors as one image, which is a single white pixel if there are none."""
    images = [item.image for item in worst_errors[:MAX_PICTURE_IMAGES]]
    save_image(images or np.full((1, 1), 255, np.uint8), path, per_row=5)


def _build_shift_cost(outputs: HoldoutOutputs, validation: ClassificationMetrics) -> ShiftCost:
    unshifted_outputs = outputs.remove_offsets()
    unshifted_validation = unshifted_outputs.select_split("validation").compute_metrics()
    unshifted_test = unshifted_outputs.select_split("test").compute_metrics()
    is_unshifted = [name not in outputs.logit_offsets for name in outputs.classes]
    table_labels = np.lexsort((validation.recalls - unshifted_validation.recalls, is_unshifted))
    return ShiftCost(
        unshifted_validation, unshifted_test, table_labels[:MAX_TABLE_CLASSES].tolist()
    )
