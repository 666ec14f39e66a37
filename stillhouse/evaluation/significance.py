"""Paired statistical comparisons of two models on the same images."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal, Self

import numpy as np

Z_95_ONE_SIDED = NormalDist().inv_cdf(0.95)


@dataclass(frozen=True)
class PairedDifference:
    """The control's error count minus the distilled student's, with a confidence interval."""

    mean: float  # over the seeds; positive if distillation reduces the errors
    low: float
    high: float
    seed_count: int

    @property
    def outcome(self) -> Literal["helped", "hurt", "unclear"]:
        """The effect of distillation; "unclear" if the interval includes 0."""
        if self.low > 0:
            return "helped"
        if self.high < 0:
            return "hurt"
        return "unclear"

    def clip_interval(self, image_count: int) -> Self:
        """Limit the interval to ±`image_count`, the largest possible difference."""
        return replace(self, low=max(self.low, -image_count), high=min(self.high, image_count))


def compute_paired_difference(
    control_errors: np.ndarray, distilled_errors: np.ndarray, confidence: float
) -> PairedDifference:
    """Estimate how many fewer test errors the distilled student makes than its control.

    Groups and seeds are crossed random effects, so the interval covers the sampling of both test
    images and seeds. With one seed it covers only the images. With one group it is unbounded.

    Args:
        control_errors: Error counts of shape (seeds, groups). A group is one image, or several
            images that are not independent.
        distilled_errors: The same for the distilled student.
        confidence: The two-sided confidence level, in (0, 1).
    """
    from scipy.special import stdtrit  # keeps the quality gate and the CLI quick to import

    differences = control_errors.astype(np.float64) - distilled_errors
    seed_count, group_count = differences.shape
    grand_mean = differences.mean()
    if group_count < 2:
        return PairedDifference(grand_mean, -math.inf, math.inf, seed_count)

    group_means = differences.mean(axis=0)
    seed_means = differences.mean(axis=1)
    # Pairs of a mean square and its degrees of freedom.
    components = [(seed_count * group_means.var(ddof=1), group_count - 1)]
    if seed_count > 1:
        residuals = differences - group_means - seed_means[:, None] + grand_mean
        residual_mean_square = (residuals**2).sum() / ((seed_count - 1) * (group_count - 1))
        seed_mean_square = group_count * seed_means.var(ddof=1)
        components.append((max(0, seed_mean_square - residual_mean_square), seed_count - 1))

    total_mean_square = sum(mean_square for mean_square, _ in components)
    standard_error = math.sqrt(total_mean_square * group_count / seed_count)
    critical_value = stdtrit(_estimate_degrees_of_freedom(components), (1 + confidence) / 2)
    # The standard error is 0 if no image is discordant, yet the sample may have missed z² such
    # images (the Wilson bound for a count of 0). This term fades as the standard error grows.
    zero_count_margin = NormalDist().inv_cdf((1 + confidence) / 2) ** 2
    margin = math.hypot(critical_value * standard_error, zero_count_margin)
    difference = grand_mean * group_count
    return PairedDifference(difference, difference - margin, difference + margin, seed_count)


def is_significantly_better(
    labels: np.ndarray, predicted_labels: np.ndarray, baseline_labels: np.ndarray
) -> bool:
    """Return whether `predicted_labels` has a higher balanced accuracy than `baseline_labels`.

    This is a paired one-sided z test at the 95% level. All three arrays have shape (N,).
    """
    differences = (predicted_labels == labels).astype(float) - (baseline_labels == labels)
    weighted_differences = differences / np.bincount(labels)[labels]
    return bool(weighted_differences.sum() > Z_95_ONE_SIDED * np.linalg.norm(weighted_differences))


def _estimate_degrees_of_freedom(components: list[tuple[float, int]]) -> float:
    """Apply Satterthwaite's approximation to (mean square, degrees of freedom) pairs."""
    total = sum(mean_square for mean_square, _ in components)
    if not total:
        return 1
    return total**2 / sum(mean_square**2 / degrees for mean_square, degrees in components)
