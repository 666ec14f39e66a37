"""Temperature scaling, and a check for out-of-distribution images. Neither needs torch."""

import math
from collections.abc import Sequence

import numpy as np

MIN_TEMPERATURE = 0.05
MAX_TEMPERATURE = 50.0
LOG_TEMPERATURE_TOLERANCE = 5e-4
RANGE_MARGIN = 0.25  # fraction of a statistic's training range that is added at each end
MIN_RANGE_MARGIN = 0.1  # added as well, since a statistic may be constant in the training set
SAMPLED_ROW_COUNT = 28  # maximum pixel rows per image that the statistics read
CHUNK_SIZE = 256  # images converted to float32 at a time


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the temperature that minimizes the cross-entropy of held-out `logits` (N, classes).

    The labels are smoothed by 1 / (N + 1). Otherwise a dozen correct predictions would drive the
    temperature to 0. The result is clipped to [MIN_TEMPERATURE, MAX_TEMPERATURE] and rounded to 3
    decimals.
    """
    # Imported here, since `predict` uses this module and should start quickly.
    from scipy.optimize import bisect
    from scipy.special import softmax

    smoothing = 1 / (len(labels) + 1)
    mean_label_logit = logits[np.arange(len(labels)), labels].mean()
    target_logit = (1 - smoothing) * mean_label_logit + smoothing * logits.mean()

    def compute_gradient(log_temperature: float) -> float:
        """Return d(loss) / d(1 / temperature), which decreases with the temperature."""
        scaled_logits = logits.astype(np.float32) / np.float32(math.exp(log_temperature))
        expected_logit = (softmax(scaled_logits, axis=-1) * logits).sum(axis=1).mean()
        return expected_logit - target_logit

    lower_bound = math.log(MIN_TEMPERATURE)
    upper_bound = math.log(MAX_TEMPERATURE)
    if not compute_gradient(lower_bound) > 0:  # also true for the NaN logits of a diverged model
        return MIN_TEMPERATURE
    if compute_gradient(upper_bound) > 0:
        return MAX_TEMPERATURE
    root = bisect(compute_gradient, lower_bound, upper_bound, xtol=LOG_TEMPERATURE_TOLERANCE)
    return round(math.exp(root), 3)


def compute_statistics_range(images: np.ndarray) -> tuple[float, ...]:
    """Return the bounds for `is_in_distribution`, given uint8 training images (N, H, W, C).

    The six values are the lower bounds of brightness, contrast and graininess, then their upper
    bounds.
    """
    statistics = _compute_image_statistics(images)
    margin = RANGE_MARGIN * np.ptp(statistics, axis=0) + MIN_RANGE_MARGIN
    lower_bounds = statistics.min(axis=0) - margin
    upper_bounds = statistics.max(axis=0) + margin
    lower_bounds[2] = 0  # low graininess does not indicate an invalid image
    return tuple(round(bound, 3) for bound in [*lower_bounds.tolist(), *upper_bounds.tolist()])


def is_in_distribution(images: np.ndarray, statistics_range: Sequence[float]) -> np.ndarray:
    """Return a boolean mask (N,) of the uint8 images whose statistics are within the range.

    It is false for inputs such as noise or a blank frame, on which a network is often most
    confident. An empty `statistics_range` accepts every image.
    """
    if not statistics_range:
        return np.ones(len(images), bool)
    chunks = np.split(images, range(CHUNK_SIZE, len(images), CHUNK_SIZE))
    statistics = np.concatenate([_compute_image_statistics(chunk) for chunk in chunks])
    lower_bounds, upper_bounds = np.reshape(statistics_range, (2, -1))
    return ((lower_bounds <= statistics) & (statistics <= upper_bounds)).all(axis=1)


def _compute_image_statistics(images: np.ndarray) -> np.ndarray:
    """Return brightness, contrast and graininess (N, 3), each from 0 to about 1.

    Graininess is the mean absolute difference of horizontally adjacent pixels, relative to the std.
    """
    row_stride = math.ceil(images.shape[1] / SAMPLED_ROW_COUNT)
    middle_channel = images.shape[3] // 2
    pixels = images[:, ::row_stride, :, middle_channel].astype(np.float32)
    std = pixels.std(axis=(1, 2))
    horizontal_difference = np.abs(pixels - np.roll(pixels, 1, axis=2)).mean(axis=(1, 2))
    brightness = pixels.mean(axis=(1, 2)) / 255
    contrast = np.log1p(std) / 5
    graininess = horizontal_difference / (std + 1)
    return np.stack([brightness, contrast, graininess], axis=1)
