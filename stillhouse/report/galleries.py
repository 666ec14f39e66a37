"""The image galleries of the report page."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.evaluation.error_analysis import (
    compute_probabilities,
    rank_errors,
    rank_informative_soft_labels,
)
from stillhouse.evaluation.holdout_outputs import HoldoutOutputs

if TYPE_CHECKING:
    import pandas as pd

MAX_GALLERY_ITEMS = 20


@dataclass(frozen=True, eq=False)
class GalleryItem:
    image: np.ndarray  # uint8, (H, W, C)
    image_name: str
    label: str  # the class name; empty for an unlabelled image
    caption_lines: list[str]


def build_error_gallery(outputs: HoldoutOutputs) -> list[GalleryItem]:
    """Return a model's worst errors, captioned with its prediction and the image's split."""
    dataset = outputs.dataset
    rows = rank_errors(outputs.labels, outputs.aligned_logits)[:MAX_GALLERY_ITEMS]
    items = []
    for row in rows:
        index = outputs.indices[row]
        caption_lines = [
            f"{outputs.classes[outputs.predicted_labels[row]]}: {outputs.confidences[row]:.0%}",
            f"({SPLIT_NAMES[dataset.split_ids[index]]})",
        ]
        items.append(_build_labelled_item(dataset, index, caption_lines))
    return items


def build_soft_label_gallery(
    dataset: PreparedDataset, teacher_logits: np.ndarray
) -> list[GalleryItem]:
    """Return the training images with the most informative soft labels, and their top 2 classes.

    `teacher_logits` has a row for each image of `dataset`.
    """
    train_indices = dataset.get_indices("train")
    rows = rank_informative_soft_labels(dataset.get_labels("train"), teacher_logits[train_indices])
    items = []
    for index in train_indices[rows[:MAX_GALLERY_ITEMS]]:
        probabilities = compute_probabilities(teacher_logits[index])
        caption_lines = [
            f"{dataset.classes[label]}: {probabilities[label]:.0%}"
            for label in probabilities.argsort()[::-1][:2]
        ]
        items.append(_build_labelled_item(dataset, index, caption_lines))
    return items


def build_review_gallery(dataset: PreparedDataset, image_table: pd.DataFrame) -> list[GalleryItem]:
    """Return the first rows of `image_table`, captioned with their `answer` and `doubt`."""
    return [
        GalleryItem(
            image=dataset.samples.images[row.Index],
            image_name=row.file,
            label=row.label,
            caption_lines=[f"Predicted: {row.answer}", f"Doubt: {row.doubt:.0%}"],
        )
        for row in image_table.head(MAX_GALLERY_ITEMS).itertuples()
    ]


def _build_labelled_item(
    dataset: PreparedDataset, index: int, caption_lines: list[str]
) -> GalleryItem:
    assert dataset.samples.labels is not None
    label = dataset.classes[dataset.samples.labels[index]]
    image = dataset.samples.images[index]
    return GalleryItem(image, dataset.image_names[index], label, caption_lines)
