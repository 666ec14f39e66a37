"""Where a model errs: its confusions and its worst errors."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax


class ConfusionMatrix(NamedTuple):
    classes: list[str]
    counts: np.ndarray  # by label (rows) and predicted class (columns)

    @property
    def max_error_count(self) -> int:
        """The largest count off the diagonal."""
        return int((self.counts - np.diag(self.counts.diagonal())).max())


def compute_probabilities(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Return the float32 softmax of (N, classes) logits at `temperature`."""
    return softmax(logits.astype(np.float32) / np.float32(temperature), axis=-1)


def compute_confusion_matrix(
    classes: list[str], labels: np.ndarray, predicted_labels: np.ndarray, max_classes: int
) -> ConfusionMatrix:
    """Return the confusion matrix of the `max_classes` classes involved in the most errors."""
    pairs = np.stack([labels, predicted_labels])  # (2, N)
    error_pairs = pairs[:, labels != predicted_labels]
    error_counts = np.bincount(error_pairs.ravel(), minlength=len(classes))
    kept_labels = np.sort((-error_counts).argsort(kind="stable")[:max_classes])

    kept_pairs = pairs[:, np.isin(pairs, kept_labels).all(axis=0)]
    row_indices, column_indices = kept_labels.searchsorted(kept_pairs)
    counts = np.zeros((len(kept_labels), len(kept_labels)), int)
    np.add.at(counts, (row_indices, column_indices), 1)
    return ConfusionMatrix([classes[label] for label in kept_labels], counts)


def rank_errors(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the indices of misclassified images, by ascending probability of their label."""
    label_probabilities = compute_probabilities(logits)[np.arange(len(labels)), labels]
    order = label_probabilities.argsort(kind="stable")
    is_error = logits.argmax(axis=1) != labels
    return order[is_error[order]]


def rank_informative_soft_labels(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the indices of correctly classified images, by descending runner-up probability."""
    runner_up_probabilities = np.sort(compute_probabilities(logits), axis=1)[:, -2]
    order = (-runner_up_probabilities).argsort(kind="stable")
    is_correct = logits.argmax(axis=1) == labels
    return order[is_correct[order]]
