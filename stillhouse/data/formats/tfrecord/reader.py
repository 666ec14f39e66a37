"""Reading TFRecord shards as written by Inception, TFDS and TensorFlow's old MNIST script."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from stillhouse.data.codec.manifest import parse_manifest
from stillhouse.data.codec.records import (
    MAX_BATCH_BYTES,
    MAX_BATCH_RECORDS,
    RecordBatch,
    SourceFiles,
    to_object_array,
)
from stillhouse.data.codec.split_names import parse_split_name
from stillhouse.data.codec.streams import COMPRESSION_SUFFIX_PATTERN, wrap_read_errors
from stillhouse.data.codec.text_tables import read_text
from stillhouse.data.formats.tfrecord.examples import ImageExample, read_examples
from stillhouse.data.formats.tfrecord.framing import is_record_header
from stillhouse.utils.errors import StillhouseError

FILENAME_PATTERN = re.compile(
    rf"(\.tfrec(ords?)?|-\d+-of-\d+){COMPRESSION_SUFFIX_PATTERN}", re.IGNORECASE
)

_TFDS_SHARD_PATTERN = re.compile(r"-(?P<split>\w+)\.tfrecord-(?P<index>\d+)-of-")


def matches_header(header: bytes) -> bool:
    return is_record_header(header)


def read_batches(source: SourceFiles) -> Iterator[RecordBatch]:
    """Stream the records of each file in batches of bounded size.

    Raises:
        StillhouseError: If a file is corrupt, or its record count differs from the one in its
            manifest or in TFDS's dataset_info.json.
    """
    for path, split in source:
        yield from _read_file(path, split)


def _read_file(path: Path, default_split: str | None) -> Iterator[RecordBatch]:
    class_names = _read_tfds_class_names(path)
    expected_count = _read_tfds_shard_length(path)
    manifest = None
    record_count = 0
    for examples in _group_examples(path):
        if examples[0].manifest:
            manifest = parse_manifest(examples[0].manifest, path)
            class_names = manifest.classes
        with wrap_read_errors(path):
            batch = _build_batch(path, default_split, examples)
        yield replace(batch, classes=class_names, start_index=record_count)
        record_count += len(examples)

    if manifest is not None:
        manifest.check_image_count(path, record_count)
    if expected_count is not None and record_count != expected_count:
        raise StillhouseError(
            f"{path} holds {record_count:,} images, but dataset_info.json says "
            f"{expected_count:,}. Download it again.",
            reason="image_count_mismatch",
        )


def _read_tfds_class_names(shard_path: Path) -> list[str] | None:
    path = shard_path.with_name("label.labels.txt")
    return read_text(path).splitlines() if path.is_file() else None


def _read_tfds_shard_length(shard_path: Path) -> int | None:
    path = shard_path.with_name("dataset_info.json")
    match = _TFDS_SHARD_PATTERN.search(shard_path.name)
    if not match or not path.is_file():
        return None
    shard_length = None
    with wrap_read_errors(path):
        for split_info in json.loads(path.read_bytes()).get("splits", []):
            if split_info["name"] == match["split"] and "shardLengths" in split_info:
                shard_length = int(split_info["shardLengths"][int(match["index"])])
    return shard_length


def _group_examples(path: Path) -> Iterator[list[ImageExample]]:
    """Yield runs of consecutive examples that fit into one `RecordBatch`."""
    for _, compatible_examples in groupby(read_examples(path), _get_batch_key):
        examples = []
        byte_count = 0
        for example in compatible_examples:
            examples.append(example)
            image = example.image
            byte_count += len(image) if isinstance(image, bytes) else image.size
            if len(examples) == MAX_BATCH_RECORDS or byte_count > MAX_BATCH_BYTES:
                yield examples
                examples = []
                byte_count = 0
        if examples:
            yield examples


def _get_batch_key(example: ImageExample) -> tuple[object, ...]:
    """Return the properties that all examples of a batch must share."""
    return example.split, example.label is None, example.label_offset, example.soft_labels is None


def _build_batch(
    path: Path, default_split: str | None, examples: list[ImageExample]
) -> RecordBatch:
    first_example = examples[0]
    split = parse_split_name(path, first_example.split) if first_example.split else default_split
    labels = soft_labels = None
    if first_example.label is not None:
        labels = np.array([example.label for example in examples])
    if first_example.soft_labels is not None:
        soft_labels = np.array([example.soft_labels for example in examples], np.float32)
    return RecordBatch(
        path,
        split,
        images=[example.image for example in examples],
        labels=labels,
        ids=to_object_array([example.id for example in examples]),
        soft_labels=soft_labels,
        label_names=to_object_array([example.label_name for example in examples]),
        label_offset=first_example.label_offset,
    )
