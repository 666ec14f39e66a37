"""Pickled numpy arrays."""

from stillhouse.data.formats.pickle.reader import FILENAME_PATTERN, matches_header, read_batches
from stillhouse.data.formats.pickle.writer import SINGLE_FILE_SUFFIXES, write_dataset

__all__ = [
    "FILENAME_PATTERN",
    "SINGLE_FILE_SUFFIXES",
    "matches_header",
    "read_batches",
    "write_dataset",
]
