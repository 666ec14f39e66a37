"""NumPy's .npz and .npy files."""

from stillhouse.data.formats.npz.reader import FILENAME_PATTERN, matches_header, read_batches
from stillhouse.data.formats.npz.writer import SINGLE_FILE_SUFFIXES, write_dataset

__all__ = [
    "FILENAME_PATTERN",
    "SINGLE_FILE_SUFFIXES",
    "matches_header",
    "read_batches",
    "write_dataset",
]
