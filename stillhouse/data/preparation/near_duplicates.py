"""Detection of near-duplicate images: burst shots, and resized or re-encoded copies.

Perceptual hashes propose candidate pairs, a comparison of the thumbnails verifies each pair, and
the connected components of the verified pairs are the groups.
"""

import re

import numpy as np
from scipy.fft import dct
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stillhouse.data.codec.thumbnails import THUMBNAIL_SIDE

_DCT_SIZE = 8  # a hash has the lowest 8×8 DCT coefficients, except the DC term
_HASH_BATCH_SIZE = 2**14

# The cosine similarity of two hashes from which the images are a candidate pair.
_MIN_PHOTO_SIMILARITY = 0.8
_MIN_SMALL_IMAGE_SIMILARITY = 0.995
_NEIGHBOR_COUNT = 3  # candidates per image and search block
_MAX_EXHAUSTIVE_SEARCH_SIZE = 8192  # images; larger sets are searched approximately
_SEARCH_BLOCK_SIZE = 256
_SEARCH_ROUND_COUNT = 12
_HYPERPLANE_COUNT = 24

_VERIFICATION_BATCH_SIZE = 1024  # pairs
# The RMS difference between two normalized photographs that may remain after alignment.
_MAX_ALIGNMENT_RESIDUAL = 0.3
# The RMS difference in gray levels between copies of a small image. JPEG at quality 75 changes a
# digit by 3.6, and MNIST's two closest digits differ by 5.0.
_MAX_PIXEL_RMS_DIFFERENCE = 4

# Roboflow names each augmented copy ORIGINAL.rf.HASH.
_ROBOFLOW_NAME_PATTERN = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]{16,}")


def compute_perceptual_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Return int8 (N, 63) low-frequency DCT coefficients, invariant to brightness and contrast.

    Args:
        thumbnails: uint8 (N, THUMBNAIL_SIDE, THUMBNAIL_SIDE).
    """
    dct_basis = dct(np.eye(THUMBNAIL_SIDE, dtype=np.float32), norm="ortho", axis=0)[:_DCT_SIZE]
    # Each coefficient is weighted by its frequency; otherwise the lowest ones would dominate.
    frequencies = np.indices((_DCT_SIZE, _DCT_SIZE), np.float32)
    weights = np.hypot(*frequencies).ravel()[1:]
    hashes = np.empty((len(thumbnails), len(weights)), np.int8)
    for start in range(0, len(hashes), _HASH_BATCH_SIZE):
        stop = start + _HASH_BATCH_SIZE
        batch = thumbnails[start:stop].astype(np.float32)
        coefficients = (dct_basis @ batch @ dct_basis.T).reshape(len(batch), -1)
        weighted = coefficients[:, 1:] * weights
        max_magnitudes = np.abs(weighted).max(axis=1, keepdims=True)
        hashes[start:stop] = np.rint(127 * weighted / (max_magnitudes + 1))
    return hashes


def normalize_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the hashes as float32 unit vectors, whose dot products are cosine similarities."""
    vectors = hashes.astype(np.float32)
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)


def find_duplicate_groups(
    thumbnails: np.ndarray,
    perceptual_hashes: np.ndarray,
    digests: np.ndarray,
    ids: np.ndarray,
    is_small_grayscale: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Group the images, so that near-duplicates share a group id.

    Args:
        is_small_grayscale: Compare thumbnails without aligning them. In images such as digits, a
            shift of one pixel makes a different sample.

    Returns:
        Each image's group id, and whether it resembles so many other images that only its exact
        duplicates share that id.
    """
    image_count = len(ids)
    _, unique_indices, digest_ids = np.unique(digests, return_index=True, return_inverse=True)
    exact_pairs = np.stack([np.arange(image_count), unique_indices[digest_ids]])
    edges = [exact_pairs, _pair_roboflow_variants(ids)]

    min_similarity = _MIN_SMALL_IMAGE_SIMILARITY if is_small_grayscale else _MIN_PHOTO_SIMILARITY
    match_thumbnails = _match_pixels if is_small_grayscale else _match_under_affine
    vectors = normalize_hashes(perceptual_hashes)[unique_indices]
    candidate_pairs = unique_indices[_find_candidate_pairs(vectors, min_similarity)]
    for start in range(0, candidate_pairs.shape[1], _VERIFICATION_BATCH_SIZE):
        pairs = candidate_pairs[:, start : start + _VERIFICATION_BATCH_SIZE]
        first, second = thumbnails[pairs].astype(np.float32)
        edges.append(pairs[:, match_thumbnails(first, second)])
    group_ids = label_connected_components(image_count, edges)

    # All images of a fixed camera are similar, so a very large group is no evidence of duplicates.
    # It is dissolved into its groups of exact duplicates.
    max_group_size = max(50, len(unique_indices) // 20)
    group_sizes = np.bincount(group_ids[unique_indices], minlength=image_count)
    is_oversized = group_sizes[group_ids] > max_group_size
    group_ids[is_oversized] = image_count + digest_ids[is_oversized]
    return group_ids, is_oversized


def label_connected_components(node_count: int, edges: list[np.ndarray]) -> np.ndarray:
    """Return each node's component id, given undirected edges as (2, edge_count) index arrays."""
    sources, targets = np.concatenate(edges, axis=1)
    weights = np.ones(len(sources), bool)
    graph = coo_array((weights, (sources, targets)), shape=(node_count, node_count))
    _, component_ids = connected_components(graph, directed=False)
    return component_ids


def _pair_roboflow_variants(ids: np.ndarray) -> np.ndarray:
    """Return (2, pair_count) indices that pair each variant with the first of the same original."""
    first_index_by_original: dict[str, int] = {}
    pairs = []
    for index, image_id in enumerate(ids):
        if ".rf." not in image_id:  # much faster than the pattern
            continue
        match = _ROBOFLOW_NAME_PATTERN.search(image_id)
        if match:
            pairs.append((index, first_index_by_original.setdefault(match[1], index)))
    return np.array(pairs, int).reshape(-1, 2).T


def _find_candidate_pairs(vectors: np.ndarray, min_similarity: float) -> np.ndarray:
    """Return (2, pair_count) indices of unit vectors that are near neighbors.

    A large set is searched by locality-sensitive hashing, in roughly linear time: each round sorts
    the vectors by their signs on random hyperplanes, and compares only those within a block.
    """
    rng = np.random.default_rng(0)
    is_exhaustive = len(vectors) <= _MAX_EXHAUSTIVE_SEARCH_SIZE
    round_count = 1 if is_exhaustive else _SEARCH_ROUND_COUNT
    block_count = 1 if is_exhaustive else len(vectors) // _SEARCH_BLOCK_SIZE
    bit_values = 2.0 ** np.arange(_HYPERPLANE_COUNT)
    pairs = [np.empty((0, 2), int)]
    for _ in range(round_count):
        hyperplanes = rng.standard_normal((vectors.shape[1], _HYPERPLANE_COUNT), np.float32)
        sign_bits = vectors @ hyperplanes > 0
        order = np.argsort(sign_bits @ bit_values, kind="stable")
        for block_indices in np.array_split(order, block_count):
            pairs += _find_nearest_neighbors(vectors, block_indices, min_similarity)
    return np.unique(np.concatenate(pairs), axis=0).T


def _find_nearest_neighbors(
    vectors: np.ndarray, indices: np.ndarray, min_similarity: float
) -> list[np.ndarray]:
    """Return (pair_count, 2) arrays that pair each of `indices` with its nearest among them."""
    similarities = vectors[indices] @ vectors[indices].T
    np.fill_diagonal(similarities, 0)
    pairs = []
    for _ in range(_NEIGHBOR_COUNT):
        nearest = similarities.argmax(axis=1)
        max_similarities = similarities[np.arange(len(indices)), nearest]
        matched = np.flatnonzero(max_similarities >= min_similarity)
        if not len(matched):
            break
        pairs.append(np.sort(np.stack([indices[matched], indices[nearest[matched]]], axis=1)))
        similarities[matched, nearest[matched]] = 0
    return pairs


def _match_pixels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether each pair of (N, H, W) thumbnails differs only by compression noise."""
    return np.square(first - second).mean(axis=(1, 2)) <= _MAX_PIXEL_RMS_DIFFERENCE**2


def _match_under_affine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether each pair of (N, H, W) thumbnails differs only by a small warp and exposure.

    The six parameters of an affine warp are fitted with one linearized (Lucas-Kanade) step.
    """
    pair_count = len(first)
    first = _normalize_contrast(apply_bandpass_filter(first))
    second = _normalize_contrast(apply_bandpass_filter(second))
    gradients = np.gradient((first + second) / 2, axis=(1, 2))
    y, x = np.indices(first.shape[1:], np.float32) / first.shape[1] - 0.5
    derivatives = [gradient * factor for gradient in gradients for factor in (1, x, y)]
    jacobian = np.stack(derivatives, axis=1).reshape(pair_count, 6, -1)  # (N, 6, H * W)
    difference = (first - second).reshape(pair_count, -1, 1)  # (N, H * W, 1)
    normal_matrix = jacobian @ jacobian.mT + 1e-3 * np.eye(6, dtype=np.float32)
    warp_parameters = np.linalg.solve(normal_matrix, jacobian @ difference)  # (N, 6, 1)
    residual = difference - jacobian.mT @ warp_parameters
    return np.sqrt(np.square(residual).mean(axis=(1, 2))) <= _MAX_ALIGNMENT_RESIDUAL


def apply_bandpass_filter(images: np.ndarray) -> np.ndarray:
    """Remove the illumination, which different objects on the same background share."""
    return gaussian_filter(images, 0.6, axes=(1, 2)) - gaussian_filter(images, 2.5, axes=(1, 2))


def _normalize_contrast(images: np.ndarray) -> np.ndarray:
    rms = np.sqrt(np.square(images).mean(axis=(1, 2), keepdims=True))
    return images / (rms + 1e-3)
