"""The format of release/history.csv, which has a row for each decision."""

import csv
import io
from collections.abc import Iterable

type HistoryRow = dict[str, str]

# Version 0.2.0 wrote the columns up to `reason`.
COLUMNS = (
    "time",
    "decision",
    "model",
    "test_accuracy",
    "test_images",
    "candidate",
    "reason",
    "has_training_record",
    "change",
)
_REQUIRED_COLUMNS = COLUMNS[:7]


def parse_history(content: bytes) -> list[HistoryRow]:
    """Return the complete rows, with all of `COLUMNS`. A truncated row is left out."""
    text = content.decode("utf-8-sig", errors="replace")
    reader = csv.DictReader(io.StringIO(text, newline=""))
    return [
        {column: row.get(column) or "" for column in COLUMNS}
        for row in reader
        if all(row.get(column) is not None for column in _REQUIRED_COLUMNS)
    ]


def encode_history(rows: Iterable[HistoryRow]) -> bytes:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode(errors="replace")


def merge_histories(first: list[HistoryRow], second: list[HistoryRow]) -> list[HistoryRow]:
    """Return the rows of both in order of time. If `second` adds none, that is `first` as it is."""
    known_rows = {tuple(row.values()) for row in first}
    new_rows = [row for row in second if tuple(row.values()) not in known_rows]
    return sorted([*first, *new_rows], key=lambda row: row["time"]) if new_rows else first
