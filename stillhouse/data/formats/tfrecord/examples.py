"""Parsing `tf.train.Example` records with the features of Inception, TFDS or raw pixels."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stillhouse.data.codec.streams import wrap_read_errors
from stillhouse.data.formats.tfrecord.framing import read_records
from stillhouse.data.formats.tfrecord.schema import (
    MANIFEST_KEY,
    SOFT_LABELS_KEY,
    SPLIT_KEY,
    get_example_class,
)
from stillhouse.utils.errors import StillhouseError

_IMAGE_KEYS = ("image/encoded", "image", "image_raw", "img")
_INCEPTION_LABEL_KEY = "image/class/label"
_OTHER_LABEL_KEYS = ("label", "labels", "class", "target", "category", "y")
_NON_LABEL_KEY_PATTERN = re.compile(
    r"(image/)?(height|width|depth|channels|rows|cols|shape|id|index)"
)
_TFDS_NO_LABEL = -1
# PNG, and JPEG that starts with a JFIF, EXIF, Adobe or quantization table segment.
_IMAGE_FILE_SIGNATURES = (
    b"\x89PNG\r\n",
    *(b"\xff\xd8\xff" + marker for marker in (b"\xe0", b"\xe1", b"\xee", b"\xdb")),
)


class ImageExample(NamedTuple):
    """One parsed record. A string or bytes field is empty if its feature is absent."""

    image: bytes | np.ndarray  # an encoded image, or uint8 H×W×C
    label: int | None  # as stored, before `label_offset` is subtracted
    label_offset: int  # 1 for Inception's features, which reserve label 0 for the background
    label_name: str
    id: str
    split: str
    soft_labels: list[float] | None
    manifest: bytes  # only in the first record of a single-file export


def read_examples(path: Path) -> Iterator[ImageExample]:
    """Yield the records of one file, without decoding their images.

    Raises:
        StillhouseError: If the file is corrupt, or a record's image or label is ambiguous.
    """
    parse_example = get_example_class().FromString
    with wrap_read_errors(path):
        for index, record in enumerate(read_records(path)):
            features = parse_example(record).features.feature
            manifest_json = _get_bytes(features, MANIFEST_KEY) if index == 0 else b""
            yield _parse_features(features, path, manifest_json)


def _parse_features(features: Any, path: Path, manifest_json: bytes) -> ImageExample:
    label_feature = features.get(_INCEPTION_LABEL_KEY)
    label_offset = 1
    if label_feature is None:
        label_feature = _find_other_label_feature(features, path)
        label_offset = 0
    label = None if label_feature is None else _parse_label(label_feature, path)

    image = _parse_image(features, path)
    label_name = _get_bytes(features, "image/class/text").decode(errors="replace")
    image_id = _get_bytes(features, "image/filename").decode(errors="replace")
    split = _get_bytes(features, SPLIT_KEY).decode()
    soft_labels_feature = features.get(SOFT_LABELS_KEY)
    soft_labels = None if soft_labels_feature is None else soft_labels_feature.float_list.value[:]
    return ImageExample(
        image, label, label_offset, label_name, image_id, split, soft_labels, manifest_json
    )


def _find_other_label_feature(features: Any, path: Path) -> Any:
    """Return the label feature, or None if the record has no integer that could be a label."""
    for key in _OTHER_LABEL_KEYS:
        if key in features:
            return features[key]
    candidate_keys = [
        key
        for key in features
        if len(features[key].int64_list.value) == 1 and not _NON_LABEL_KEY_PATTERN.fullmatch(key)
    ]
    if candidate_keys:
        raise StillhouseError(
            f"{path} has no feature named label. If {min(candidate_keys)!r} holds the labels, "
            "rename it; if the images have none, remove it.",
            reason="no_label_column",
        )
    return None


def _parse_label(feature: Any, path: Path) -> int | None:
    values = feature.int64_list.value
    if len(values) != 1:
        raise StillhouseError(
            f"{path} has a record with {len(values)} integer labels. Stillhouse takes one class "
            "for each image, not multi-label data.",
            reason="multi_label",
        )
    label = values[0]
    return None if label == _TFDS_NO_LABEL else label


def _get_bytes(features: Any, key: str) -> bytes:
    feature = features.get(key)
    return b"" if feature is None else feature.bytes_list.value[0]


def _parse_image(features: Any, path: Path) -> bytes | np.ndarray:
    for key in _IMAGE_KEYS:
        feature = features.get(key)
        if feature is None:
            continue
        content = feature.bytes_list.value[0]
        # TensorFlow's tutorials use image_raw both for raw pixels and for encoded images.
        if key == "image_raw" and not content.startswith(_IMAGE_FILE_SIGNATURES):
            return _parse_raw_pixels(content, features)
        return content
    raise StillhouseError(
        f"{path} has records with the features {', '.join(sorted(features)) or '(none)'}. "
        f"Store the image as one of {', '.join(_IMAGE_KEYS)}.",
        reason="no_image_column",
    )


def _parse_raw_pixels(content: bytes, features: Any) -> np.ndarray:
    value_lists = [features[key].int64_list.value for key in ("height", "width", "depth")]
    shape = [values[0] if values else 0 for values in value_lists]
    if min(shape) < 1 or shape[2] not in (1, 3):
        raise ValueError("image_raw needs a height, a width and a depth of 1 or 3")
    return np.frombuffer(content, np.uint8).reshape(shape)
