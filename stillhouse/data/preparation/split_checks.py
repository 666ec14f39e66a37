"""Checks that the assigned splits can train and evaluate a classifier."""

from dataclasses import dataclass

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.artifacts.prepared import NO_LABEL, UNUSED_SPLIT_ID
from stillhouse.config.data import CAPTURE_TIME_GROUP, DataConfig
from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.preparation.splits import LABELLED_SPLIT_IDS, TRAIN
from stillhouse.utils.errors import StillhouseError


@dataclass(frozen=True)
class _Explanation:
    cause: str
    remedy: str
    reason: str


def check_splits(
    split_ids: np.ndarray,
    source_split_ids: np.ndarray,
    labels: np.ndarray,
    class_names: list[str],
    config: DataConfig,
) -> list[str]:
    """Return notes on the classes that each split lacks.

    Raises:
        StillhouseError: If a labelled split is empty, or training has fewer than two classes.
    """
    is_source_train = source_split_ids == TRAIN
    source_classes = np.unique(labels[is_source_train])
    if len(source_classes) < 2:
        raise StillhouseError(
            f"{config.source} has training images of only one class, "
            f"{class_names[source_classes[0]]}. A classifier needs two.",
            reason="single_class",
        )

    notes = []
    lost_classes = np.setdiff1d(source_classes, labels[split_ids == TRAIN])
    if len(lost_classes):
        lost_split_ids = split_ids[is_source_train & np.isin(labels, lost_classes)]
        explanation = _explain_lost_classes(lost_split_ids, source_split_ids, config)
        lost_names = format_truncated_list([class_names[label] for label in lost_classes], 10)
        message = (
            f"{config.source} has no training image left for {len(lost_classes):,} of its "
            f"{len(source_classes):,} classes ({lost_names}): {explanation.cause}. "
            f"{explanation.remedy}."
        )
        if len(source_classes) - len(lost_classes) < 2:
            raise StillhouseError(message, reason=explanation.reason)
        notes.append(message)

    for split_id in LABELLED_SPLIT_IDS:
        _check_split_not_empty(split_id, split_ids, source_split_ids, labels, config)
        class_counts = np.bincount(labels[split_ids == split_id], minlength=len(class_names))
        missing_names = [class_names[label] for label in np.flatnonzero(class_counts == 0)]
        if missing_names:
            split_name = SPLIT_NAMES[split_id]
            notes.append(f"Classes with no {split_name} image: {', '.join(missing_names)}.")
    return notes


def _explain_lost_classes(
    lost_split_ids: np.ndarray, source_split_ids: np.ndarray, config: DataConfig
) -> _Explanation:
    """Explain why whole classes left training, given the splits that their images now have."""
    has_source_holdout = np.isin(source_split_ids, LABELLED_SPLIT_IDS[1:]).any()
    if has_source_holdout and UNUSED_SPLIT_ID in lost_split_ids:
        relation = "are near-duplicates of"
        if config.group:
            relation = f"share a group (data.group: {config.group}) with, or duplicate,"
        return _Explanation(
            f"their training images {relation} the source's own validation or test images",
            "Set `data.splits: redraw` to draw splits that keep such images together",
            "training_images_excluded",
        )
    return _Explanation(
        f"they have so few {_describe_split_unit(config)} that all were held out",
        f"Add more, {_suggest_smaller_groups(config)}or try another data.seed",
        "training_images_held_out",
    )


def _check_split_not_empty(
    split_id: int,
    split_ids: np.ndarray,
    source_split_ids: np.ndarray,
    labels: np.ndarray,
    config: DataConfig,
) -> None:
    if split_id in split_ids:
        return
    split_name = SPLIT_NAMES[split_id]
    if split_id in source_split_ids:
        relation = "share a data.group with, or duplicate," if config.group else "duplicate"
        raise StillhouseError(
            f"{config.source} leaves the {split_name} split empty: all of its images {relation} "
            "test images. Set `data.splits: redraw` to draw disjoint splits.",
            reason="validation_images_excluded",
        )
    raise StillhouseError(
        f"{config.source} leaves the {split_name} split empty: its {(labels != NO_LABEL).sum():,} "
        f"labelled images contain too few {_describe_split_unit(config)} for disjoint splits. "
        f"Add more, increase data.{split_name}, {_suggest_smaller_groups(config)}or try another "
        "data.seed.",
        reason="empty_split",
    )


def _describe_split_unit(config: DataConfig) -> str:
    if config.group == CAPTURE_TIME_GROUP:
        return f"capture sessions (data.group: {config.group})"
    if config.group:
        return f"groups (data.group: {config.group})"
    return "distinct images (near-duplicates count as one)"


def _suggest_smaller_groups(config: DataConfig) -> str:
    return "choose a data.group with smaller groups, " if config.group else ""
