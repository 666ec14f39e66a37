"""Model selection by the one-standard-error rule, for a pipeline run and a sweep alike."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from stillhouse.evaluation.metrics import ClassificationMetrics


class SelectionScore(NamedTuple):
    """An error count by which models are ranked; lower is better."""

    value: float
    standard_error: float


class Candidate(NamedTuple):
    score: SelectionScore
    size: int  # parameters or bytes, in the same unit for all candidates


def compute_selection_score(
    metrics: ClassificationMetrics, disagreement_count: float = 0
) -> SelectionScore:
    """Return the class-balanced validation error count plus the disagreements with the teacher.

    Args:
        metrics: The model's metrics on the validation split.
        disagreement_count: The number of held-out unlabelled images on which it disagrees with
            the teacher. Its variance is taken to be that of a Poisson count.
    """
    balanced_error_count = metrics.image_count * (1 - metrics.balanced_accuracy)
    standard_error = metrics.image_count * metrics.compute_standard_error(metrics.recalls)
    return SelectionScore(
        value=float(balanced_error_count + disagreement_count),
        standard_error=math.sqrt(standard_error**2 + disagreement_count),
    )


def count_disagreements(logits: np.ndarray, teacher_logits: np.ndarray) -> int:
    """Count the images whose top-1 class differs between two (N, classes) arrays."""
    return int((logits.argmax(axis=1) != teacher_logits.argmax(axis=1)).sum())


def average_selection_scores(scores: Sequence[SelectionScore]) -> SelectionScore:
    """Average one configuration's scores over its seeds.

    The standard error does not shrink, because every seed is scored on the same images.
    """
    return SelectionScore(
        value=fmean(score.value for score in scores),
        standard_error=fmean(score.standard_error for score in scores),
    )


def select_model(candidates: Sequence[Candidate]) -> int:
    """Return the index of the smallest candidate within one standard error of the best score.

    Ties in size go to the lower score, and then to the lower index.

    Raises:
        ValueError: If `candidates` is empty.
    """
    best_score = min((candidate.score for candidate in candidates), key=lambda score: score.value)
    threshold = best_score.value + best_score.standard_error
    ranks = [
        (candidate.size, candidate.score.value, index)
        for index, candidate in enumerate(candidates)
        if candidate.score.value <= threshold
    ]
    _, _, selected_index = min(ranks)
    return selected_index
