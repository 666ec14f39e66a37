"""Detection of test images that are not independent of the training images."""

import math

import numpy as np

from stillhouse.artifacts.prepared import Caveat
from stillhouse.config.data import CAPTURE_TIME_GROUP, DataConfig
from stillhouse.data.preparation.capture_times import is_close_in_time
from stillhouse.data.preparation.near_duplicates import apply_bandpass_filter

MIN_CLOSE_TEST_FRACTION = 0.05  # fewer test images close to training in time are no caveat

# A camera is fixed if the borders of this fraction of the images correlate with the median image's.
MIN_FIXED_CAMERA_FRACTION = 0.5
# The median correlation is 0.17 in TrashNet (a hand-held camera over a plain board) and 0.06 in
# CIFAR-10. It is above 0.95 if an object covers a quarter of a constant scene.
MIN_BACKGROUND_CORRELATION = 0.7

_BORDER_WIDTH = 4  # in thumbnail pixels
_MIN_SAMPLE_SIZE = 20  # the median of fewer images correlates with each of them
_MAX_SAMPLE_SIZE = 2048
_PADDING_TOLERANCE = 2  # gray levels from black or white
_PADDING_BLUR_WIDTH = 2  # thumbnail pixels in which resizing mixes padding with content


def find_close_capture_times(
    test_times: np.ndarray, train_times: np.ndarray, config: DataConfig, has_source_splits: bool
) -> list[Caveat]:
    """Return a caveat if many test images were taken within a minute of a training image."""
    close_count = is_close_in_time(test_times, train_times).sum()
    if close_count < MIN_CLOSE_TEST_FRACTION * len(test_times):
        return []
    settings = f"`data.group: {CAPTURE_TIME_GROUP}`"
    if config.group:
        settings += " (it replaces the present pattern)"
    if has_source_splits:
        settings += " and `data.splits: redraw`"
    message = (
        f"{close_count:,} of the {len(test_times):,} test images "
        f"{'was' if close_count == 1 else 'were'} taken within a minute of a training image."
    )
    return [Caveat("close_capture_times", message, f"Set {settings} to split by capture session.")]


def find_fixed_camera(
    thumbnails: np.ndarray, is_too_similar: np.ndarray, is_small_grayscale: bool
) -> list[Caveat]:
    """Return a caveat if most images share a background, or if near-duplicates remain undetected.

    Args:
        thumbnails: uint8 (N, H, W), of the labelled images.
        is_too_similar: N booleans, from `find_duplicate_groups`.
        is_small_grayscale: Such images, like digits, are centred cutouts without a background.
    """
    shared_fraction = 0.0 if is_small_grayscale else _measure_shared_background(thumbnails)
    if shared_fraction >= MIN_FIXED_CAMERA_FRACTION:
        evidence = f"{shared_fraction:.0%} of them share one background"
    elif is_too_similar.any():
        evidence = f"{is_too_similar.sum():,} of the {len(thumbnails):,} are nearly identical"
    else:
        return []
    message = f"The images appear to come from a fixed camera: {evidence}."
    remedy = "Test on images from another day or camera with `stillhouse evaluate`."
    return [Caveat("fixed_camera", message, remedy)]


def _measure_shared_background(thumbnails: np.ndarray) -> float:
    """Return the fraction of the images whose border has the same detail as the median image's."""
    sample = _crop_padding(thumbnails[:: math.ceil(len(thumbnails) / _MAX_SAMPLE_SIZE)])
    if len(sample) < _MIN_SAMPLE_SIZE or min(sample.shape[1:]) <= 2 * _BORDER_WIDTH:
        return 0.0
    is_border = np.ones(sample.shape[1:], bool)
    is_border[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH] = False
    borders = apply_bandpass_filter(sample.astype(np.float32))[:, is_border]  # (N, pixel count)
    borders -= borders.mean(axis=1, keepdims=True)
    background = np.median(borders, axis=0)
    norms = np.linalg.norm(borders, axis=1) * np.linalg.norm(background)
    correlations = borders @ background / (norms + 1e-3)
    return float((correlations >= MIN_BACKGROUND_CORRELATION).mean())


def _crop_padding(thumbnails: np.ndarray) -> np.ndarray:
    """Remove black or white letterbox padding, whose edges would pass for a shared background."""
    median = np.median(thumbnails, axis=0)
    is_content = (median > _PADDING_TOLERANCE) & (median < 255 - _PADDING_TOLERANCE)
    rows, columns = (_find_content_range(is_content.any(axis=axis)) for axis in (1, 0))
    return thumbnails[:, rows, columns]


def _find_content_range(has_content: np.ndarray) -> slice:
    if has_content.all():
        return slice(None)
    indices = np.flatnonzero(has_content)
    if not len(indices):
        return slice(0)
    return slice(indices[0] + _PADDING_BLUR_WIDTH, max(0, indices[-1] + 1 - _PADDING_BLUR_WIDTH))
