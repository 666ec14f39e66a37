"""Parsing a label table into columns of strings: delimited text, JSON, Parquet or a workbook."""

import json
import math
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.data.codec import text_tables
from stillhouse.data.codec.limits import MAX_TABLE_BYTES
from stillhouse.data.codec.split_names import SPLIT_ALIASES
from stillhouse.data.codec.streams import COMPRESSION_SUFFIX_PATTERN, read_header, wrap_read_errors
from stillhouse.data.formats.imagefolder.path_index import IMAGE_SUFFIX_PATTERN, IMAGE_SUFFIXES
from stillhouse.utils.errors import StillhouseError

TABLE_SUFFIX_PATTERN = re.compile(
    rf"\.(csv|tsv|txt|lst|list|jsonl?|ndjson|parquet|pq|xls[xm]){COMPRESSION_SUFFIX_PATTERN}",
    re.IGNORECASE,
)
LABEL_SEPARATOR = "|"  # joins the items of a list, so that they are refused as several labels
_SAMPLE_ROW_COUNT = 400
_COMMENT_PATTERN = re.compile(r'#[^,;\t]*$|"?sep=."?$')  # or Excel's delimiter declaration
_NUMBER_PATTERN = re.compile(r"[-+]?\d[\d.e+-]*")
_LEADING_FILENAME_PATTERN = re.compile(rf"(?!\d+\s)(.*?\.(?:{IMAGE_SUFFIXES}))(\s.*|$)", re.I)

ImageMatcher = Callable[[str], bool]  # whether a cell names an image of the source


class Sheet(NamedTuple):
    rows: list[list[str]]
    header: list[str] | None = None  # None if it is among the rows, or absent
    name: str = ""
    is_space_separated: bool = False


@dataclass(frozen=True)
class Table:
    image_cells: list[str]
    columns: dict[str, list[str]]  # the others by title; without a header, by number from 1
    title_by_number: dict[int, str]
    header: list[str]  # empty if there is none
    sheet_name: str


def read_tables(path: Path, is_image: ImageMatcher) -> list[Table]:
    """Return the tables in the file that have a column of images: at most one per sheet.

    Raises:
        StillhouseError: If the file cannot be parsed, or is too large.
    """
    suffix_match = TABLE_SUFFIX_PATTERN.search(path.name)
    suffix = suffix_match[1].lower() if suffix_match else ""
    with wrap_read_errors(path):
        _check_table_size(path, path.stat().st_size)
        if suffix in ("xlsx", "xlsm"):
            sheets = list(_iter_workbook_sheets(path))
        elif suffix in ("parquet", "pq"):
            sheets = [_read_parquet(path)]
        elif "json" in suffix:
            sheets = [_read_json(path, is_single_document=suffix == "json")]
        else:
            sheets = [_read_delimited_text(path, is_image)]
    tables = [_build_table(path, sheet, is_image) for sheet in sheets]
    return [table for table in tables if table]


def _check_table_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise StillhouseError(
            f"{path} exceeds the limit of 1 GiB for a table. Move it out of the source.",
            reason="size_limit_exceeded",
        )


def _check_padding(path: Path, row_count: int, column_count: int, cell_count: int) -> None:
    """Refuse rows so uneven that padding them to a rectangle would take quadratic memory."""
    if row_count * column_count > max(10**6, 20 * cell_count):
        raise StillhouseError(
            f"{path} has {column_count:,} columns, which most of its {row_count:,} rows lack. "
            "Keep only the columns of the image, its label and its split.",
            reason="row_length_mismatch",
        )


def _read_lines(path: Path) -> list[str]:
    lines = []
    character_count = 0
    for line in text_tables.iter_lines(path):
        character_count += len(line) + 1
        _check_table_size(path, character_count)  # the file may be compressed
        if line.strip() and not _COMMENT_PATTERN.match(line):
            lines.append(line)
    return lines


def _read_delimited_text(path: Path, is_image: ImageMatcher) -> Sheet:
    lines = _read_lines(path)
    if all(_is_single_path(_unquote(line), is_image) for line in _sample_rows(lines)):
        return Sheet([[_unquote(line)] for line in lines])
    delimiter = text_tables.detect_delimiter(lines)
    if delimiter:
        return Sheet(text_tables.parse_rows(lines, delimiter))

    rows = [_split_on_whitespace(line) for line in lines]
    if all(len(row) > 1 and row[-1].lower() in SPLIT_ALIASES for row in rows):
        # Labels of several words would otherwise scatter the splits over several columns.
        if len(set(map(len, rows))) > 1:
            rows = [[row[0], " ".join(row[1:-1]), row[-1]] for row in rows]
        return Sheet(rows)
    return Sheet([row for row in rows if row], is_space_separated=True)


def _unquote(text: str) -> str:
    return text_tables.strip_cell(text).strip('"')


def _is_single_path(line: str, is_image: ImageMatcher) -> bool:
    """Return whether the whole line is one image, whose name may contain spaces and commas."""
    # The tail of a path matches too, so the part before it must not hide other cells.
    directory = line.replace("\\", "/").rpartition("/")[0]
    separators = ",;\t| " if IMAGE_SUFFIX_PATTERN.search(line) else ",;\t|"
    return not any(separator in directory for separator in separators) and is_image(line)


def _split_on_whitespace(line: str) -> list[str]:
    """Split `line` into words, but keep a leading filename whole up to its suffix."""
    match = _LEADING_FILENAME_PATTERN.fullmatch(line.strip())
    words = [match[1], *match[2].split()] if match else line.split()
    return [_unquote(word) for word in words]


def _iter_workbook_sheets(path: Path) -> Iterator[Sheet]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_table_size(path, sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):  # about styles
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        for worksheet in workbook.worksheets:
            worksheet.reset_dimensions()  # the declared range may be wrong, or the whole grid
            rows = ([_format_cell(value) for value in row] for row in worksheet.values)
            yield Sheet([row for row in rows if any(row)], name=worksheet.title)


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet as pq

    # No threads: they abort the process if they hold our stream at exit.
    with path.open("rb") as stream:
        parquet_file = pq.ParquetFile(stream, pre_buffer=False)
        metadata = parquet_file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        byte_count = sum(group.total_byte_size for group in groups)
        _check_table_size(path, max(byte_count, 8 * metadata.num_rows * metadata.num_columns))
        table = parquet_file.read(use_threads=False)
    columns = [map(_format_cell, column.to_pylist()) for column in table.columns]
    return Sheet([list(row) for row in zip(*columns, strict=True)], table.column_names)


def _read_json(path: Path, is_single_document: bool) -> Sheet:
    """Read a list of objects, or one object per line."""
    is_list = text_tables.decode_preview(read_header(path)).lstrip().startswith("[")
    if is_list:
        items = _parse_json(path, text_tables.read_text(path))
    elif is_single_document:
        return Sheet([])  # one object, such as COCO's, has no rows
    else:
        items = [_parse_json(path, line) for line in _read_lines(path)]
    records = [_flatten_record(item) for item in items if isinstance(item, dict)]
    header = list(dict.fromkeys(key for record in records for key in record))
    _check_padding(path, len(records), len(header), sum(map(len, records)))
    return Sheet([[record.get(key, "") for key in header] for record in records], header)


def _parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        context = text[max(0, error.pos - 40) : error.pos + 20]
        raise StillhouseError(
            f"{path} is not valid JSON: {error.msg}, near {context!r}. Correct it.",
            reason="corrupt_file",
        ) from error


def _flatten_record(record: dict[str, Any]) -> dict[str, str]:
    if isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list):
        record = _flatten_label_studio_task(record)
    return {key: _format_cell(value) for key, value in record.items()}


def _flatten_label_studio_task(task: dict[str, Any]) -> dict[str, Any]:
    """Return the image, and one column per question with the choices of all annotators."""
    choices_by_question: dict[str, set[str]] = {}
    for annotation in task["annotations"]:
        if annotation.get("was_cancelled"):
            continue
        for result in annotation["result"]:
            choices = choices_by_question.setdefault(str(result.get("from_name")), set())
            choices.update(result.get("value", {}).get("choices", ()))
    images = {
        key: value
        for key, value in task["data"].items()
        if IMAGE_SUFFIX_PATTERN.search(str(value).partition("?X-")[0])  # before a URL's signature
    }
    return images | {question: sorted(choices) for question, choices in choices_by_question.items()}


def _format_cell(value: Any) -> str:
    """Return a typed value as a spreadsheet shows it. Null, NaN and binary values are empty."""
    if isinstance(value, dict):
        value = value.get("choices")  # Label Studio's JSON-MIN export
    if isinstance(value, list):
        return LABEL_SEPARATOR.join(map(_format_cell, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or isinstance(value, bytes):
        return ""
    return text_tables.strip_cell(str(value))


def _sample_rows(rows: list[Any]) -> list[Any]:
    return rows[:: len(rows) // _SAMPLE_ROW_COUNT + 1]


def _build_table(path: Path, sheet: Sheet, is_image: ImageMatcher) -> Table | None:
    image_index = _find_image_column(sheet, _sample_rows(sheet.rows), is_image)
    if image_index is None and len(sheet.rows) >= _SAMPLE_ROW_COUNT:
        # The source may hold only a few of the images that the table lists.
        image_index = _find_image_column(sheet, sheet.rows, is_image)
    if image_index is None:
        return None
    rows = [row for row in sheet.rows if len(row) > image_index and row[image_index]]
    header = sheet.header
    if header is None:
        header, rows = _extract_header(rows, image_index, is_image)
    if sheet.is_space_separated:
        rows = _join_label_words(rows, image_index, header)
    for row in rows:
        if header and any(row[len(header) :]):
            raise StillhouseError(
                f"{path}: the row of {row[image_index]} has more cells than the header. Keep one "
                "label for each image, and quote a label that contains the delimiter.",
                reason="row_length_mismatch",
            )

    _check_padding(path, len(rows), max(map(len, rows)), sum(map(len, rows)))
    cells = [list(column) for column in zip_longest(*rows, fillvalue="")]
    titles = [title or str(number) for number, title in enumerate(header[: len(cells)], 1)]
    titles += [str(number) for number in range(len(titles) + 1, len(cells) + 1)]
    title_counts = Counter(titles)
    title_by_number = {
        number: title if title_counts[title] == 1 else f"{title} ({number})"
        for number, title in enumerate(titles, 1)
        if number != image_index + 1
    }
    columns = {title: cells[number - 1] for number, title in title_by_number.items()}
    return Table(cells[image_index], columns, title_by_number, header, sheet.name)


def _find_image_column(sheet: Sheet, rows: list[list[str]], is_image: ImageMatcher) -> int | None:
    """Return the index of the column that names the most images in `rows`, if one names enough."""
    matches: dict[int, set[str]] = {}
    for row in rows:
        for index, cell in enumerate(row):
            if cell and is_image(cell):
                matches.setdefault(index, set()).add(cell)
    if not matches:
        return None
    max_count = max(map(len, matches.values()))
    titles = sheet.header or sheet.rows[0]

    def rank_column(index: int) -> tuple[bool, bool, int, int]:
        # Row numbers may happen to name 1.jpg and 2.jpg too, so other cells take precedence.
        has_no_numbers = not any(cell.isdigit() for cell in matches[index])
        is_row_number = index < len(titles) and titles[index].lower() in ("", "index")
        return has_no_numbers, not is_row_number, len(matches[index]), -index

    index = max((i for i, cells in matches.items() if 2 * len(cells) > max_count), key=rank_column)
    has_suffixes = any(map(IMAGE_SUFFIX_PATTERN.search, matches[index]))
    return index if has_suffixes or 2 * len(matches[index]) >= min(len(rows), 10) else None


def _extract_header(
    rows: list[list[str]], image_index: int, is_image: ImageMatcher
) -> tuple[list[str], list[list[str]]]:
    """Return the header, if any, and the rows below it. Title lines above it have fewer cells."""
    candidates = []
    for index, row in enumerate(rows):
        cell = row[image_index]
        if is_image(cell):
            break
        if not re.search(r"\d", cell) and not IMAGE_SUFFIX_PATTERN.search(cell):
            candidates.append(index)
    if not candidates:
        return [], rows
    header_index = max(candidates, key=lambda index: sum(map(bool, rows[index])))
    header = [title.removeprefix("#").strip() for title in rows[header_index]]
    return header, [row for row in rows[header_index + 1 :] if row != rows[header_index]]


def _join_label_words(
    rows: list[list[str]], image_index: int, header: list[str]
) -> list[list[str]]:
    """Rejoin a label that contains spaces, which is the last cell of a space-separated row.

    Without a header, the words after the image are separate columns only if every row has equally
    many, and they are an id and more (3 cat), a name and its id (cat 3), or a label and a box.
    """
    start = max(len(header) - 1, image_index + 1)
    if all(len(row) > start and row[start].lower() in SPLIT_ALIASES for row in rows):
        start += 1
    if not header and len(set(map(len, rows))) == 1:
        columns = list(zip(*rows, strict=True))[start:]
        is_numeric = [all(map(_NUMBER_PATTERN.fullmatch, column)) for column in columns]
        label_count = len(set(zip(*columns, strict=True)))
        is_redundant = all(len(set(column)) == label_count for column in columns)
        if any(is_numeric) and (is_numeric[0] or is_redundant or len(columns) > 4):
            return rows
    return [[*row[:start], " ".join(row[start:])] if row[start:] else row for row in rows]
