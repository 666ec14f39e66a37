"""Writing TFRecord shards with Inception's features, PNG images and labels that start at 1."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.data.codec.manifest import Manifest
from stillhouse.data.codec.png import encode_pngs
from stillhouse.data.codec.records import MAX_BATCH_RECORDS, iter_shards
from stillhouse.data.formats.tfrecord.framing import frame_record
from stillhouse.data.formats.tfrecord.schema import (
    MANIFEST_KEY,
    SOFT_LABELS_KEY,
    SPLIT_KEY,
    get_example_class,
)

SINGLE_FILE_SUFFIXES = (".tfrecord", ".tfrecords")

# Shards are small enough for readers to interleave, and number at most Inception's 1,024.
_TARGET_SHARD_BYTES = 6 * 2**20
_MAX_SHARD_COUNT = 1024
# A message is reused for speed, but its arena keeps every value it has held. It is therefore
# replaced after this many bytes of pixels.
_MAX_BYTES_PER_MESSAGE = 2**24


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Write shards into a directory, or one file whose first record holds the manifest."""
    is_sharded = path.is_dir()
    manifest_json = b"" if is_sharded else Manifest.from_dataset(dataset, "tfrecord").to_bytes()
    for split_name, split in dataset.splits.items():
        # Inception has no test subset. Each record stores its true split under `SPLIT_KEY`.
        subset = split_name
        if split_name == "test" and "validation" not in dataset.splits:
            subset = "validation"
        shard_bytes = max(_TARGET_SHARD_BYTES, split.images.nbytes // (_MAX_SHARD_COUNT - 1))
        for shard_name, shard in iter_shards(split, shard_bytes):
            output_path = path / f"{subset}-{shard_name}" if is_sharded else path
            records = _serialize_split(split_name, shard, dataset.classes, manifest_json)
            with output_path.open("ab") as stream:
                stream.writelines(map(frame_record, records))
            manifest_json = b""


def _serialize_split(
    split_name: str, split: Split, class_names: list[str], manifest_json: bytes
) -> Iterator[bytes]:
    """Yield a serialized example for each image. Only the first holds `manifest_json`."""
    encoded_class_names = [name.encode() for name in class_names]
    images_per_message = min(MAX_BATCH_RECORDS, _MAX_BYTES_PER_MESSAGE // split.images[0].size)
    images_per_message = max(1, images_per_message)
    start = 0
    while start < len(split):
        stop = start + (1 if manifest_json else images_per_message)
        example = _build_template(split_name, split, manifest_json)
        yield from _serialize_images(example, split.take(slice(start, stop)), encoded_class_names)
        start = stop
        manifest_json = b""


def _build_template(split_name: str, split: Split, manifest_json: bytes) -> Any:
    """Return an example with the features that are the same for every image."""
    _, height, width, channels = split.images.shape
    example = get_example_class()()
    features = example.features.feature
    features["image/height"].int64_list.value.append(height)
    features["image/width"].int64_list.value.append(width)
    features["image/channels"].int64_list.value.append(channels)
    features["image/colorspace"].bytes_list.value.append(b"RGB" if channels == 3 else b"GRAY")
    features["image/format"].bytes_list.value.append(b"PNG")
    features[SPLIT_KEY].bytes_list.value.append(split_name.encode())
    if manifest_json:
        features[MANIFEST_KEY].bytes_list.value.append(manifest_json)
    return example


def _serialize_images(example: Any, split: Split, class_names: list[bytes]) -> Iterator[bytes]:
    """Overwrite the per-image features of `example` for each image, and yield it serialized."""
    features = example.features.feature
    image_values = features["image/encoded"].bytes_list.value
    image_values.append(b"")
    filename_values = features["image/filename"].bytes_list.value
    filename_values.append(b"")
    if split.labels is not None:
        labels = split.labels.tolist()
        label_values = features["image/class/label"].int64_list.value
        label_values.append(0)
        class_name_values = features["image/class/text"].bytes_list.value
        class_name_values.append(b"")
    if split.soft_labels is not None:
        soft_label_values = features[SOFT_LABELS_KEY].float_list.value

    pngs = encode_pngs(split.images)
    for index, (png, image_id) in enumerate(zip(pngs, split.ids, strict=True)):
        image_values[0] = png
        filename_values[0] = image_id.encode()
        if split.labels is not None:
            label_values[0] = labels[index] + 1  # Inception reserves 0 for the background
            class_name_values[0] = class_names[labels[index]]
        if split.soft_labels is not None:
            soft_label_values[:] = split.soft_labels[index].tolist()
        yield example.SerializeToString(deterministic=True)
