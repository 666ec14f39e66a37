"""Converting stored labels of any type to class indices and one list of class names."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from natsort import natsorted

from stillhouse.data.codec.limits import MAX_CLASSES
from stillhouse.data.codec.records import RecordBatch, to_object_array
from stillhouse.utils.errors import StillhouseError

# An empty cell, a null marker, or a spreadsheet error such as #DIV/0!.
MISSING_LABEL_PATTERN = re.compile(r"|nan|#?n/a|null|\?|#[a-z/0]+[!?]", re.IGNORECASE)


def make_numbered_classes(class_count: int) -> list[str]:
    """Return the default class names "0", "1", ..."""
    return [str(label) for label in range(class_count)]


def sort_naturally(names: set[str]) -> list[str]:
    """Sort with embedded numbers compared by value: 1, 2, 10 rather than 1, 10, 2."""
    return natsorted(sorted(names))  # the inner sort breaks ties, such as 1 and 01


def to_label_vector(labels: np.ndarray, path: Path, allow_one_hot: bool = True) -> np.ndarray:
    """Return N labels from an array of shape N, N×1 or, if one-hot, N×classes.

    Raises:
        StillhouseError: For any other array, such as a multi-label matrix.
    """
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        return labels.reshape(-1)
    if allow_one_hot and labels.ndim == 2 and labels.dtype.kind in "biuf":
        is_one = labels == 1
        is_binary = (is_one | (labels == 0)).all()
        if is_binary and (is_one.sum(axis=1) == 1).all():
            return is_one.argmax(axis=1)
    raise StillhouseError(
        f"{path} has labels of shape {labels.shape}. Stillhouse takes one class for each image, "
        "not multi-label data: save one column of labels.",
        reason="multi_label",
    )


def resolve_labels(batches: list[RecordBatch]) -> tuple[list[str], list[RecordBatch]]:
    """Determine the classes of a dataset, given all of its batches.

    Returns:
        The class names, and the batches with int64 labels that index those names.

    Raises:
        StillhouseError: If a label is missing or invalid, or the files disagree on the classes.
    """
    class_names = _get_declared_classes(batches)
    labelled_indices = [index for index, batch in enumerate(batches) if batch.labels is not None]
    labelled_batches = [batches[index] for index in labelled_indices]

    columns = [_get_label_column(batch) for batch in labelled_batches]
    if any(column.dtype == object for column in columns):
        class_names, columns = _encode_string_labels(columns, class_names, labelled_batches)
    columns = [
        _to_integer_labels(column, batch.path)
        for column, batch in zip(columns, labelled_batches, strict=True)
    ]

    # A label of 0 proves that the labels are zero-based, whatever the format's convention.
    has_label_zero = any(column.min() == 0 for column in columns)
    resolved_batches = list(batches)
    for index, column in zip(labelled_indices, columns, strict=True):
        labels = column if has_label_zero else column - batches[index].label_offset
        resolved_batches[index] = replace(batches[index], labels=labels)

    if class_names is None:
        class_names = _infer_class_names(resolved_batches)
    class_names = _disambiguate_class_names(class_names)
    for batch in resolved_batches:
        _check_class_count(batch, len(class_names))
    return class_names, resolved_batches


def _get_declared_classes(batches: list[RecordBatch]) -> list[str] | None:
    declaring_batches = [batch for batch in batches if batch.classes is not None]
    if not declaring_batches:
        return None
    first_batch = declaring_batches[0]
    for batch in declaring_batches:
        if batch.classes != first_batch.classes:
            raise StillhouseError(
                f"{first_batch.path} and {batch.path} list different classes. Read one at a time.",
                reason="class_mismatch",
            )
    return first_batch.classes


def _get_label_column(batch: RecordBatch) -> np.ndarray:
    """Return the labels, with byte strings and fixed-width strings as an object array of str."""
    assert batch.labels is not None
    if batch.labels.dtype.kind == "S":
        return to_object_array([label.decode(errors="replace") for label in batch.labels])
    if batch.labels.dtype.kind == "U":
        return batch.labels.astype(object)
    return batch.labels


def _encode_string_labels(
    columns: list[np.ndarray], class_names: list[str] | None, batches: list[RecordBatch]
) -> tuple[list[str], list[np.ndarray]]:
    """Return the class names, and `columns` as indices into them.

    A string is always a class name, even if it spells a number. Names that are not yet in
    `class_names` are appended in natural order.
    """
    string_columns = [[str(label).strip() for label in column] for column in columns]
    for batch, labels in zip(batches, string_columns, strict=True):
        _check_no_missing_labels(batch, labels)

    declared_names = class_names or []
    new_names = set().union(*string_columns) - set(declared_names)
    class_names = declared_names + sort_naturally(new_names)
    index_by_name = {name: index for index, name in enumerate(class_names)}
    index_columns = [
        np.array([index_by_name[label] for label in labels]) for labels in string_columns
    ]
    return class_names, index_columns


def _check_no_missing_labels(batch: RecordBatch, labels: list[str]) -> None:
    for image_number, label in enumerate(labels, batch.start_index + 1):
        if MISSING_LABEL_PATTERN.fullmatch(label):
            raise StillhouseError(
                f"{batch.path}: image {image_number} has no label ({label!r}). Give it one, or "
                "move it to a file named unlabelled.",
                reason="missing_label",
            )


def _to_integer_labels(column: np.ndarray, path: Path) -> np.ndarray:
    if column.dtype.kind not in "biuf":
        raise StillhouseError(
            f"{path} has labels of dtype {column.dtype}. Use integers or strings.",
            reason="invalid_label",
        )
    with np.errstate(invalid="ignore"):
        labels = column.astype(np.int64)
    is_invalid = (labels != column) | (labels < 0) | (labels >= MAX_CLASSES)
    if is_invalid.any():
        raise StillhouseError(
            f"{path} has the label {column[is_invalid][0]}. Use integers from 0 to "
            f"{MAX_CLASSES - 1:,}, or class names.",
            reason="invalid_label",
        )
    return labels


def _infer_class_names(batches: list[RecordBatch]) -> list[str]:
    """Name each class after its records' `label_names`, or else after its index."""
    class_count = 0
    for batch in batches:
        if batch.labels is not None:
            class_count = max(class_count, int(batch.labels.max()) + 1)
        if batch.soft_labels is not None:
            class_count = max(class_count, batch.soft_labels.shape[1])

    name_by_label: dict[int, str] = {}
    for batch in batches:
        if batch.labels is None or batch.label_names is None:
            continue
        unique_pairs = set(zip(batch.labels.tolist(), batch.label_names, strict=True))
        for label, name in sorted(unique_pairs):
            if not name:
                continue
            existing_name = name_by_label.setdefault(label, name)
            if existing_name != name:
                raise StillhouseError(
                    f"{batch.path} names one label both {existing_name!r} and {name!r}. "
                    "Write every file from the same list of classes.",
                    reason="class_mismatch",
                )
    return [name_by_label.get(label, str(label)) for label in range(class_count)]


def _disambiguate_class_names(class_names: list[str]) -> list[str]:
    """Append the class index to each name that occurs more than once."""
    name_counts = Counter(class_names)
    return [
        name if name_counts[name] == 1 else f"{name} ({index})"
        for index, name in enumerate(class_names)
    ]


def _check_class_count(batch: RecordBatch, class_count: int) -> None:
    if batch.labels is not None and batch.labels.max() >= class_count:
        mismatch = f"the label {batch.labels.max() + batch.label_offset}"
    elif batch.soft_labels is not None and batch.soft_labels.shape[1] != class_count:
        mismatch = f"soft labels for {batch.soft_labels.shape[1]} classes"
    else:
        return
    raise StillhouseError(
        f"{batch.path} has {mismatch}, but there are {class_count} classes. "
        "Correct the labels or the list of classes.",
        reason="class_mismatch",
    )
