"""Assignment of images to splits by a seeded hash, so that assignments persist as the data grows.

All arrays have one entry per image:

- A *split id* is an index into `SPLIT_NAMES`, `UNUSED_SPLIT_ID` or `UNLABELLED_HOLDOUT_SPLIT_ID`.
  `source_split_ids` are the splits that the source itself defines.
- A *digest* is the uint64 hash of an image's pixels.
- A *group key* is the hash of the image's `data.group`, or else its digest.
- A *split key* is one group key for all images that are linked by groups or near-duplicates. The
  split is drawn from it, so linked images share their split.
"""

from dataclasses import dataclass

import numpy as np
import xxhash

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.artifacts.prepared import UNLABELLED_HOLDOUT_SPLIT_ID, UNUSED_SPLIT_ID
from stillhouse.config.data import CAPTURE_TIME_GROUP, DataConfig
from stillhouse.data.preparation.capture_times import is_close_in_time
from stillhouse.data.preparation.near_duplicates import label_connected_components
from stillhouse.utils.errors import StillhouseError

TRAIN, VALIDATION, TEST, UNLABELLED = range(len(SPLIT_NAMES))
LABELLED_SPLIT_IDS = (TRAIN, VALIDATION, TEST)

MIN_VALIDATION_PER_CLASS = 3  # but at most a quarter of the class's images
TARGET_HOLDOUT_SIZE = 500  # held-out images that suffice for model selection

# These salts determine the splits of existing workspaces, so they must not change.
_SPLIT_SALTS = {TEST: "test", VALIDATION: "validation"}
_HIDDEN_LABEL_SALT = "labels"
_UNLABELLED_HOLDOUT_SALT = "probes"


@dataclass(frozen=True, eq=False)
class ImageRelations:
    """What makes images dependent, and so excludes them from training if one is held out."""

    digests: np.ndarray
    duplicate_group_ids: np.ndarray
    group_keys: np.ndarray
    capture_times: np.ndarray


def assign_splits(
    source_split_ids: np.ndarray,
    labels: np.ndarray,
    ids: np.ndarray,
    relations: ImageRelations,
    config: DataConfig,
) -> tuple[np.ndarray, list[str]]:
    """Return each image's split id in the pipeline, and notes for the report.

    Splits that the source defines are kept; missing ones are drawn from its training images.
    Images that would leak a held-out image into training get `UNUSED_SPLIT_ID`.

    Raises:
        StillhouseError: If `config.labels` is too small.
    """
    split_keys = _compute_split_keys(
        relations.group_keys, relations.duplicate_group_ids, source_split_ids, ids
    )
    split_ids = _draw_missing_splits(source_split_ids, split_keys, config)
    if VALIDATION not in source_split_ids:
        _ensure_min_validation_count(split_ids, labels, split_keys, config)
    notes = _exclude_leaks(split_ids, relations, config)

    if config.labels:
        digests = relations.digests
        is_hidden = _select_hidden_labels(split_ids, labels, digests, config.labels, config)
        is_source_validation = source_split_ids[is_hidden] == VALIDATION
        split_ids[is_hidden] = np.where(is_source_validation, UNUSED_SPLIT_ID, UNLABELLED)
        notes.append(f"data.labels hides the labels of {is_hidden.sum():,} images.")
        # A newly unlabelled image may be a duplicate of a remaining validation image.
        notes += _exclude_leaks(split_ids, relations, config)

    notes += _reserve_unlabelled_holdout(split_ids, source_split_ids, split_keys, config)
    return split_ids, notes


def _hash_to_unit_interval(keys: np.ndarray, seed: int, salt: str) -> np.ndarray:
    """Map uint64 keys to uniform values in [0, 1), with the finalizer of SplitMix64."""
    state = keys ^ np.uint64(xxhash.xxh3_64_intdigest(f"{salt} {seed}".encode()))
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> 31)
    return (state >> 11) / 2.0**53


def _compute_split_keys(
    group_keys: np.ndarray,
    duplicate_group_ids: np.ndarray,
    source_split_ids: np.ndarray,
    ids: np.ndarray,
) -> np.ndarray:
    """Give each set of linked images the group key of one representative.

    The representative is the training image with the shortest, then first, file name. Later shots
    and edited copies tend to have longer or later names, so adding them rarely changes the key.
    """
    edges = [
        np.stack([np.arange(len(values)), _find_first_occurrences(values)])
        for values in (group_keys, duplicate_group_ids)
    ]
    component_ids = label_connected_components(len(group_keys), edges)
    has_other_key = group_keys != group_keys[_find_first_occurrences(component_ids)]
    in_mixed_component = np.isin(component_ids, component_ids[has_other_key])

    def get_priority(index: int) -> tuple[bool, int, str, int]:
        filename = ids[index].rpartition("/")[2]
        return source_split_ids[index] != TRAIN, len(filename), filename, group_keys[index]

    split_keys = group_keys.copy()
    representatives: dict[int, int] = {}
    for index in sorted(np.flatnonzero(in_mixed_component).tolist(), key=get_priority):
        representative = representatives.setdefault(component_ids[index], index)
        split_keys[index] = group_keys[representative]
    return split_keys


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each entry of `values`, the index of the first entry that equals it."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _draw_missing_splits(
    source_split_ids: np.ndarray, split_keys: np.ndarray, config: DataConfig
) -> np.ndarray:
    """Return split ids with the test and validation splits that the source lacks."""
    split_ids = source_split_ids.copy()
    for split_id, fraction in ((TEST, config.test), (VALIDATION, config.validation)):
        if split_id not in source_split_ids:
            hash_values = _hash_to_unit_interval(split_keys, config.seed, _SPLIT_SALTS[split_id])
            split_ids[(split_ids == TRAIN) & (hash_values < fraction)] = split_id
    return split_ids


def _ensure_min_validation_count(
    split_ids: np.ndarray, labels: np.ndarray, split_keys: np.ndarray, config: DataConfig
) -> None:
    """Move training images to validation, in place, for classes that have too few there.

    The images with the lowest hash values move first, since they came closest to being drawn. A
    group moves whole, and only if it is at most half of the class's training images.
    """
    class_count = labels.max() + 1
    train_counts = np.bincount(labels[split_ids == TRAIN], minlength=class_count)
    validation_counts = np.bincount(labels[split_ids == VALIDATION], minlength=class_count)
    target_counts = np.minimum(MIN_VALIDATION_PER_CLASS, (train_counts + validation_counts) // 4)
    deficits = target_counts - validation_counts

    train_indices = np.flatnonzero(split_ids == TRAIN)
    candidates = train_indices[deficits[labels[train_indices]] > 0]
    salt = _SPLIT_SALTS[VALIDATION]
    hash_values = _hash_to_unit_interval(split_keys[candidates], config.seed, salt)
    _, group_ids, group_sizes = np.unique(split_keys, return_inverse=True, return_counts=True)

    moved_group_ids = set()
    for index in candidates[hash_values.argsort(kind="stable")]:
        label = labels[index]
        group_id = group_ids[index]
        group_size = group_sizes[group_id]
        if deficits[label] <= 0 or group_id in moved_group_ids:
            continue
        if 2 * group_size <= train_counts[label]:
            moved_group_ids.add(group_id)
            deficits[label] -= group_size
            train_counts[label] -= group_size
    split_ids[(split_ids == TRAIN) & np.isin(group_ids, list(moved_group_ids))] = VALIDATION


def _exclude_leaks(
    split_ids: np.ndarray, relations: ImageRelations, config: DataConfig
) -> list[str]:
    """Mark the images related to held-out images as unused, in place; return notes."""
    is_held_out = (split_ids == TEST) | (split_ids == VALIDATION)
    is_trained_on = (split_ids == TRAIN) | (split_ids == UNLABELLED)

    is_leak = _find_shared_keys(split_ids, relations.digests)
    notes = _exclude_images(split_ids, is_leak, "duplicates of held-out images")
    if config.group:
        is_leak = _find_shared_keys(split_ids, relations.group_keys)
        description = "members of the same data.group as held-out images"
        notes += _exclude_images(split_ids, is_leak, description)
    if config.group == CAPTURE_TIME_GROUP:
        # The sessions of a continuous recording are adjacent, so their ends are close in time.
        times = relations.capture_times
        is_leak = is_trained_on & is_close_in_time(times, times[is_held_out])
        notes += _exclude_images(split_ids, is_leak, "taken within a minute of held-out images")

    duplicate_group_ids = relations.duplicate_group_ids
    is_leak = is_trained_on & np.isin(duplicate_group_ids, duplicate_group_ids[is_held_out])
    return notes + _exclude_images(split_ids, is_leak, "near-duplicates of held-out images")


def _find_shared_keys(split_ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose key also occurs in a split of higher precedence.

    Test precedes validation, and validation precedes the training and unlabelled images.
    """
    has_test_key = np.isin(keys, keys[split_ids == TEST])
    has_validation_key = np.isin(keys, keys[split_ids == VALIDATION])
    is_trained_on = (split_ids == TRAIN) | (split_ids == UNLABELLED)
    is_shared = is_trained_on & (has_test_key | has_validation_key)
    return is_shared | ((split_ids == VALIDATION) & has_test_key)


def _exclude_images(split_ids: np.ndarray, is_leak: np.ndarray, description: str) -> list[str]:
    """Mark the images in `is_leak` as unused, in place; return a note with their counts."""
    is_leak = is_leak & (split_ids != UNUSED_SPLIT_ID)
    if not is_leak.any():
        return []

    leak_counts = np.bincount(split_ids[is_leak], minlength=len(SPLIT_NAMES))
    split_ids[is_leak] = UNUSED_SPLIT_ID
    summary = ", ".join(
        f"{count:,} from {split_name}"
        for split_name, count in zip(SPLIT_NAMES, leak_counts, strict=True)
        if count
    )
    return [f"Images excluded as {description}: {summary}."]


def _select_hidden_labels(
    split_ids: np.ndarray,
    labels: np.ndarray,
    digests: np.ndarray,
    label_budget: int,
    config: DataConfig,
) -> np.ndarray:
    """Return a mask of training and validation images to unlabel, so `label_budget` remain."""
    train_indices = np.flatnonzero(split_ids == TRAIN)
    validation_indices = np.flatnonzero(split_ids == VALIDATION)
    class_count = len(np.unique(labels[train_indices]))
    if label_budget <= class_count:
        raise StillhouseError(
            f"data.labels is {label_budget}, too few for {class_count} classes and a validation "
            f"split. Keep at least {class_count + 1}.",
            reason="too_few_labels",
        )

    min_validation_count = min(MIN_VALIDATION_PER_CLASS * class_count, label_budget // 4)
    validation_count = max(1, round(label_budget * config.validation), min_validation_count)
    # Leave one training label per class, but use up the budget that training cannot.
    validation_count = min(validation_count, label_budget - class_count)
    validation_count = max(validation_count, label_budget - len(train_indices))
    validation_count = min(validation_count, len(validation_indices))
    train_count = label_budget - validation_count

    hash_values = _hash_to_unit_interval(digests, config.seed, _HIDDEN_LABEL_SALT)
    is_hidden = (split_ids == TRAIN) | (split_ids == VALIDATION)
    for indices, count in ((validation_indices, validation_count), (train_indices, train_count)):
        shuffled = indices[np.argsort(hash_values[indices], kind="stable")]
        # The first images of every class come first, round-robin; the rest follow in hash order.
        priorities = np.minimum(_rank_within_class(labels[shuffled]), MIN_VALIDATION_PER_CLASS)
        prioritized = shuffled[np.argsort(priorities, kind="stable")]
        is_hidden[prioritized[:count]] = False
    return is_hidden


def _rank_within_class(labels: np.ndarray) -> np.ndarray:
    """Return, for each entry, the number of earlier entries with the same label."""
    order = labels.argsort(kind="stable")
    sorted_labels = labels[order]
    sorted_ranks = np.arange(len(labels)) - sorted_labels.searchsorted(sorted_labels)
    return sorted_ranks[order.argsort()]


def _reserve_unlabelled_holdout(
    split_ids: np.ndarray, source_split_ids: np.ndarray, split_keys: np.ndarray, config: DataConfig
) -> list[str]:
    """Hold out unlabelled images, in place, if the validation split is small; return notes.

    A small validation split cannot rank models, but agreement with the teacher on more images can.
    """
    target_count = TARGET_HOLDOUT_SIZE - (split_ids == VALIDATION).sum()
    if target_count <= 0:
        return []
    is_unused = split_ids == UNUSED_SPLIT_ID
    is_eligible = (is_unused & (source_split_ids == VALIDATION)) | (split_ids == UNLABELLED)
    labelled_keys = split_keys[np.isin(split_ids, LABELLED_SPLIT_IDS)]
    is_eligible &= ~np.isin(split_keys, labelled_keys)

    # The source's unused validation images come first, since no model trains on them anyway.
    hash_values = _hash_to_unit_interval(split_keys, config.seed, _UNLABELLED_HOLDOUT_SALT)
    priorities = np.where(is_unused, -1, 0) + hash_values
    candidates = np.flatnonzero(is_eligible & (priorities < config.validation))
    selected = candidates[priorities[candidates].argsort(kind="stable")[:target_count]]
    is_holdout = is_eligible & np.isin(split_keys, split_keys[selected])
    if not is_holdout.any():
        return []
    split_ids[is_holdout] = UNLABELLED_HOLDOUT_SPLIT_ID
    return [
        f"{is_holdout.sum():,} unlabelled images are held out to compare students with the teacher."
    ]
