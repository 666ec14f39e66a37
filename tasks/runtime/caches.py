"""The state that torch stages reuse between runs: checkpoints and the feature cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from stillhouse.models.devices import DeviceContext
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.training.checkpoints import Checkpoint
from stillhouse.utils import paths
from stillhouse.workspace.fingerprints import compute_fingerprint, compute_training_key

logger = logging.getLogger(__name__)


@contextmanager
def open_checkpoint(
    stage_name: str, custom_directory: Path, device_context: DeviceContext, *inputs: object
) -> Iterator[Checkpoint]:
    """Yield the stage's checkpoint, and delete it if the block succeeds.

    It resumes only with the same `inputs`, code, device, precision and thread count.
    """
    environment = (device_context.name, device_context.precision, torch.get_num_threads())
    key = compute_training_key(stage_name, custom_directory, *inputs, *environment)
    checkpoint = Checkpoint(paths.CHECKPOINT_DIRECTORY / stage_name, key)
    yield checkpoint
    checkpoint.discard()


@contextmanager
def open_feature_cache() -> Iterator[FeatureCache]:
    """Yield the cache of a frozen backbone's features, and log its hits and misses afterwards."""
    cache = FeatureCache(paths.FEATURE_CACHE_FILE, compute_fingerprint(["stillhouse/models"]))
    yield cache
    if cache.miss_count or cache.hit_count:
        logger.info(
            f"Feature cache: the backbone ran on {cache.miss_count:,} new views; "
            f"{cache.hit_count:,} were cached."
        )
