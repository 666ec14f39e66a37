"""Reading pickles: an array, `(x, y)`, two or three such pairs, a CIFAR batch or a dict."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.data.codec.array_keys import read_keyed_arrays
from stillhouse.data.codec.labels import to_label_vector
from stillhouse.data.codec.manifest import Manifest, parse_manifest
from stillhouse.data.codec.pixels import convert_to_images
from stillhouse.data.codec.records import RecordBatch, SourceFiles
from stillhouse.data.codec.split_names import parse_split_name
from stillhouse.data.codec.streams import COMPRESSION_SUFFIX_PATTERN, open_decompressed
from stillhouse.data.formats.pickle.unpickler import ArrayStub, load_restricted, to_array, to_str
from stillhouse.utils.errors import StillhouseError

FILENAME_PATTERN = re.compile(
    rf"(\.pkl|\.pickle|\.p|^data_batch_\d+|^test_batch){COMPRESSION_SUFFIX_PATTERN}", re.IGNORECASE
)

# By a CIFAR batch's labels key: the metadata file, and the key of the class names in that file.
_CIFAR_METADATA = {
    "labels": ("batches.meta", "label_names"),  # CIFAR-10
    "fine_labels": ("meta", "fine_label_names"),  # CIFAR-100
}
_CIFAR_METADATA_FILENAMES = {filename for filename, _ in _CIFAR_METADATA.values()}
_SPLITS_BY_PAIR_COUNT = {2: ("train", "test"), 3: ("train", "validation", "test")}


def matches_header(header: bytes) -> bool:
    """Return whether `header` starts with the PROTO opcode of protocols 2 to 5."""
    return re.match(rb"\x80[\x02-\x05]", header) is not None


def read_batches(source: SourceFiles) -> list[RecordBatch]:
    """Return one batch for each split of each file, without executing pickled code."""
    batches = []
    for path, split in source:
        if path.name in _CIFAR_METADATA_FILENAMES:
            continue
        with open_decompressed(path) as stream:
            content = load_restricted(path, stream)
            if stream.read(1) == b"{":  # a single-file export has its manifest after the pickle
                manifest = parse_manifest(b"{" + stream.read(), path)
                batches += _parse_export(path, content, manifest)
            else:
                batches += _parse_content(path, split, content)
    return convert_to_images(batches, source.options.depth)


def _parse_export(path: Path, content: Any, manifest: Manifest) -> list[RecordBatch]:
    pairs = content if len(manifest.split_sizes) > 1 else [content]
    batches = []
    for split_name, pair in zip(manifest.split_sizes, pairs, strict=True):
        batch = _parse_pair(path, parse_split_name(path, split_name), pair)
        batches.append(replace(batch, classes=manifest.classes))
    return batches


def _parse_content(path: Path, split: str | None, content: Any) -> list[RecordBatch]:
    if isinstance(content, dict):
        return _parse_dict(path, split, _decode_keys(content))
    if isinstance(content, ArrayStub):
        return [RecordBatch(path, split, content.build())]
    if _is_pair_per_split(content):
        split_names = _SPLITS_BY_PAIR_COUNT[len(content)]
        return [
            _parse_pair(path, split_name, pair)
            for split_name, pair in zip(split_names, content, strict=True)
        ]
    if _is_pair(content):
        return [_parse_pair(path, split, content)]
    raise StillhouseError(
        f"{path} holds a {type(content).__name__} that is not a dataset. Pickle `(x, y)`, or "
        "one such pair for each of train, validation and test.",
        reason="unknown_pickle_structure",
    )


def _is_pair(value: Any) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return isinstance(value[0], ArrayStub | list)


def _is_pair_per_split(value: Any) -> bool:
    if not isinstance(value, tuple | list) or len(value) not in _SPLITS_BY_PAIR_COUNT:
        return False
    return all(map(_is_pair, value))


def _parse_pair(path: Path, split: str | None, pair: Any) -> RecordBatch:
    images, labels = pair
    if labels is not None:
        labels = to_label_vector(to_array(labels, path), path)
    return RecordBatch(path, split, to_array(images, path), labels)


def _parse_dict(path: Path, split: str | None, content: dict[str, Any]) -> list[RecordBatch]:
    def load_array(key: str) -> np.ndarray:
        return to_array(content[key], path)

    labels_key = next((key for key in _CIFAR_METADATA if key in content), None)
    if labels_key and "data" in content:
        flat_images = load_array("data")
        if flat_images.shape[1:] == (3 * 32 * 32,):
            images = flat_images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            labels = to_label_vector(load_array(labels_key), path)
            class_names = _read_cifar_class_names(path, labels_key)
            return [RecordBatch(path, split, images, labels, classes=class_names)]
    return read_keyed_arrays(path, split, content, load_array, load_array)


def _read_cifar_class_names(batch_path: Path, labels_key: str) -> list[str] | None:
    filename, names_key = _CIFAR_METADATA[labels_key]
    path = batch_path.with_name(filename)
    if not path.is_file():
        return None
    with open_decompressed(path) as stream:
        metadata = _decode_keys(load_restricted(path, stream))
        return [to_str(name) for name in metadata[names_key]]


def _decode_keys(content: dict[Any, Any]) -> dict[str, Any]:
    return {to_str(key): value for key, value in content.items()}
