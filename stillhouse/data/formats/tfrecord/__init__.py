"""TFRecord files of `tf.train.Example` records, without TensorFlow."""

from stillhouse.data.formats.tfrecord.reader import FILENAME_PATTERN, matches_header, read_batches
from stillhouse.data.formats.tfrecord.writer import SINGLE_FILE_SUFFIXES, write_dataset

__all__ = [
    "FILENAME_PATTERN",
    "SINGLE_FILE_SUFFIXES",
    "matches_header",
    "read_batches",
    "write_dataset",
]
