"""Interpreting keys such as x_train, train_x or train_images in an NPZ file or a pickled dict."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.data.codec.labels import to_label_vector
from stillhouse.data.codec.records import RecordBatch, to_object_array
from stillhouse.data.codec.split_names import SPLIT_ALIASES
from stillhouse.utils.errors import StillhouseError

_ANY_SPLIT_ALIAS = "|".join(SPLIT_ALIASES)
_KEY_PATTERN = re.compile(
    rf"(?:(?P<prefix>{_ANY_SPLIT_ALIAS})_?)?(?P<stem>.+?)(?:_?(?P<suffix>{_ANY_SPLIT_ALIAS}))?"
)
_COLUMN_BY_STEM = {
    **dict.fromkeys(["x", "images", "image", "imgs", "data", "features", "arr_0"], "images"),
    **dict.fromkeys(["y", "labels", "label", "target", "targets", "arr_1"], "labels"),
    **dict.fromkeys(["y_soft", "soft_labels"], "soft_labels"),
    "ids": "ids",
}


def is_known_key(key: str) -> bool:
    """Return whether `key` names images, labels, soft labels or ids."""
    return _parse_key(key) is not None


def read_keyed_arrays(
    path: Path,
    default_split: str | None,
    keys: Iterable[str],
    load_array: Callable[[str], np.ndarray],
    load_images: Callable[[str], Any],
) -> list[RecordBatch]:
    """Return one batch for each split that `keys` name.

    Args:
        path: The file that holds the arrays.
        default_split: The split of the keys that name none.
        keys: The names of the arrays.
        load_array: Returns the array of a key.
        load_images: Like `load_array`, but may return a `LazyArray`.

    Raises:
        StillhouseError: If the keys do not identify the images and labels unambiguously.
    """
    keys_by_split = _group_keys(path, default_split, list(keys))
    return [
        _load_batch(path, split, key_by_column, load_array, load_images)
        for split, key_by_column in keys_by_split.items()
    ]


def _parse_key(key: str) -> tuple[str | None, str] | None:
    """Return the split (if any) and the `RecordBatch` column of `key`, or None if unknown."""
    match = _KEY_PATTERN.fullmatch(key.lower())
    if not match or match["stem"] not in _COLUMN_BY_STEM:
        return None
    split = SPLIT_ALIASES.get(match["prefix"] or match["suffix"])
    return split, _COLUMN_BY_STEM[match["stem"]]


def _group_keys(
    path: Path, default_split: str | None, keys: list[str]
) -> dict[str | None, dict[str, str]]:
    """Return the known keys as `{split: {column: key}}`."""
    keys_by_split: dict[str | None, dict[str, str]] = {}
    for key in keys:
        parsed_key = _parse_key(key)
        if parsed_key is None:
            continue
        split, column = parsed_key
        key_by_column = keys_by_split.setdefault(split or default_split, {})
        existing_key = key_by_column.setdefault(column, key)
        if existing_key != key:
            raise StillhouseError(
                f"{path} has both {existing_key!r} and {key!r}. Keep one of them.",
                reason="duplicate_array_keys",
            )

    groups = keys_by_split.values()
    has_images = bool(groups) and all("images" in group for group in groups)
    has_labels = any("labels" in group for group in groups)
    has_unused_keys = sum(map(len, groups)) < len(keys)
    # An unknown key next to unlabelled images probably holds their labels.
    if not has_images or (has_unused_keys and not has_labels):
        raise StillhouseError(
            f"{path} has the keys {', '.join(keys[:20]) or '(none)'}. Name the images and labels "
            "x and y, or x_train, y_train, x_test and y_test.",
            reason="unknown_array_keys",
        )
    return keys_by_split


def _load_batch(
    path: Path,
    split: str | None,
    key_by_column: dict[str, str],
    load_array: Callable[[str], np.ndarray],
    load_images: Callable[[str], Any],
) -> RecordBatch:
    labels = ids = soft_labels = None
    if "labels" in key_by_column:
        labels_key = key_by_column["labels"]
        # MedMNIST's N×K `*_labels` are multi-label, even if each row happens to have a single 1.
        allow_one_hot = not labels_key.endswith("_labels")
        labels = to_label_vector(load_array(labels_key), path, allow_one_hot)
    if "ids" in key_by_column:
        stored_ids = load_array(key_by_column["ids"]).flat
        ids = to_object_array(
            [value.decode() if isinstance(value, bytes) else str(value) for value in stored_ids]
        )
    if "soft_labels" in key_by_column:
        soft_labels = load_array(key_by_column["soft_labels"]).astype(np.float32)
    images = load_images(key_by_column["images"])
    return RecordBatch(path, split, images, labels, ids, soft_labels)
