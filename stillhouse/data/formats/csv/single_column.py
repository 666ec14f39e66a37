"""Reading a CSV file that has all pixels of an image in one cell, as FER-2013 does."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stillhouse.data.codec import pixel_tables
from stillhouse.data.codec.records import RecordBatch, to_object_array
from stillhouse.data.codec.streams import wrap_read_errors
from stillhouse.data.codec.text_tables import read_rows
from stillhouse.utils.errors import StillhouseError

_HEADER_PATTERN = re.compile(r"[^\r\nA-Za-z]*[A-Za-z][^\r\n]*[\r\n]")
_PIXEL_CELL_PATTERN = re.compile(r'[,;\t"\r\n\[] ?(\d+ +){15}', re.ASCII)
_FER_SPLITS = {"PublicTest": "validation", "PrivateTest": "test"}


def matches_preview(preview: str) -> bool:
    """Return whether a file that starts with `preview` has a header and a cell of pixels."""
    return bool(_HEADER_PATTERN.match(preview) and _PIXEL_CELL_PATTERN.search(preview))


def iter_batches(path: Path, split: str | None, notes: list[str]) -> Iterator[RecordBatch]:
    """Yield one batch of flat images for each split, and report renamed splits in `notes`."""
    columns = _read_columns(path)
    with wrap_read_errors(path):
        pixel_column = max(columns, key=lambda name: len(columns[name][0]))
        pixel_cells = columns.pop(pixel_column)
        images = [np.array(cell.strip("[]").split(), np.uint16) for cell in pixel_cells]
    for image_number, image in enumerate(images, 1):
        if len(image) != len(images[0]):
            raise StillhouseError(
                f"{path}: image {image_number} has {len(image):,} pixels, not "
                f"{len(images[0]):,}. Complete or remove it.",
                reason="row_length_mismatch",
            )

    split_column = next((name for name in pixel_tables.SPLIT_COLUMNS if name in columns), None)
    split_cells = None if split_column is None else columns.pop(split_column)
    if split_cells and not _FER_SPLITS.keys().isdisjoint(split_cells):
        notes.append("PublicTest is read as validation, and PrivateTest as test.")
        split_cells = [_FER_SPLITS.get(cell, cell) for cell in split_cells]

    label_columns = [name for name in columns if name in pixel_tables.LABEL_COLUMNS]
    if not label_columns:
        label_columns = [name for name in columns if name not in pixel_tables.NON_LABEL_COLUMNS]
    if len(label_columns) > 1:
        raise StillhouseError(
            f"{path} may have its labels in {' or '.join(label_columns)}. Name one column label.",
            reason="ambiguous_label_column",
        )
    labels = to_object_array(columns[label_columns[0]]) if label_columns else None
    batch = RecordBatch(path, split, np.stack(images), labels)
    yield from pixel_tables.partition_by_split(batch, split_cells)


def _read_columns(path: Path) -> dict[str, list[str]]:
    header, *rows = read_rows(path)
    for image_number, row in enumerate(rows, 1):
        if len(row) < len(header) or any(row[len(header) :]):
            raise StillhouseError(
                f"{path}: image {image_number} has {len(row):,} cells, not {len(header):,}. "
                "Complete or remove it.",
                reason="row_length_mismatch",
            )
    return {name.lower(): [row[index] for row in rows] for index, name in enumerate(header)}
