"""The per-image table, which ranks likely label errors and the best images to label next."""

from collections import defaultdict

import numpy as np
import pandas as pd

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.artifacts.predictions import ModelPredictions
from stillhouse.artifacts.prepared import (
    NO_LABEL,
    UNLABELLED_HOLDOUT_SPLIT_ID,
    UNUSED_SPLIT_ID,
    PreparedDataset,
)
from stillhouse.evaluation.error_analysis import compute_probabilities

MAX_LISTED_DUPLICATES = 5
MIN_SUSPECTED_DOUBT = 0.5
RARE_CLASS_FRACTION = 0.5  # of the largest class's image count
MIN_RARE_CLASS_RECALL = 0.5  # below it, predictions say nothing about a rare class's labels

_SPLIT_NAMES_BY_ID = {
    **dict(enumerate(SPLIT_NAMES)),
    UNUSED_SPLIT_ID: "left out",
    UNLABELLED_HOLDOUT_SPLIT_ID: "unlabelled",
}


def build_image_table(
    dataset: PreparedDataset, teacher: ModelPredictions, teacher_logits: np.ndarray
) -> pd.DataFrame:
    """Return the content of reports/images.csv, indexed by each image's index in `dataset`.

    Labelled images come first, then unlabelled and then unused ones, each by descending `doubt`.
    `answer` is the predicted class. `doubt` is 1 minus the probability of the label or, for an
    unlabelled image, of the predicted class; it is reduced for the labels of small classes.
    `copies` lists the image's near-duplicates.

    Args:
        dataset: The prepared dataset.
        teacher: The teacher's temperature and, if it was trained, out-of-fold predictions.
        teacher_logits: The teacher's logits for every unaugmented image, (N, classes).
    """
    labels = dataset.samples.labels
    assert labels is not None
    is_unlabelled = labels == NO_LABEL
    predicted_labels = teacher_logits.argmax(axis=1)
    probabilities = compute_probabilities(teacher_logits, teacher.temperature)
    reference_labels = np.where(is_unlabelled, predicted_labels, labels)
    error_scores = 1 - probabilities[np.arange(len(labels)), reference_labels]
    if len(teacher.label_error_scores):
        # The teacher has memorized its training labels, including the wrong ones.
        train_indices = dataset.get_indices("train")
        predicted_labels[train_indices] = teacher.out_of_fold_predictions
        error_scores[train_indices] = teacher.label_error_scores
    is_labelled = ~is_unlabelled
    error_scores[is_labelled] = _correct_for_class_imbalance(
        error_scores[is_labelled], labels[is_labelled], predicted_labels[is_labelled]
    )

    class_names = np.array([*dataset.classes, ""], object)  # NO_LABEL indexes the empty name
    table = pd.DataFrame(
        {
            "file": dataset.image_names,
            "split": pd.Series(dataset.split_ids).map(_SPLIT_NAMES_BY_ID),
            "label": class_names[labels],
            "answer": class_names[predicted_labels],
            "doubt": error_scores.astype(float).round(4),
            "copies": _list_near_duplicates(dataset),
        }
    )
    is_unused = dataset.split_ids == UNUSED_SPLIT_ID
    return table.iloc[np.lexsort((-error_scores, is_unlabelled, is_unused))]


def select_suspected_errors(image_table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `image_table` whose label is more likely wrong than right."""
    is_disputed = (image_table.label != "") & (image_table.label != image_table.answer)
    return image_table[is_disputed & (image_table.doubt > MIN_SUSPECTED_DOUBT)]


def list_unchecked_classes(image_table: pd.DataFrame) -> list[str]:
    """Return the rare classes whose labels the predictions in `image_table` cannot judge."""
    labelled_rows = image_table[image_table.label != ""]
    labels, class_names = pd.factorize(labelled_rows.label, sort=True)
    is_correct = (labelled_rows.label == labelled_rows.answer).to_numpy()
    return list(class_names[_compute_reliabilities(labels, is_correct) < 1])


def _correct_for_class_imbalance(
    error_scores: np.ndarray, labels: np.ndarray, predicted_labels: np.ndarray
) -> np.ndarray:
    """Reduce the error scores that only reflect a model's bias against small classes.

    A model multiplies its odds by the ratio of the class sizes. That ratio is divided out where
    it counts against the label. All three arrays have shape (N,).
    """
    class_sizes = np.bincount(labels, minlength=predicted_labels.max() + 1)
    size_ratios = class_sizes[labels] / np.maximum(
        class_sizes[labels], class_sizes[predicted_labels]
    )
    weighted_scores = size_ratios * error_scores
    corrected_scores = weighted_scores / (weighted_scores + (1 - error_scores))
    return corrected_scores * _compute_reliabilities(labels, labels == predicted_labels)[labels]


def _compute_reliabilities(labels: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return a factor for each class: its recall if it is rare and mostly missed, and else 1."""
    class_sizes = np.bincount(labels)
    recalls = np.bincount(labels, weights=is_correct) / class_sizes.clip(min=1)
    is_rare = class_sizes < RARE_CLASS_FRACTION * class_sizes.max()
    return np.where(is_rare & (recalls < MIN_RARE_CLASS_RECALL), recalls, 1)


def _list_near_duplicates(dataset: PreparedDataset) -> np.ndarray:
    """Return for each image a string that names the other images of its near-duplicate group."""
    descriptions = np.full(len(dataset.samples), "", object)
    group_ids = dataset.duplicate_group_ids
    if group_ids is None:
        return descriptions

    has_duplicates = np.bincount(group_ids)[group_ids] > 1
    groups = defaultdict(list)
    for index in np.flatnonzero(has_duplicates).tolist():
        groups[group_ids[index]].append(index)

    image_names = dataset.image_names
    for group in groups.values():
        first_members = group[: MAX_LISTED_DUPLICATES + 1]  # bounds the work for a large group
        for index in group:
            other_names = [image_names[other] for other in first_members if other != index]
            listed_names = other_names[:MAX_LISTED_DUPLICATES]
            omitted_count = len(group) - 1 - len(listed_names)
            descriptions[index] = ", ".join(listed_names)
            if omitted_count:
                descriptions[index] += f" and {omitted_count:,} more"
    return descriptions
