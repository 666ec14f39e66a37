"""CSV: one image in each row, with or without a header and a label."""

from stillhouse.data.formats.csv.reader import FILENAME_PATTERN, matches_header, read_batches
from stillhouse.data.formats.csv.writer import SINGLE_FILE_SUFFIXES, write_dataset

__all__ = [
    "FILENAME_PATTERN",
    "SINGLE_FILE_SUFFIXES",
    "matches_header",
    "read_batches",
    "write_dataset",
]
