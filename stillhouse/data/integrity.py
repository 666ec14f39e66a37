"""Checks that a source's files form one complete dataset: nothing missing, nothing mixed in."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from stillhouse.data.codec.manifest import MANIFEST_FILENAME, load_manifest
from stillhouse.data.codec.records import RecordBatch
from stillhouse.utils.errors import StillhouseError

_SHARD_NAME_PATTERN = re.compile(r"(?P<prefix>.*?)(?P<index>\d+)-of-(?P<count>\d+)")


def check_shards_complete(paths: Iterable[Path]) -> None:
    """Raise if a series of files named like `train-00000-of-00008` lacks a shard."""
    indices_by_series: dict[tuple[Path, str, str], set[int]] = defaultdict(set)
    for path in paths:
        match = _SHARD_NAME_PATTERN.match(path.name)
        if match:
            indices_by_series[path.parent, match["prefix"], match["count"]].add(int(match["index"]))

    for (directory, prefix, padded_count), indices in indices_by_series.items():
        shard_count = int(padded_count)
        if len(indices) < shard_count:
            missing_index = next(index for index in range(shard_count) if index not in indices)
            missing_name = f"{prefix}{missing_index:0{len(padded_count)}}-of-{padded_count}"
            raise StillhouseError(
                f"{directory} has {len(indices)} of {shard_count} shards: "
                f"{missing_name} is missing. Copy or download it again.",
                reason="missing_shard",
            )


def check_exports_complete(paths: Iterable[Path], image_counts: dict[Path, int]) -> None:
    """Compare each directory of `paths` with its export manifest, if it has one.

    Args:
        image_counts: The number of images that were read from each file.
    """
    for directory in sorted({path.parent for path in paths}):
        manifest = load_manifest(directory)
        if manifest is None:
            continue
        # A file that was compressed after the export has the listed name as its stem.
        existing_names = {name for path in directory.iterdir() for name in (path.name, path.stem)}
        for name in manifest.files:
            if name not in existing_names:
                raise StillhouseError(
                    f"{directory / name} is missing. Copy it again or, if you removed it "
                    f"intentionally, delete {MANIFEST_FILENAME}.",
                    reason="missing_export_file",
                )
        listed_names = set(manifest.files)
        image_count = sum(
            count
            for path, count in image_counts.items()
            if path.parent == directory and {path.name, path.stem} & listed_names
        )
        manifest.check_image_count(directory, image_count)


def check_column_lengths(batch: RecordBatch) -> None:
    """Raise unless every column of `batch` has one entry per image."""
    for column_name, column in batch.get_array_columns().items():
        if column_name == "soft_labels" and column.ndim != 2:
            raise StillhouseError(
                f"{batch.path} has soft labels of shape {column.shape}; expected N×classes.",
                reason="invalid_soft_labels",
            )
        if len(column) != len(batch):
            raise StillhouseError(
                f"{batch.path} has {len(batch):,} images but {len(column):,} "
                f"{column_name.replace('_', ' ')}. Check that they come from the same dataset.",
                reason="length_mismatch",
            )


def check_single_series(split_name: str, batches: list[RecordBatch]) -> None:
    """Raise unless the files of a labelled split have names that differ only by a number."""
    if split_name == "unlabelled":
        return
    path_by_series = {_get_series_key(batch.path): batch.path for batch in batches}
    if len(path_by_series) > 1:
        first_path, second_path, *_ = path_by_series.values()
        raise StillhouseError(
            f"{first_path} and {second_path} would both be the {split_name} split. Specify one of "
            f"them or, to concatenate them, number their names: {split_name}-1 and {split_name}-2.",
            reason="ambiguous_split_files",
        )


def _get_series_key(path: Path) -> tuple[Path, str]:
    match = _SHARD_NAME_PATTERN.match(path.name)
    if match:
        return path.parent, f"{match['prefix']}of-{match['count']}"
    return path.parent, re.sub(r"\d+", "", path.name)
