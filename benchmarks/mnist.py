"""Reads MNIST without `stillhouse.data`, whose dependencies a GPU host may lack."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stillhouse.artifacts.dataset import SPLIT_NAMES, Split
from stillhouse.artifacts.prepared import PreparedDataset

TRAIN_IMAGE_COUNT = 60_000
TEST_IMAGE_COUNT = 10_000
PIXEL_MEAN = 0.1307  # of the training images, scaled to [0, 1]
PIXEL_STD = 0.3081


def load_mnist(directory: Path, validation_count: int = 4800) -> PreparedDataset:
    """Read the four official .gz files. The last `validation_count` training images validate."""
    images = _read_idx_files(directory, "images-idx3", header_bytes=16).reshape(-1, 28, 28, 1)
    labels = _read_idx_files(directory, "labels-idx1", header_bytes=8).astype(np.int64)
    split_sizes = TRAIN_IMAGE_COUNT - validation_count, validation_count, TEST_IMAGE_COUNT, 0
    return PreparedDataset(
        classes=list("0123456789"),
        samples=Split(images, labels, np.arange(len(labels))),
        split_ids=np.repeat(np.arange(len(SPLIT_NAMES), dtype=np.int8), split_sizes),
        source_split_sizes={},
        fit="crop",
        notes=[],
        unreadable={},
        fingerprint="mnist",
    )


def to_normalized_tensors(split: Split, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return float32 images N×1×H×W and their labels on `device`, as the baselines take them."""
    images = torch.tensor(split.images[..., 0], device=device)[:, None]
    return (images / 255 - PIXEL_MEAN) / PIXEL_STD, torch.tensor(split.labels, device=device)


def _read_idx_files(directory: Path, kind: str, header_bytes: int) -> np.ndarray:
    """Return the bytes of the training file followed by those of the test file."""
    arrays = []
    for prefix in ("train", "t10k"):
        content = gzip.decompress((directory / f"{prefix}-{kind}-ubyte.gz").read_bytes())
        arrays.append(np.frombuffer(content, np.uint8, offset=header_bytes))
    return np.concatenate(arrays)
