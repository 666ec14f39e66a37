"""`stillhouse.shards`: list, count and stream a directory of TFRecord shards without loading it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.data.codec.images import decode_image
from stillhouse.data.codec.labels import resolve_labels
from stillhouse.data.codec.manifest import load_manifest
from stillhouse.data.codec.records import SourceFiles, make_default_ids
from stillhouse.data.codec.split_names import infer_split
from stillhouse.data.codec.streams import wrap_read_errors
from stillhouse.data.formats import tfrecord
from stillhouse.data.formats.tfrecord.examples import ImageExample, read_examples
from stillhouse.data.formats.tfrecord.framing import read_records
from stillhouse.data.integrity import check_shards_complete
from stillhouse.data.locate import list_visible_files
from stillhouse.utils.errors import StillhouseError


class Record(NamedTuple):
    image: np.ndarray  # uint8 (H, W, C)
    label: int | None  # a zero-based index into `Shards.classes`
    id: str


class _LabelScan(NamedTuple):
    class_names: list[str]
    is_label_zero_unused: bool


def shards(folder: str | os.PathLike[str]) -> Shards:
    """Open a directory of TFRecord shards, to list, count and stream them without loading them."""
    return Shards(Path(folder))


class Shards:
    """A directory of TFRecord shards.

    As in TensorFlow's Inception scripts, a file's name determines its subset. Test data may
    therefore be in the subset `validation`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths_by_subset: dict[str, list[Path]] = {}
        relative_paths = list_visible_files(folder) if folder.is_dir() else []
        for relative_path in relative_paths:
            if tfrecord.FILENAME_PATTERN.search(relative_path):
                subset = infer_split(relative_path) or "train"
                self._paths_by_subset.setdefault(subset, []).append(folder / relative_path)

    @property
    def subsets(self) -> list[str]:
        return [name for name in SPLIT_NAMES if name in self._paths_by_subset]

    @cached_property
    def classes(self) -> list[str]:
        """The class names, from the export's manifest or else from a scan of all records."""
        manifest = load_manifest(self.folder)
        return manifest.classes if manifest else self._label_scan.class_names

    @property
    def num_classes(self) -> int:
        """The number of classes, excluding the background class that Inception adds."""
        return len(self.classes)

    def files(self, subset: str) -> list[Path]:
        """Return the shards of `subset`. Raise `StillhouseError` if any or all are missing."""
        if subset not in self._paths_by_subset:
            raise StillhouseError(self.missing_message(subset), reason="missing_subset")
        paths = list(self._paths_by_subset[subset])
        check_shards_complete(paths)
        return paths

    def examples_per_epoch(self, subset: str) -> int:
        """Count the records of `subset`, without decoding them."""
        return sum(1 for path in self.files(subset) for _ in read_records(path))

    def records(self, subset: str) -> Iterator[Record]:
        """Iterate over the images of `subset`, decoded one at a time, with their CRCs verified."""
        # Not a generator itself, so that a missing shard raises before the first iteration.
        return self._iter_records(subset, self.files(subset))

    def missing_message(self, subset: str) -> str:
        """Return the error message for a missing `subset`, with the command that creates it."""
        available = f" It has: {', '.join(self.subsets)}." if self.subsets else ""
        return (
            f"{self.folder} has no {subset} shards.{available} Create them with "
            f"`stillhouse convert SOURCE {self.folder} --to tfrecord`."
        )

    def _iter_records(self, subset: str, paths: list[Path]) -> Iterator[Record]:
        examples = ((path, example) for path in paths for example in read_examples(path))
        for index, (path, example) in enumerate(examples):
            with wrap_read_errors(path):
                content = example.image
                image = decode_image(content) if isinstance(content, bytes) else content
            record_id = example.id or make_default_ids(subset, index, 1)[0]
            yield Record(image, self._get_zero_based_label(example), record_id)

    def _get_zero_based_label(self, example: ImageExample) -> int | None:
        if example.label is None or not example.label_offset:
            return example.label
        # Only Stillhouse's exports store a split, and they count from 1. Other files may not.
        is_one_based = bool(example.split) or self._label_scan.is_label_zero_unused
        return example.label - 1 if is_one_based else example.label

    @cached_property
    def _label_scan(self) -> _LabelScan:
        """The result of one pass over all records that decodes no image."""
        subsets = self.subsets or ["train"]  # without any shards, `files` raises
        paths = [path for subset in subsets for path in self.files(subset)]
        relative_paths = [path.relative_to(self.folder).as_posix() for path in paths]
        batches = [
            replace(batch, images=[], ids=None)
            for batch in tfrecord.read_batches(SourceFiles(self.folder, relative_paths))
        ]
        is_label_zero_unused = all(
            batch.labels.min() > 0 for batch in batches if batch.labels is not None
        )
        class_names, _ = resolve_labels(batches)
        return _LabelScan(class_names, is_label_zero_unused)
