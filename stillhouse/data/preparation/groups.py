"""`data.group`: the keys of images that must share a split."""

import re

import numpy as np
import xxhash

from stillhouse.config.data import CAPTURE_TIME_GROUP
from stillhouse.data.preparation.capture_times import find_session_starts
from stillhouse.utils.errors import StillhouseError


def compute_group_keys(
    group: str | None,
    ids: np.ndarray,
    digests: np.ndarray,
    capture_times: np.ndarray,
    is_labelled: np.ndarray,
) -> np.ndarray:
    """Return a uint64 key per image: a hash of its group, or its digest if it is in none."""
    if not group:
        return digests
    group_keys = digests.copy()
    if group == CAPTURE_TIME_GROUP:
        # Unlabelled images form their own sessions, so that they cannot change the test split.
        for subset in (is_labelled, ~is_labelled):
            has_time = subset & np.isfinite(capture_times)
            session_starts = find_session_starts(capture_times[has_time])
            group_keys[has_time] = [_hash_text(f"{start:.0f}") for start in session_starts]
        return group_keys

    pattern = re.compile(group)
    for index, image_id in enumerate(ids):
        if match := pattern.search(image_id):
            # This text determines the splits of existing workspaces, so its form must not change.
            group_keys[index] = _hash_text(ascii(match.groups() or match[0]))
    return group_keys


def check_group_coverage(
    group: str | None, train_ids: np.ndarray, is_grouped: np.ndarray
) -> list[str]:
    """Return a note if some training images are in no group.

    Raises:
        StillhouseError: If none of them is in a group.
    """
    ungrouped_ids = train_ids[~is_grouped]
    if not group or not len(ungrouped_ids):
        return []
    example = ungrouped_ids[0]
    is_by_time = group == CAPTURE_TIME_GROUP
    if is_grouped.any():
        subject = "Images with no capture time" if is_by_time else "Ids that data.group misses"
        return [f"{subject} are not grouped: {len(ungrouped_ids):,}, such as {example}."]
    if is_by_time:
        raise StillhouseError(
            f"data.group is {group}, but no training image has a capture time in EXIF or in its "
            "file name, as in IMG_20230514_101502.jpg. Remove data.group, or set it to a regular "
            f"expression for ids such as {example}.",
            reason="no_capture_times",
        )
    raise StillhouseError(
        f"data.group, {group}, matches no training image's id. Write a regular expression for "
        f"ids such as {example}, or {CAPTURE_TIME_GROUP}.",
        reason="group_pattern_unmatched",
    )


def _hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())
