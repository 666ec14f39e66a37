"""The meaning of the columns of a CSV or Parquet table that has one image in each row."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.data.codec.records import RecordBatch
from stillhouse.data.codec.split_names import parse_split_name
from stillhouse.utils.errors import StillhouseError

# Lowercase column names, in order of precedence.
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "y", "digit", "category")
SPLIT_COLUMNS = ("split", "usage", "set", "subset", "partition")
_ID_COLUMNS = ("id", "image_id", "imageid", "filename")
NON_LABEL_COLUMNS = (*_ID_COLUMNS, *SPLIT_COLUMNS, "", "index", "unnamed: 0", "__index_level_0__")
_PIXEL_COLUMN_PATTERN = re.compile(r"(?:pixel|pix|px|p)?[ _.-]?(\d+)|(\d+)x(\d+)(?:x(\d+))?")


@dataclass(frozen=True)
class ColumnLayout:
    """The index in a row of each kind of column."""

    pixel_indices: list[int]
    image_shape: tuple[int, ...]  # (pixel_count,) if the column names give no height and width
    label_index: int | None = None
    class_name_index: int | None = None
    id_index: int | None = None
    split_index: int | None = None


def make_pixel_column_names(height: int, width: int, channels: int) -> list[str]:
    """Return pixel0, pixel1, ... for square grayscale images, otherwise 1x1, 1x2, ..."""
    if channels == 1 and height == width:
        return [f"pixel{index}" for index in range(height * width)]
    shape = (height, width) if channels == 1 else (height, width, channels)
    return ["x".join(str(index + 1) for index in position) for position in np.ndindex(shape)]


def is_pixel_column(name: str) -> bool:
    return _PIXEL_COLUMN_PATTERN.fullmatch(name.strip().lower()) is not None


def parse_header(header: list[str], path: Path) -> ColumnLayout:
    """Locate the pixel, label, id and split columns by name.

    Raises:
        StillhouseError: If a name repeats, pixel columns are missing, or an unknown column may
            hold the labels.
    """
    names = [name.strip().lower() for name in header]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise StillhouseError(
                f"{path} has {count} columns named {name!r}. Keep one.", reason="duplicate_column"
            )
    index_by_position = {}
    for index, name in enumerate(names):
        match = _PIXEL_COLUMN_PATTERN.fullmatch(name)
        if match:
            position = tuple(int(number) for number in match.groups() if number)
            index_by_position[position] = index
    positions = sorted(index_by_position)
    image_shape = _infer_image_shape(positions, path)

    label_index = find_column(names, LABEL_COLUMNS)
    if label_index is None:
        for name in names:
            if not is_pixel_column(name) and name not in NON_LABEL_COLUMNS:
                raise build_no_label_column_error(path, name)
    return ColumnLayout(
        pixel_indices=[index_by_position[position] for position in positions],
        image_shape=image_shape,
        label_index=label_index,
        class_name_index=find_column(names, ("class",)) if "label" in names else None,
        id_index=find_column(names, _ID_COLUMNS),
        split_index=find_column(names, SPLIT_COLUMNS),
    )


def find_column(names: list[str], candidates: tuple[str, ...]) -> int | None:
    """Return the index in `names` of the first of `candidates` that occurs, ignoring case."""
    lowercase_names = [name.lower() for name in names]
    for candidate in candidates:
        if candidate in lowercase_names:
            return lowercase_names.index(candidate)
    return None


def build_no_label_column_error(path: Path, unknown_column: str) -> StillhouseError:
    return StillhouseError(
        f"{path} has no column named label. If {unknown_column!r} holds the labels, rename it; "
        "if the images are unlabelled, remove it.",
        reason="no_label_column",
    )


def _infer_image_shape(positions: list[tuple[int, ...]], path: Path) -> tuple[int, ...]:
    if len({len(position) for position in positions}) != 1:
        raise StillhouseError(
            f"{path} has no pixel columns. Name them pixel0, pixel1 and so on, or 1x1, 1x2.",
            reason="no_image_column",
        )
    shape = tuple(max(axis) - min(axis) + 1 for axis in zip(*positions, strict=True))
    if math.prod(shape) != len(positions):
        raise StillhouseError(
            f"{path} has {len(positions):,} pixel columns, but their names span "
            f"{math.prod(shape):,}. Restore the missing columns.",
            reason="missing_pixel_columns",
        )
    return shape


def convert_arrow_column(column: Any) -> np.ndarray:
    """Return a numeric Arrow column without nulls as an array. `to_numpy` would import pandas."""
    contiguous_column = column.combine_chunks() if hasattr(column, "chunks") else column
    return np.from_dlpack(contiguous_column)


def stack_pixel_columns(columns: list[Any], image_shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of shape (N, *image_shape) from one Arrow column per pixel."""
    rows = np.array([convert_arrow_column(column) for column in columns]).T
    # Integers in [0, 255] need no scaling later, and take an eighth of the memory as uint8.
    fits_uint8 = rows.dtype.kind in "iu" and 0 <= rows.min() <= rows.max() <= 255
    dtype = np.uint8 if fits_uint8 else rows.dtype
    return rows.astype(dtype, order="C").reshape(-1, *image_shape)


def partition_by_split(batch: RecordBatch, split_cells: Any) -> Iterator[RecordBatch]:
    """Yield one batch for each value in `split_cells`, or `batch` itself if that is None."""
    if split_cells is None:
        yield batch
        return
    split_names = np.array([str(cell) for cell in split_cells])
    for split_name in dict.fromkeys(split_names.tolist()):
        indices = np.flatnonzero(split_names == split_name)
        yield replace(batch.take(indices), split=parse_split_name(batch.path, split_name))
