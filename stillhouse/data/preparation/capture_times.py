"""Capture times of images, from EXIF or file names, and the sessions that they form.

An array of capture times has one float64 per image: seconds on the camera's clock, or NaN.
"""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta

import numpy as np

MAX_SESSION_GAP_SECONDS = 60  # images this close in time probably show the same scene
# A session also ends at each multiple of this, so that a continuous recording can be split.
MAX_SESSION_SECONDS = 600

_EPOCH = datetime(1970, 1, 1)
_DATE_TIME_PATTERN = re.compile(
    r"""
    (?<!\d) ((?:19|20)\d\d) [-_.]? (\d\d) [-_.]? (\d\d)          # 20230514, 2023-05-14
    (?: [-_ ]at[-_ ] | [-_.T ]{0,3} )
    (\d\d | \d(?=\D)) [-_.:h]? (\d\d) [-_.:m]? (\d\d)            # 101502, 9.15.02
    (?: \d{3} | \d{6} )? (?!\d)                                  # a fraction of a second
    (?: [-_\s]? ([AaPp])[Mm] (?![A-Za-z]) )?
    """,
    re.VERBOSE,
)
# Unix time in milliseconds, from 2011 to 2033. Ten digits, for seconds, are too often an id.
_UNIX_MILLISECONDS_PATTERN = re.compile(r"(?<![0-9A-Za-z])(1[3-9]\d{8})\d{3}(?![0-9A-Za-z])")


def parse_filename_time(path: str) -> datetime | None:
    """Return the date and time of day in the last component of `path`, if it has both."""
    filename = path.rpartition("/")[2].partition(".rf.")[0]  # Roboflow appends .rf.HASH
    if match := _DATE_TIME_PATTERN.search(filename):
        year, month, day, hour, minute, second = map(int, match.groups()[:6])
        if meridiem := match[7]:
            hour = hour % 12 + (12 if meridiem in "Pp" else 0)
        try:
            return datetime(year, month, day, hour, minute, second)
        except ValueError:
            return None
    if match := _UNIX_MILLISECONDS_PATTERN.search(filename):
        return _EPOCH + timedelta(seconds=int(match[1]))
    return None


def resolve_capture_times(
    image_names: np.ndarray, digests: np.ndarray, exif_times: Mapping[int, datetime]
) -> tuple[np.ndarray, list[str]]:
    """Return the capture times, and a note on how they were read if there are any.

    Args:
        exif_times: EXIF times by image digest. They take precedence over file names.
    """
    capture_times = np.full(len(image_names), np.nan)
    exif_count = 0
    example = None
    for index, (name, digest) in enumerate(zip(image_names, digests.tolist(), strict=True)):
        capture_time = exif_times.get(digest) or parse_filename_time(name)
        if capture_time:
            capture_times[index] = (capture_time - _EPOCH).total_seconds()
            exif_count += digest in exif_times
            example = example or f"{capture_time} for {name}"
    if example is None:
        return capture_times, []
    filename_count = np.isfinite(capture_times).sum() - exif_count
    note = (
        f"Capture times: {exif_count:,} from EXIF and {filename_count:,} from file names, "
        f"such as {example}."
    )
    return capture_times, [note]


def find_session_starts(capture_times: np.ndarray) -> np.ndarray:
    """Return the time of the first image in each image's session. No time may be NaN."""
    sorted_times = np.sort(capture_times)
    follows_gap = np.diff(sorted_times, prepend=-np.inf) > MAX_SESSION_GAP_SECONDS
    starts_interval = np.diff(sorted_times // MAX_SESSION_SECONDS, prepend=-np.inf) > 0
    start_times = sorted_times[follows_gap | starts_interval]
    return start_times[start_times.searchsorted(capture_times, side="right") - 1]


def is_close_in_time(capture_times: np.ndarray, reference_times: np.ndarray) -> np.ndarray:
    """Return whether each time is within `MAX_SESSION_GAP_SECONDS` of any reference time."""
    references = np.sort(reference_times[np.isfinite(reference_times)])
    starts = references.searchsorted(capture_times - MAX_SESSION_GAP_SECONDS, side="left")
    stops = references.searchsorted(capture_times + MAX_SESSION_GAP_SECONDS, side="right")
    return stops > starts  # NaN sorts last, so its range is empty
