"""The prepared dataset in data/prepared: every image once, in source order, with its split."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES, Dataset, Split
from stillhouse.artifacts.sharded_array import ShardedImageArray
from stillhouse.utils.atomic import replace_entries
from stillhouse.utils.errors import StillhouseError, check_format_version

# Version 1 stored all pixels in images.npy, and had no digests.npy.
# Version 2 had no caveats and no groups.npy.
FORMAT_VERSION = 3

# What the prepare stage writes. about.json is last, so it exists only when the others are complete.
ENTRY_NAMES = (
    "pixels",
    "pixels.json",
    "ids.json",
    "files.json",
    "labels.npy",
    "source_labels.npy",
    "roles.npy",
    "digests.npy",
    "copies.npy",
    "sketches.npy",
    "groups.npy",
    "about.json",
)

NO_LABEL = -1
UNUSED_SPLIT_ID = -1  # the pipeline excludes the image
# The image is unlabelled, and is held out to measure a model's agreement with the teacher.
UNLABELLED_HOLDOUT_SPLIT_ID = -2

MAX_IN_MEMORY_BYTES = 2**29  # a larger image array is read from disk on demand
TARGET_SHARD_BYTES = 2**20  # the mean size of a file in pixels/
_MAX_SHARD_SIZE_FACTOR = 4  # the largest shard, as a multiple of the target


@dataclass(frozen=True)
class Caveat:
    """Evidence that the test accuracy overestimates the accuracy on new images.

    Attributes:
        kind: `fixed_camera` or `close_capture_times`.
        message: The finding, as a sentence.
        remedy: How to get an unbiased estimate, as a sentence.
    """

    kind: str
    message: str
    remedy: str


@dataclass(frozen=True, eq=False)
class PreparedDataset:
    """N images of one shape, each assigned to a pipeline split.

    Attributes:
        classes: Class names. Labels are indices into this list.
        samples: The source's splits, concatenated, followed by the images of `data.unlabelled`.
            An unlabelled sample has the label `NO_LABEL`.
        split_ids: int8, N. An index into `SPLIT_NAMES`, `UNUSED_SPLIT_ID` or
            `UNLABELLED_HOLDOUT_SPLIT_ID`.
        source_split_sizes: The length of each of the source's own splits, in order.
        fit: How images of other sizes are converted: `crop` or `resize`.
        notes: Messages about the data, for the report.
        unreadable: The error message for each skipped file, keyed by its path.
        fingerprint: A hash of everything that training reads. It is computed when saving.
        source_labels: The labels before `data.labels` masked any, for exports only. None means
            that they equal `samples.labels`.
        duplicate_group_ids: N integers. Near-duplicates have the same value.
        perceptual_hashes: int8, N×63. They identify these images in a later run.
        is_small_grayscale: Whether the source's images are small and grayscale, like digits.
        bit_depth: The number of significant bits in the source's files of 16 bits or more, or
            None if it had no such files.
        group_keys: uint64, N. Images of one `data.group` have the same value. None if it is unset.
        caveats: Findings that contradict a confidence interval for the test accuracy.
    """

    classes: list[str]
    samples: Split
    split_ids: np.ndarray
    source_split_sizes: dict[str, int]
    fit: str
    notes: list[str]
    unreadable: dict[str, str]
    fingerprint: str = ""
    source_labels: np.ndarray | None = None
    duplicate_group_ids: np.ndarray | None = None
    perceptual_hashes: np.ndarray | None = None
    is_small_grayscale: bool = True
    bit_depth: int | None = None
    group_keys: np.ndarray | None = None
    caveats: list[Caveat] = field(default_factory=list)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(height, width, channels)."""
        _, height, width, channels = self.samples.images.shape
        return height, width, channels

    @property
    def image_names(self) -> np.ndarray:
        """Each image's path in the source, or its id if the images are not separate files."""
        return self.samples.ids if self.samples.files is None else self.samples.files

    @property
    def unlabelled_holdout_indices(self) -> np.ndarray:
        return np.flatnonzero(self.split_ids == UNLABELLED_HOLDOUT_SPLIT_ID)

    def get_indices(self, *splits: str) -> np.ndarray:
        """Return the indices into `samples` of the named pipeline splits, in the order given."""
        split_ids = [SPLIT_NAMES.index(split) for split in splits]
        return np.concatenate([np.flatnonzero(self.split_ids == value) for value in split_ids])

    def get_labels(self, split: str) -> np.ndarray:
        assert self.samples.labels is not None
        return self.samples.labels[self.get_indices(split)]

    def get_image_hashes(self, indices: np.ndarray) -> np.ndarray:
        """Return a uint64 content hash of each image, independent of the rest of the dataset."""
        if self.samples.digests is not None:
            return self.samples.digests[indices]
        images = (self.samples.images[index] for index in indices)
        hashes = (hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
        return np.frombuffer(b"".join(hashes), "<u8")

    def get_group_keys(self, indices: np.ndarray) -> np.ndarray:
        """Return a uint64 key per image, which is distinct for each unless `data.group` is set."""
        return indices.astype(np.uint64) if self.group_keys is None else self.group_keys[indices]

    def describe_unreadable(self) -> str | None:
        """Return a sentence about the skipped files, or None if there are none."""
        if not self.unreadable:
            return None
        first_file = next(iter(self.unreadable))
        if len(self.unreadable) == 1:
            return f"1 unreadable image was skipped: {first_file}."
        return f"{len(self.unreadable):,} unreadable images were skipped, such as {first_file}."

    def __getitem__(self, split: str) -> Split:
        return self.samples.take(self.get_indices(split))

    def to_source_dataset(self) -> Dataset:
        """Return an in-memory dataset with the source's own splits, order and labels."""
        samples = self.samples
        if self.source_labels is not None:
            samples = replace(samples, labels=self.source_labels)
        splits = {}
        start = 0
        for name, size in self.source_split_sizes.items():
            split = samples.take(slice(start, start + size))
            is_labelled = split.labels is not None and (split.labels != NO_LABEL).all()
            splits[name] = Split(split.images, split.labels if is_labelled else None, split.ids)
            start += size
        return Dataset(self.classes, splits)


def save_prepared_dataset(dataset: PreparedDataset, directory: Path) -> None:
    """Replace the dataset in `directory`, and keep any other files there.

    The stored fingerprint is computed from the content.
    """
    samples = dataset.samples
    image_hashes = dataset.get_image_hashes(np.arange(len(samples)))
    fingerprinted_arrays = {
        "labels": np.asarray(samples.labels),
        "roles": dataset.split_ids,
        "digests": image_hashes,
    }
    optional_arrays = {
        "source_labels": dataset.source_labels,
        "copies": dataset.duplicate_group_ids,
        "sketches": dataset.perceptual_hashes,
        # Empty rather than absent without `data.group`, because DVC requires every output.
        "groups": np.empty(0, np.uint64) if dataset.group_keys is None else dataset.group_keys,
    }
    # images.npy is listed so that the pixels of a version 1 dataset are deleted.
    with replace_entries(directory, ("images.npy", *ENTRY_NAMES)) as temp_directory:
        shards = _save_shards(dataset, image_hashes, temp_directory / "pixels")
        for name, array in (fingerprinted_arrays | optional_arrays).items():
            if array is not None:
                np.save(temp_directory / f"{name}.npy", array)

        metadata = {
            "version": FORMAT_VERSION,
            "fingerprint": _compute_fingerprint(dataset, shards, fingerprinted_arrays),
            "classes": dataset.classes,
            "source_splits": dataset.source_split_sizes,
            "fit": dataset.fit,
            "notes": dataset.notes,
            "unreadable": dataset.unreadable,
            "small": dataset.is_small_grayscale,
            "depth": dataset.bit_depth,
            "caveats": [
                {"kind": caveat.kind, "message": caveat.message, "remedy": caveat.remedy}
                for caveat in dataset.caveats
            ],
        }
        shard_index = {"shape": dataset.image_shape, "files": shards}
        (temp_directory / "about.json").write_text(json.dumps(metadata, indent=1))
        (temp_directory / "pixels.json").write_text(json.dumps(shard_index))
        (temp_directory / "ids.json").write_text(json.dumps(list(samples.ids)))
        if samples.files is not None:
            (temp_directory / "files.json").write_text(json.dumps(list(samples.files)))


def _save_shards(
    dataset: PreparedDataset, image_hashes: np.ndarray, directory: Path
) -> list[tuple[str, int]]:
    """Write the images to files named by content hash. Return each name and image count."""
    directory.mkdir(parents=True)
    boundaries = _compute_shard_boundaries(image_hashes, math.prod(dataset.image_shape))
    shards = []
    for start, stop in pairwise(boundaries):
        images = np.ascontiguousarray(dataset.samples.images[start:stop])
        name = hashlib.sha256(images.data).hexdigest()[:24]
        np.save(directory / f"{name}.npy", images)
        shards.append((name, stop - start))
    return shards


def _compute_shard_boundaries(image_hashes: np.ndarray, bytes_per_image: int) -> list[int]:
    """Return the index of each shard's first image, followed by the image count.

    This is content-defined chunking: an inserted image changes only the shard that it joins, so
    DVC's cache keeps a single copy of the others.
    """
    image_count = len(image_hashes)
    target_length = max(1, TARGET_SHARD_BYTES // bytes_per_image)
    max_length = _MAX_SHARD_SIZE_FACTOR * target_length
    content_boundaries = np.flatnonzero(image_hashes % np.uint64(target_length) == 0).tolist()
    boundaries: list[int] = []
    for start, stop in pairwise([0, *content_boundaries, image_count]):
        boundaries.extend(range(start, stop, max_length))
    return [*boundaries, image_count]


def _compute_fingerprint(
    dataset: PreparedDataset, shards: list[tuple[str, int]], arrays: dict[str, np.ndarray]
) -> str:
    properties = [dataset.classes, dataset.image_shape, dataset.fit, dataset.bit_depth]
    digest = hashlib.sha256(json.dumps(properties).encode())
    for shard_name, _ in shards:
        digest.update(shard_name.encode())
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def load_prepared_dataset(directory: Path) -> PreparedDataset:
    """Load any format version. Images above `MAX_IN_MEMORY_BYTES` in total stay on disk.

    Raises:
        StillhouseError: If `directory` has no prepared dataset, or one of a newer version.
    """
    metadata_path = directory / "about.json"
    if not metadata_path.exists():
        raise StillhouseError(
            f"{directory} contains no prepared dataset. Run `stillhouse run prepare`.",
            reason="missing_artifact",
        )
    metadata = json.loads(metadata_path.read_text())
    check_format_version(directory, metadata["version"], FORMAT_VERSION)

    if metadata["version"] == 1:
        images = np.load(directory / "images.npy", mmap_mode="r")
    else:
        images = _load_shards(directory)
    files_path = directory / "files.json"
    samples = Split(
        images=images,
        labels=np.load(directory / "labels.npy"),
        ids=_load_strings(directory / "ids.json"),
        digests=_load_optional_array(directory / "digests.npy"),
        files=_load_strings(files_path) if files_path.exists() else None,
    )
    group_keys = _load_optional_array(directory / "groups.npy")
    return PreparedDataset(
        classes=metadata["classes"],
        samples=samples,
        split_ids=np.load(directory / "roles.npy"),
        source_split_sizes=metadata["source_splits"],
        fit=metadata["fit"],
        notes=metadata["notes"],
        unreadable=metadata["unreadable"],
        fingerprint=metadata["fingerprint"],
        source_labels=_load_optional_array(directory / "source_labels.npy"),
        duplicate_group_ids=_load_optional_array(directory / "copies.npy"),
        perceptual_hashes=_load_optional_array(directory / "sketches.npy"),
        group_keys=group_keys if group_keys is not None and len(group_keys) else None,
        # Earlier format versions lack these keys.
        is_small_grayscale=metadata.get("small", True),
        bit_depth=metadata.get("depth"),
        caveats=[
            Caveat(kind=entry["kind"], message=entry["message"], remedy=entry["remedy"])
            for entry in metadata.get("caveats", [])
        ],
    )


def _load_strings(path: Path) -> np.ndarray:
    return np.array(json.loads(path.read_text()), dtype=object)


def _load_optional_array(path: Path) -> np.ndarray | None:
    return np.load(path) if path.exists() else None


def _load_shards(directory: Path) -> Any:
    """Return the images as an `np.ndarray`, or as a `ShardedImageArray` if they are too large."""
    shard_index = json.loads((directory / "pixels.json").read_text())
    files = [directory / "pixels" / f"{name}.npy" for name, _ in shard_index["files"]]
    shapes = [(image_count, *shard_index["shape"]) for _, image_count in shard_index["files"]]
    images = ShardedImageArray(files, shapes)
    return images[:] if images.nbytes <= MAX_IN_MEMORY_BYTES else images
