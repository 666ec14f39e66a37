"""The interface that every format implements, and the formats by name."""

import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from stillhouse.artifacts.dataset import Dataset
from stillhouse.config.data import FORMAT_NAMES
from stillhouse.data.codec.records import RecordBatch, SourceFiles


class Format(Protocol):
    """The members of a format's module.

    Every format is imported with the registry, so each imports its slow dependencies lazily.
    """

    @property
    def FILENAME_PATTERN(self) -> re.Pattern[str]:
        """A pattern whose `search` matches the names of this format's files."""

    @property
    def SINGLE_FILE_SUFFIXES(self) -> tuple[str, ...]:
        """The suffixes of an output path that select one file instead of a directory."""

    def matches_header(self, header: bytes, /) -> bool:
        """Return whether a file whose decompressed content starts with `header` has this format."""

    def read_batches(self, source: SourceFiles, /) -> Iterable[RecordBatch]:
        """Read the records of `source`. Encoded images and labels stay as they are stored."""

    def write_dataset(self, dataset: Dataset, path: Path, /) -> None:
        """Write into `path` if it is an existing directory; otherwise write one file at `path`."""


FORMATS: dict[str, Format] = {
    name: cast(Format, import_module(f"stillhouse.data.formats.{name}")) for name in FORMAT_NAMES
}
