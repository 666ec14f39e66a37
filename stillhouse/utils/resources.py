"""The thread policy: how many CPU threads each stage uses.

The thread count determines the order of floating-point reductions, and so the bytes of a stage's
outputs. This module is therefore a dependency of stages in dvc.yaml.
"""

import os

_COMPUTE_STAGES = ("teacher", "soft_labels", "student")
_MAX_THREADS = 16
_MAX_THREADS_PER_STUDENT = 8
_CONCURRENT_STUDENT_COUNT = 3


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_compute_stage(stage: str) -> bool:
    """Return whether `stage` trains or runs a network, and so uses several threads or a GPU."""
    base_name = stage.partition("@")[0]
    return base_name in _COMPUTE_STAGES


def get_thread_count(stage: str) -> int:
    """Return the thread count for a DVC stage name such as `teacher` or `student@tiny-cnn`.

    For reproducibility it depends only on the stage and the CPU count, never on the current load.
    """
    if not is_compute_stage(stage):
        return 1
    if "@" in stage:  # one of the students, which run concurrently
        cpus_per_student = get_cpu_count() // _CONCURRENT_STUDENT_COUNT
        return max(1, min(cpus_per_student, _MAX_THREADS_PER_STUDENT))
    return min(get_cpu_count(), _MAX_THREADS)
