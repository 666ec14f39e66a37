"""Reading a CSV file that has one column for each pixel, a block at a time, through Arrow."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stillhouse.data.codec import pixel_tables
from stillhouse.data.codec.limits import check_size_limits
from stillhouse.data.codec.pixel_tables import LABEL_COLUMNS, ColumnLayout
from stillhouse.data.codec.records import RecordBatch, to_object_array
from stillhouse.data.codec.streams import wrap_read_errors
from stillhouse.data.codec.text_tables import detect_delimiter, iter_lines, split_line
from stillhouse.utils.errors import StillhouseError

BLOCK_CHARACTERS = 2**23
_LINE_OVERHEAD = 64  # counted per line, so that a block of short lines takes no more memory
_MAX_TITLE_LINES = 20
# A blank line or a comment. A row of numbers that starts with #N/A is not a comment.
_SKIPPED_LINE_PATTERN = re.compile(
    r'[\s,;|"\x1a]*$|\s*"?#(?!.*[,;\t|][ "]*\d[\d."]*[,;\t|][ "]*\d)'
)
_COMMENTED_HEADER_PATTERN = re.compile(r"^#\s*(?=label\b|pixel)")  # as numpy.savetxt writes it
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NUMBERED_NAME_PATTERN = re.compile(r"([^\W\d]+)[ .-]?(\d+)")


class Line(NamedTuple):
    number: int  # in the file, from 1
    text: str


@dataclass(frozen=True)
class CsvLayout:
    path: Path
    delimiter: str
    column_count: int
    header_text: str | None
    columns: ColumnLayout


def iter_batches(path: Path, split: str | None) -> Iterator[RecordBatch]:
    """Yield the rows of the file, with their labels as strings and their pixels unscaled."""
    with wrap_read_errors(path):
        blocks = _iter_blocks(path)
        first_block = next(blocks, None)
        if first_block is None:
            return
        layout, title_line_count = _detect_layout(path, first_block)
        row_count = 0
        byte_count = 0
        for block in chain([first_block[title_line_count:]], blocks):
            # Concatenated files repeat the header.
            lines = [line for line in block if line.text != layout.header_text]
            if not lines:
                continue
            batch, split_cells = _parse_block(layout, lines)
            batch = replace(batch, split=split, start_index=row_count)
            row_count += len(batch)
            byte_count += batch.images.nbytes
            check_size_limits(path, byte_count, row_count)
            yield from pixel_tables.partition_by_split(batch, split_cells)


def _iter_blocks(path: Path) -> Iterator[list[Line]]:
    block = []
    character_count = 0
    for number, text in enumerate(iter_lines(path), 1):
        character_count += len(text) + _LINE_OVERHEAD
        if number == 1:
            text = _COMMENTED_HEADER_PATTERN.sub("", text)
        if not _SKIPPED_LINE_PATTERN.match(text):
            block.append(Line(number, text))
        if character_count > BLOCK_CHARACTERS and block:
            yield block
            block = []
            character_count = 0
    if block:
        yield block


def _detect_layout(path: Path, lines: list[Line]) -> tuple[CsvLayout, int]:
    """Return the layout, and the number of title lines above the table."""
    # Title lines, which are much shorter than a row of pixels, must not determine the delimiter.
    sample = [line.text for line in lines[: 2 * _MAX_TITLE_LINES]]
    min_length = max(map(len, sample)) // 8
    delimiter = detect_delimiter([text for text in sample if len(text) >= min_length]) or ","
    header_text: str | None
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        cells = split_line(line.text, delimiter)
        values = [cell for cell in cells if cell]
        if _is_header(_normalize_pixel_names(values)):
            header_text = line.text
            columns = pixel_tables.parse_header(_normalize_pixel_names(cells), path)
        elif len(values) > 3 and all(map(_NUMBER_PATTERN.fullmatch, values[1:])):
            # pandas numbers the columns of a table that has no column names.
            is_numbered_header = values == [str(number) for number in range(len(values))]
            header_text = line.text if is_numbered_header else None
            data_lines = lines[index + 1 :] if is_numbered_header else lines[index:]
            columns = _infer_headerless_columns(path, cells, data_lines, delimiter)
        else:
            continue
        return CsvLayout(path, delimiter, len(cells), header_text, columns), index
    raise StillhouseError(
        f"{path} has no columns of pixels. Give each image a row: label,pixel0,pixel1 and so on. "
        "If it names image files, specify the directory that contains both.",
        reason="no_image_column",
    )


def _normalize_pixel_names(cells: list[str]) -> list[str]:
    """Rename columns such as V1 to V784 to pixel1 to pixel784, if there is a label column too."""
    matches = [_NUMBERED_NAME_PATTERN.fullmatch(cell) for cell in cells]
    prefixes = {match[1] for match in matches if match}
    if len(prefixes) != 1 or not any(cell.lower() in LABEL_COLUMNS for cell in cells):
        return cells
    return [
        f"pixel{match[2]}" if match else cell for match, cell in zip(matches, cells, strict=True)
    ]


def _is_header(cells: list[str]) -> bool:
    pixel_names = [cell for cell in cells if pixel_tables.is_pixel_column(cell)]
    if any(not name.isdigit() for name in pixel_names):
        return True
    return len(pixel_names) > 3 and any(cell.lower() in LABEL_COLUMNS for cell in cells)


def _infer_headerless_columns(
    path: Path, first_cells: list[str], lines: list[Line], delimiter: str
) -> ColumnLayout:
    """Assume a square number of pixels, preceded by a label if there is one more cell."""
    filled_indices = [index for index, cell in enumerate(first_cells) if cell]
    indices = list(range(filled_indices[0], filled_indices[-1] + 1))
    if math.isqrt(len(indices)) ** 2 == len(indices):
        has_empty_edge = len(indices) < len(first_cells)
        if has_empty_edge and lines and split_line(lines[0].text, delimiter) == first_cells:
            raise StillhouseError(
                f"{path}, line {lines[0].number} starts or ends with an empty cell, so without a "
                "header it is unclear whether it has a label. Fill the cell in, or add a header.",
                reason="ambiguous_label_column",
            )
        return ColumnLayout(indices, (len(indices),))

    rows = [split_line(line.text, delimiter) for line in lines[:200]]
    rows = [row for row in rows if len(row) == len(first_cells)]
    first_values = {row[indices[0]] for row in rows}
    last_values = {row[indices[-1]] for row in rows}
    starts_with_background = first_values in ({"0"}, {"255"})
    if starts_with_background and len(last_values) > 1 and len(rows) >= 10:
        raise StillhouseError(
            f"{path} has no header, and its labels seem to come last, not first. Add a header "
            "that names the label column.",
            reason="ambiguous_label_column",
        )
    return ColumnLayout(indices[1:], (len(indices) - 1,), label_index=indices[0])


def _parse_block(layout: CsvLayout, lines: list[Line]) -> tuple[RecordBatch, np.ndarray | None]:
    """Return the rows as a batch, and their cells in the split column if there is one."""
    table = _parse_with_arrow(layout, lines)
    columns = layout.columns

    def get_cells(index: int | None) -> np.ndarray | None:
        return None if index is None else to_object_array(table[index].to_pylist())

    pixel_columns = [table[index] for index in columns.pixel_indices]
    label_names = get_cells(columns.class_name_index)
    if label_names is not None:
        label_names = to_object_array([name.removeprefix("'") for name in label_names])
    batch = RecordBatch(
        layout.path,
        None,
        pixel_tables.stack_pixel_columns(pixel_columns, columns.image_shape),
        get_cells(columns.label_index),
        get_cells(columns.id_index),
        label_names=label_names,
    )
    return batch, get_cells(columns.split_index)


def _parse_with_arrow(layout: CsvLayout, lines: list[Line]) -> Any:
    """Return an Arrow table whose pixel columns have the narrowest type that parses."""
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    content = "\n".join([*(line.text for line in lines), ""]).encode()
    # Arrow's threads abort the process if they still hold a Python object when it exits.
    arrow_stream = pa.BufferOutputStream()
    arrow_stream.write(content)
    buffer = arrow_stream.getvalue()

    names = [str(index) for index in range(layout.column_count)]
    has_decimal_commas = layout.delimiter != "," and b"." not in content
    for pixel_type in (pa.uint8(), pa.int32(), pa.float32()):
        column_types = dict.fromkeys(names, pa.string())
        column_types.update((names[index], pixel_type) for index in layout.columns.pixel_indices)
        try:
            return arrow_csv.read_csv(
                pa.BufferReader(buffer),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(content), column_names=names
                ),
                arrow_csv.ParseOptions(delimiter=layout.delimiter),
                arrow_csv.ConvertOptions(
                    column_types=column_types,
                    null_values=[],
                    decimal_point="," if has_decimal_commas else ".",
                ),
            )
        except pa.ArrowInvalid as error:
            arrow_error = error
    _check_lines(layout, lines)
    raise arrow_error


def _check_lines(layout: CsvLayout, lines: list[Line]) -> None:
    """Raise an error that names the first invalid line, which Arrow's errors do not."""
    for line in lines:
        cells = split_line(line.text, layout.delimiter)
        location = f"{layout.path}, line {line.number}"
        if len(cells) != layout.column_count:
            raise StillhouseError(
                f"{location} has {len(cells):,} cells, not {layout.column_count:,}. "
                "Complete or remove it.",
                reason="row_length_mismatch",
            )
        for index in layout.columns.pixel_indices:
            if not _NUMBER_PATTERN.fullmatch(cells[index]):
                raise StillhouseError(
                    f"{location}, column {index + 1}: {cells[index][:40]!r} is not a pixel "
                    "value. Correct it, or remove the line.",
                    reason="invalid_pixel_value",
                )
