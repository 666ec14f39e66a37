"""Manifests of the images that a model was trained on, to keep them out of its evaluation.

A manifest is named after the fingerprint of its dataset, which a model's metadata records. Its
perceptual hashes can be inverted to low-resolution images, so it is as private as the dataset.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stillhouse.artifacts.prepared import PreparedDataset, load_prepared_dataset
from stillhouse.artifacts.soft_labels import TRANSFER_SPLITS
from stillhouse.artifacts.tensors import load_tensors, save_tensors
from stillhouse.data.manifest_paths import LEGACY_MANIFEST_DIRECTORY, get_manifest_path
from stillhouse.data.preparation.near_duplicates import normalize_hashes
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)

_ARTIFACT_KIND = "seen"
_MAX_SIMILARITY_MATRIX_ELEMENTS = 2**25

# The cosine similarity of perceptual hashes from which an image is a near-duplicate. Where distinct
# images are more alike, as from a fixed camera, the threshold is raised until it matches only
# `_FALSE_MATCH_RATE` of the dataset's own held-out images.
_MIN_PHOTOGRAPH_THRESHOLD = 0.9
_MIN_SMALL_GRAYSCALE_THRESHOLD = 0.985
_MAX_THRESHOLD = 0.995  # a re-encoded copy still reaches this
_FALSE_MATCH_RATE = 0.01
_MAX_CALIBRATION_IMAGES = 1000


@dataclass(frozen=True, eq=False)
class TrainingManifest:
    """The hashes of a dataset's train and unlabelled splits.

    Attributes:
        digests: uint64 (N,), the content hash of each training image.
        perceptual_hashes: int8 (N, 63), in the same order.
        holdout_digests: The content hashes of the validation and test images that have no
            near-duplicate in training.
        similarity_threshold: The cosine similarity of perceptual hashes that counts as a match.
    """

    digests: np.ndarray
    perceptual_hashes: np.ndarray
    holdout_digests: np.ndarray
    similarity_threshold: float

    def match_images(self, digests: np.ndarray, perceptual_hashes: np.ndarray | None) -> np.ndarray:
        """Return bool (N,): whether each image is a training image or a near-duplicate of one.

        Without `perceptual_hashes`, only exact copies match.
        """
        is_match = np.isin(digests, self.digests)
        if perceptual_hashes is not None:
            is_unknown = ~is_match & ~np.isin(digests, self.holdout_digests)
            similarities = _compute_max_similarities(
                perceptual_hashes[is_unknown], self.perceptual_hashes
            )
            is_match[is_unknown] = similarities >= self.similarity_threshold
        return is_match


def build_training_manifest(dataset: PreparedDataset) -> TrainingManifest | None:
    """Return the manifest of `dataset`, or None for format version 1, which lacks the hashes."""
    group_ids = dataset.duplicate_group_ids
    if dataset.perceptual_hashes is None or group_ids is None:
        return None
    train_indices = dataset.get_indices(*TRANSFER_SPLITS)
    holdout_indices = dataset.get_indices("validation", "test")
    has_training_duplicate = np.isin(group_ids[holdout_indices], group_ids[train_indices])
    holdout_indices = holdout_indices[~has_training_duplicate]
    train_hashes = dataset.perceptual_hashes[train_indices]

    stride = len(holdout_indices) // _MAX_CALIBRATION_IMAGES + 1
    calibration_hashes = dataset.perceptual_hashes[holdout_indices[::stride]]
    similarities = _compute_max_similarities(calibration_hashes, train_hashes)
    threshold = np.quantile(similarities, 1 - _FALSE_MATCH_RATE) if len(similarities) else 0
    min_threshold = _MIN_PHOTOGRAPH_THRESHOLD
    if dataset.is_small_grayscale:
        min_threshold = _MIN_SMALL_GRAYSCALE_THRESHOLD
    return TrainingManifest(
        digests=dataset.get_image_hashes(train_indices),
        perceptual_hashes=train_hashes,
        holdout_digests=dataset.get_image_hashes(holdout_indices),
        similarity_threshold=round(float(np.clip(threshold, min_threshold, _MAX_THRESHOLD)), 3),
    )


def save_training_manifest(dataset: PreparedDataset) -> None:
    """Write the manifest of `dataset` to the workspace, unless a readable one is there."""
    path = get_manifest_path(dataset.fingerprint)
    if _load_manifest(path):
        return
    manifest = build_training_manifest(dataset)
    if manifest:
        arrays = {
            "learnt": manifest.digests,
            "sketches": manifest.perceptual_hashes,
            "clean": manifest.holdout_digests,
        }
        save_tensors(path, _ARTIFACT_KIND, arrays, {"threshold": manifest.similarity_threshold})


def find_training_manifest(
    dataset_fingerprint: str, model_path: Path | None = None
) -> TrainingManifest | None:
    """Return the manifest of a model's training data, or None if there is no record of it.

    The workspaces that contain `model_path` or the working directory are searched, for a stored
    manifest or for a prepared dataset that has the fingerprint. Nothing is written.
    """
    if not dataset_fingerprint:
        return None
    model_ancestors = model_path.resolve().parents if model_path else ()
    relative_path = get_manifest_path(dataset_fingerprint)
    for root in dict.fromkeys([*model_ancestors, Path.cwd(), *Path.cwd().parents]):
        manifest = (
            _load_manifest(root / relative_path)
            or _load_manifest(root / LEGACY_MANIFEST_DIRECTORY / relative_path.name)
            or _build_from_directory(root / paths.PREPARED_DIRECTORY, dataset_fingerprint)
        )
        if manifest:
            return manifest
    return None


def _load_manifest(path: Path) -> TrainingManifest | None:
    if not path.is_file():
        return None
    try:
        arrays, metadata = load_tensors(path, _ARTIFACT_KIND)
    except StillhouseError:
        logger.warning("Ignored the training manifest %s, which cannot be read.", path)
        return None
    train_hashes = arrays["sketches"]
    threshold = metadata.get("threshold") or _estimate_legacy_threshold(train_hashes)
    return TrainingManifest(arrays["learnt"], train_hashes, arrays["clean"], threshold)


def _estimate_legacy_threshold(train_hashes: np.ndarray) -> float:
    """Choose the threshold for a manifest of 0.2.0, by how alike its training images are."""
    sample_size = min(len(train_hashes) // 2, _MAX_CALIBRATION_IMAGES)
    order = np.random.default_rng(0).permutation(len(train_hashes))
    sample, remainder = np.split(train_hashes[order], [sample_size])
    if np.median(_compute_max_similarities(sample, remainder)) > 0.8:  # MNIST 0.94, TrashNet 0.62
        return _MIN_SMALL_GRAYSCALE_THRESHOLD
    return _MIN_PHOTOGRAPH_THRESHOLD


def _build_from_directory(directory: Path, dataset_fingerprint: str) -> TrainingManifest | None:
    try:
        # Searching the metadata first avoids loading the images of another dataset.
        if dataset_fingerprint not in (directory / "about.json").read_text():
            return None
        dataset = load_prepared_dataset(directory)
    except OSError, ValueError, EOFError, StillhouseError:
        return None
    return build_training_manifest(dataset) if dataset.fingerprint == dataset_fingerprint else None


def _compute_max_similarities(hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Return each perceptual hash's highest cosine similarity to any of `reference_hashes`."""
    reference_vectors = normalize_hashes(reference_hashes)
    batch_size = max(1, _MAX_SIMILARITY_MATRIX_ELEMENTS // len(reference_hashes))
    similarities = np.empty(len(hashes), np.float32)
    for start in range(0, len(hashes), batch_size):
        vectors = normalize_hashes(hashes[start : start + batch_size])
        similarities[start : start + batch_size] = (vectors @ reference_vectors.T).max(axis=1)
    return similarities
