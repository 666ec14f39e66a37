"""What a stage's process does around the stage's own function.

`device` and `caches` import torch, so the stages that need them import them directly.
"""

from .entry_point import get_in_progress_marker, run_stage
from .error_handling import (
    DISK_FULL_MESSAGE,
    OUT_OF_MEMORY_MESSAGE,
    classify_error,
    exit_on_user_error,
)

__all__ = [
    "DISK_FULL_MESSAGE",
    "OUT_OF_MEMORY_MESSAGE",
    "classify_error",
    "exit_on_user_error",
    "get_in_progress_marker",
    "run_stage",
]
