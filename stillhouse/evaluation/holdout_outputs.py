"""One model file's logits for validation and test images, aligned with a dataset's classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.evaluation.error_analysis import compute_probabilities
from stillhouse.evaluation.metrics import ClassificationMetrics


@dataclass(frozen=True, eq=False)
class HoldoutOutputs:
    """The outputs of a model file for N validation and test images.

    Attributes:
        name: The model's filename.
        dataset: The current dataset, which need not be the one that the model was trained on.
        model_classes: The class name of each column of `logits`.
        indices: (N,), into `dataset`: the images that the model was not trained on.
        logits: (N, model classes), as the file returns them: calibrated and shifted.
        has_training_record: Whether the model's training images are known. If not, `indices` may
            include some.
        logit_offsets: What the file adds to a class's logit to meet `report.min_recall`.
    """

    name: str
    dataset: PreparedDataset
    model_classes: list[str]
    indices: np.ndarray
    logits: np.ndarray
    has_training_record: bool = True
    logit_offsets: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def classes(self) -> list[str]:
        """The dataset's classes, so that its labels stay valid, and then the model's others."""
        return list(dict.fromkeys([*self.dataset.classes, *self.model_classes]))

    @cached_property
    def labels(self) -> np.ndarray:
        assert self.dataset.samples.labels is not None
        return self.dataset.samples.labels[self.indices]

    @cached_property
    def aligned_logits(self) -> np.ndarray:
        """(N, classes). A class that the model has no output for is at minus infinity."""
        labels_by_name = {name: label for label, name in enumerate(self.classes)}
        aligned_logits = np.full((len(self.indices), len(self.classes)), -np.inf, np.float32)
        aligned_logits[:, [labels_by_name[name] for name in self.model_classes]] = self.logits
        return aligned_logits

    @cached_property
    def predicted_labels(self) -> np.ndarray:
        return self.aligned_logits.argmax(axis=1)

    @cached_property
    def confidences(self) -> np.ndarray:
        """The probability of each predicted class."""
        return compute_probabilities(self.logits).max(axis=1)

    def select_split(self, split: str) -> Self:
        """Return the outputs for the images of `split` alone."""
        is_selected = self.dataset.split_ids[self.indices] == SPLIT_NAMES.index(split)
        return replace(self, indices=self.indices[is_selected], logits=self.logits[is_selected])

    def remove_offsets(self) -> Self:
        """Return the outputs that the file would give without its `logit_offsets`."""
        offsets = [self.logit_offsets.get(name, 0) for name in self.model_classes]
        return replace(self, logits=self.logits - np.array(offsets, np.float32), logit_offsets={})

    def compute_metrics(self) -> ClassificationMetrics:
        return ClassificationMetrics.from_predictions(
            self.classes, self.labels, self.predicted_labels
        )
