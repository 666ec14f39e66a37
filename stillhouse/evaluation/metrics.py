"""Classification metrics, computed from per-class counts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

UNKNOWN_LABEL = -1  # a predicted class that is not among the dataset's classes


@dataclass(frozen=True, eq=False)
class ClassificationMetrics:
    """Per-class counts of one model on one set of images. Each array has shape (classes,)."""

    classes: list[str]
    support: np.ndarray  # images that have this label
    true_positives: np.ndarray
    predicted_counts: np.ndarray  # images that were predicted as this class

    @classmethod
    def from_predictions(
        cls, classes: list[str], labels: np.ndarray, predicted_labels: np.ndarray
    ) -> Self:
        """Count (N,) predictions against their labels. `UNKNOWN_LABEL` counts as an error."""
        class_count = len(classes)
        correct_labels = labels[predicted_labels == labels]
        known_predictions = predicted_labels[predicted_labels != UNKNOWN_LABEL]
        return cls(
            classes=classes,
            support=np.bincount(labels, minlength=class_count),
            true_positives=np.bincount(correct_labels, minlength=class_count),
            predicted_counts=np.bincount(known_predictions, minlength=class_count),
        )

    @property
    def image_count(self) -> int:
        return int(self.support.sum())

    @property
    def error_count(self) -> int:
        return self.image_count - int(self.true_positives.sum())

    @property
    def accuracy(self) -> float:
        """The fraction of correct predictions, or 0 without images."""
        return float(self.true_positives.sum() / max(1, self.image_count))

    @property
    def recalls(self) -> np.ndarray:
        """Per-class recall; NaN for a class without images."""
        return self.true_positives / np.where(self.support, self.support, np.nan)

    @property
    def precisions(self) -> np.ndarray:
        """Per-class precision; NaN for a class that is never predicted."""
        return self.true_positives / np.where(self.predicted_counts, self.predicted_counts, np.nan)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images, or 0 without images."""
        return float(np.nanmean(self.recalls)) if self.image_count else 0.0

    def find_worst_class(self) -> tuple[str, float]:
        """Return the name and the recall of the class with the lowest recall."""
        recalls = self.recalls
        label = int(np.nanargmin(recalls))
        return self.classes[label], float(recalls[label])

    def compute_standard_error(self, true_recalls: np.ndarray) -> float:
        """Return the standard error of `balanced_accuracy`, given each class's true recall."""
        is_present = self.support > 0
        variances = true_recalls * (1 - true_recalls) / self.support.clip(min=1)
        return float(np.sqrt(variances[is_present].sum()) / is_present.sum())

    def compute_accuracy_interval(self, confidence: float) -> tuple[float, float]:
        """Return the Wilson score interval of `accuracy`, or (0, 1) without images."""
        from scipy.stats import binomtest  # slow to import, and most callers need no interval

        if not self.image_count:
            return 0.0, 1.0
        result = binomtest(int(self.true_positives.sum()), self.image_count)
        interval = result.proportion_ci(confidence, method="wilson")
        return float(interval.low), float(interval.high)
