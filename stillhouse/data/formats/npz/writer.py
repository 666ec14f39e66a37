"""Writing .npz files in the layout of PaddlePaddle's distillation example.

`SPLIT_x` is float32 in [-1, 1], of shape N×C×H×W if the train split has soft labels and
N×(C*H*W) otherwise. `SPLIT_y` is N×1, and `SPLIT_y_soft` is N×classes. `SPLIT_ids` is present
only if the ids are not the default ones.
"""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from stillhouse.artifacts.dataset import Dataset, Split
from stillhouse.data.codec.manifest import MANIFEST_FILENAME, Manifest
from stillhouse.data.codec.pixels import BLOCK_SIZE
from stillhouse.data.codec.records import make_default_ids

SINGLE_FILE_SUFFIXES = (".npz",)

_MAX_ZIP_COMMENT_BYTES = 65535
_IMAGE_DTYPE = np.dtype("<f4")


def write_dataset(dataset: Dataset, path: Path) -> None:
    """Write all splits to the file `path`, or to data.npz if `path` is a directory."""
    output_path = path / "data.npz" if path.is_dir() else path
    has_soft_labels = "train" in dataset.splits and dataset["train"].soft_labels is not None
    with zipfile.ZipFile(output_path, "w") as archive:
        for split_name, split in dataset.splits.items():
            _write_split(archive, split_name, split, flatten_images=not has_soft_labels)
        # In the zip comment, the manifest adds no key to those that `np.load` lists.
        manifest_json = Manifest.from_dataset(dataset, "npz").to_bytes()
        if len(manifest_json) <= _MAX_ZIP_COMMENT_BYTES:
            archive.comment = manifest_json
        else:
            archive.writestr(zipfile.ZipInfo(MANIFEST_FILENAME), manifest_json)


def _write_split(
    archive: zipfile.ZipFile, split_name: str, split: Split, *, flatten_images: bool
) -> None:
    images = split.images.transpose(0, 3, 1, 2)
    image_count = len(images)
    shape = (image_count, images[0].size) if flatten_images else images.shape
    _write_blocks(archive, f"{split_name}_x", shape, _IMAGE_DTYPE, _iter_normalized_blocks(images))
    if split.labels is not None:
        _write_array(archive, f"{split_name}_y", split.labels.reshape(image_count, -1))
    if split.soft_labels is not None:
        _write_array(archive, f"{split_name}_y_soft", split.soft_labels.reshape(image_count, -1))
    if split.ids.tolist() != make_default_ids(split_name, 0, image_count):
        _write_array(archive, f"{split_name}_ids", split.ids.astype(str))


def _iter_normalized_blocks(images: np.ndarray) -> Iterator[np.ndarray]:
    """Yield uint8 `images` as float32 in [-1, 1], about `BLOCK_SIZE` values at a time."""
    images_per_block = max(1, BLOCK_SIZE // images[0].size)
    for start in range(0, len(images), images_per_block):
        block = images[start : start + images_per_block].astype(_IMAGE_DTYPE, order="C")
        block /= 127.5
        block -= 1
        yield block


def _write_array(archive: zipfile.ZipFile, key: str, array: np.ndarray) -> None:
    _write_blocks(archive, key, array.shape, array.dtype, [np.ascontiguousarray(array)])


def _write_blocks(
    archive: zipfile.ZipFile,
    key: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    blocks: Iterable[np.ndarray],
) -> None:
    """Write one .npy member whose data is the concatenation of the C-contiguous `blocks`."""
    # An explicit ZipInfo has a constant timestamp, which keeps the output reproducible.
    with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(member, header)
        for block in blocks:
            member.write(block.reshape(-1).view(np.uint8).data)
