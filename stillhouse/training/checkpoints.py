"""Checkpoints from which an interrupted training run resumes to a bit-identical result."""

import logging
import shutil
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from stillhouse.artifacts.tensors import load_tensors, save_tensors
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)


class Checkpoint:
    """The checkpoint files of one stage: one for each named training run."""

    def __init__(self, directory: Path, key: str, interval_seconds: float = 10) -> None:
        """
        Args:
            key: Hash of everything that the result depends on. A file that was saved under
                another key is ignored.
            interval_seconds: Minimum time between two writes.
        """
        self.directory = directory
        self.key = key
        self.interval_seconds = interval_seconds
        self._next_save_time = time.monotonic() + interval_seconds

    def restore(self, name: str, state: Sequence[torch.Tensor]) -> int:
        """Load the run `name` into `state` in place.

        Returns:
            The number of completed evaluation intervals, or 0 if no intact checkpoint matches
            `key`.
        """
        path = self.directory / name
        if not path.exists():
            return 0
        try:
            arrays, metadata = load_tensors(path, "checkpoint")
            if metadata["key"] != self.key:
                return 0
            is_intact = metadata.get("crc32") == _compute_checksum(arrays)
        except StillhouseError:
            is_intact = False
        if not is_intact:
            logger.warning("%s: the checkpoint %s is damaged, so training restarts", name, path)
            return 0
        for index, tensor in enumerate(state):
            tensor.detach().copy_(torch.from_numpy(arrays[str(index)]))
        logger.info("%s: resuming from a checkpoint", name)
        return int(metadata["rounds"])

    def save(self, name: str, state: Sequence[torch.Tensor], completed_intervals: int) -> None:
        """Write `state`, if `interval_seconds` have passed since the last write."""
        if time.monotonic() < self._next_save_time:
            return
        arrays = {str(index): tensor.detach().cpu().numpy() for index, tensor in enumerate(state)}
        metadata = {
            "key": self.key,
            "rounds": completed_intervals,
            "crc32": _compute_checksum(arrays),
        }
        save_tensors(self.directory / name, "checkpoint", arrays, metadata)
        self._next_save_time = time.monotonic() + self.interval_seconds

    def discard(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


def _compute_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    """Return a CRC-32 of the data, which a power loss can zero in an otherwise valid file."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum
