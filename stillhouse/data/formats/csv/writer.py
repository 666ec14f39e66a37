"""Writing a dataset as CSV, with one column for each pixel."""

import csv
import io
from pathlib import Path

import numpy as np

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.data.codec.labels import make_numbered_classes
from stillhouse.data.codec.pixel_tables import make_pixel_column_names
from stillhouse.data.codec.records import iter_shards
from stillhouse.data.codec.split_names import infer_split
from stillhouse.data.codec.strings import escape_csv_formula
from stillhouse.utils.errors import StillhouseError

SINGLE_FILE_SUFFIXES = (".csv",)

_BLOCK_BYTES = 2**18
# Each pixel value as ",123" in four bytes, padded with NUL bytes that are deleted afterwards.
_PIXEL_CELLS = np.array([f",{value}" for value in range(256)], "S4").view(np.uint32)


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Write one file per split if `path` is a directory, otherwise all splits to that file."""
    if path.is_dir():
        for split_name, split in dataset.splits.items():
            _write_file(
                {split_name: split},
                path / f"{split_name}.csv",
                class_cells=None,
                has_split_column=False,
            )
        return
    # A single file has no manifest, so it needs columns for what its name and labels leave out.
    implied_splits = ([infer_split(path.name) or "train"], ["unlabelled"])
    has_split_column = list(dataset.splits) not in implied_splits
    _write_file(dataset.splits, path, _build_class_cells(dataset, path), has_split_column)


def _build_class_cells(dataset: Dataset, path: Path) -> list[str] | None:
    """Return the cell of the `class` column for each label, or None if no column is needed."""
    if dataset.classes == make_numbered_classes(len(dataset.classes)):
        return None
    used_labels = set()
    for split in dataset.splits.values():
        if split.labels is not None:
            used_labels.update(split.labels.tolist())
    for label, name in enumerate(dataset.classes):
        if label not in used_labels or not name.isprintable() or not name:
            raise StillhouseError(
                f"A single CSV file cannot store the class {name!r}, which has no images or no "
                f"printable name. Write a directory: remove .csv from {path.name}.",
                reason="unrepresentable_class",
            )
    # The reader removes one leading apostrophe.
    return [
        f"'{name}" if name.startswith("'") else escape_csv_formula(name) for name in dataset.classes
    ]


def _write_file(
    splits: dict[str, Split], path: Path, class_cells: list[str] | None, has_split_column: bool
) -> None:
    has_label_column = any(split.labels is not None for split in splits.values())
    header = make_pixel_column_names(*next(iter(splits.values())).images.shape[1:])
    if has_label_column:
        header.insert(0, "label")
    if class_cells:
        header.append("class")
    if has_split_column:
        header.append("split")

    with path.open("wb") as stream:
        stream.write(",".join(header).encode() + b"\n")
        for split_name, split in splits.items():
            split_cell = split_name if has_split_column else None
            for _, block in iter_shards(split, _BLOCK_BYTES):
                labels = [None] * len(block) if block.labels is None else block.labels.tolist()
                suffix_by_label = {
                    label: _encode_row_suffix(label, class_cells, split_cell)
                    for label in set(labels)
                }
                suffixes = [suffix_by_label[label] for label in labels]
                stream.write(_encode_rows(block.images, labels, suffixes, has_label_column))


def _encode_row_suffix(
    label: int | None, class_cells: list[str] | None, split_cell: str | None
) -> bytes:
    """Return what follows a row's pixels: its class and split cells, and the newline."""
    cells = []
    if class_cells:
        cells.append("" if label is None else class_cells[label])
    if split_cell:
        cells.append(split_cell)
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(["", *cells] if cells else [])
    return line.getvalue().encode()


def _encode_rows(
    images: np.ndarray, labels: list, suffixes: list[bytes], has_label_column: bool
) -> bytes:
    row_count = len(images)
    pixel_bytes = _PIXEL_CELLS.take(images.reshape(row_count, -1)).view(np.uint8)
    if not has_label_column:
        pixel_bytes[:, 0] = 0  # no comma before the first pixel
    label_cells = np.array([b"" if label is None else b"%d" % label for label in labels])
    label_bytes = label_cells.view(np.uint8).reshape(row_count, -1)
    suffix_bytes = np.array(suffixes).view(np.uint8).reshape(row_count, -1)
    return np.hstack([label_bytes, pixel_bytes, suffix_bytes]).tobytes().translate(None, b"\0")
