"""Recognizing CSV files of pixels, and reading them in either layout."""

import re
from dataclasses import replace

import numpy as np

from stillhouse.data.codec.emnist import apply_emnist_conventions
from stillhouse.data.codec.pixels import convert_to_images
from stillhouse.data.codec.records import RecordBatch, SourceFiles, to_object_array
from stillhouse.data.codec.streams import COMPRESSION_SUFFIX_PATTERN, read_header
from stillhouse.data.codec.text_tables import decode_preview, strip_cell
from stillhouse.data.formats.csv import pixel_columns, single_column
from stillhouse.utils.errors import StillhouseError

FILENAME_PATTERN = re.compile(rf"\.[ct]sv{COMPRESSION_SUFFIX_PATTERN}", re.IGNORECASE)

# The name of the first pixel column, or 15 numeric cells in a row.
_PIXEL_ROW_PATTERN = re.compile(
    r'\b(pixel_?0*[01]|1x1(x1)?)\b|([,;\t|][ "]*[-+.\de]+[ "]*){15}', re.IGNORECASE | re.ASCII
)
_NUMERIC_LABEL_PATTERN = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3}")  # 1,000 must not be read as 1.0


def matches_header(header: bytes) -> bool:
    preview = decode_preview(header)
    return bool(_PIXEL_ROW_PATTERN.search(preview)) or single_column.matches_preview(preview)


def read_batches(source: SourceFiles) -> list[RecordBatch]:
    batches: list[RecordBatch] = []
    exported_paths = set()
    for path, split in source:
        preview = decode_preview(read_header(path))
        if single_column.matches_preview(preview):
            batches.extend(single_column.iter_batches(path, split, source.notes))
        else:
            batches.extend(pixel_columns.iter_batches(path, split))
        if preview.startswith(("label,", "pixel0,")):
            exported_paths.add(path)
    batches = _parse_numeric_labels(batches)
    # EMNIST's own tables have no header. One with our header has been transposed already.
    return [
        batch if batch.path in exported_paths else apply_emnist_conventions(batch)
        for batch in convert_to_images(batches, source.options.depth)
    ]


def _parse_numeric_labels(batches: list[RecordBatch]) -> list[RecordBatch]:
    """Convert the labels to numbers if every label cell of the source spells one.

    CSV has no types, so this is the one format in which a string can be a class index.

    Raises:
        StillhouseError: If two different cells, such as 1 and 01, spell the same number.
    """
    batches = [_clean_label_cells(batch) for batch in batches]
    path_by_cell = {
        cell: batch.path for batch in batches if batch.labels is not None for cell in batch.labels
    }
    if not all(map(_is_numeric_label, path_by_cell)):
        return batches
    number_by_cell = {cell: float(cell.replace(",", ".")) for cell in path_by_cell}
    first_cell_by_number: dict[float, str] = {}
    for cell, number in number_by_cell.items():
        first_cell = first_cell_by_number.setdefault(number, cell)
        if first_cell != cell:
            raise StillhouseError(
                f"{path_by_cell[cell]} has the label {cell!r}, and {path_by_cell[first_cell]} has "
                f"{first_cell!r}. Spell them identically if they are one class, or use names.",
                reason="ambiguous_label",
            )
    return [
        batch
        if batch.labels is None
        else replace(batch, labels=np.array([number_by_cell[cell] for cell in batch.labels]))
        for batch in batches
    ]


def _clean_label_cells(batch: RecordBatch) -> RecordBatch:
    """Strip the label cells, or drop them from unlabelled rows, where they are placeholders."""
    if batch.labels is None or batch.split == "unlabelled":
        return replace(batch, labels=None)
    return replace(batch, labels=to_object_array([strip_cell(cell) for cell in batch.labels]))


def _is_numeric_label(cell: str) -> bool:
    return bool(_NUMERIC_LABEL_PATTERN.fullmatch(cell)) and not _THOUSANDS_PATTERN.fullmatch(cell)
