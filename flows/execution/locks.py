"""File locks that allow one run at a time in a workspace. The OS frees them if the holder dies."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from filelock import BaseFileLock, FileLock, Timeout

from stillhouse.utils import paths

logger = logging.getLogger(__name__)

_HOLDER_FILE = paths.STATE_DIRECTORY / "holder"


class AlreadyQueuedError(Exception):
    """Another scheduled run is waiting for the lock, and will see the same changes."""


def get_lock(name: str) -> BaseFileLock:
    """Return the workspace's lock of this name. It is reentrant within one thread."""
    return FileLock(paths.STATE_DIRECTORY.resolve() / f"{name}.lock", is_singleton=True)


def try_acquire(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


@contextmanager
def lock_workspace(
    holder_name: str = "",
    *,
    is_scheduled: bool = False,
    on_wait: Callable[[str], None] = logger.warning,
) -> Iterator[None]:
    """Hold the workspace lock, after waiting for the run in progress.

    Args:
        holder_name: Shown to the runs that wait for this one.
        is_scheduled: At most one scheduled run waits, so that they do not accumulate.
        on_wait: Receives a message that names the holder, before the wait.

    Raises:
        AlreadyQueuedError: If `is_scheduled` and another scheduled run is waiting.
    """
    lock = get_lock("workspace")
    if not try_acquire(lock):
        _wait_for_lock(lock, is_scheduled, on_wait)
    is_outermost = lock.lock_counter == 1
    try:
        if is_outermost:
            holder_name = holder_name or f"a `stillhouse` command, process {os.getpid()}"
            with suppress(OSError):  # a full disk is reported by the first write that matters
                _HOLDER_FILE.write_text(holder_name)
        yield
    finally:
        if is_outermost:
            _HOLDER_FILE.unlink(missing_ok=True)
        lock.release()


def _wait_for_lock(lock: BaseFileLock, is_scheduled: bool, on_wait: Callable[[str], None]) -> None:
    queue_lock = get_lock("queue")
    if is_scheduled and not try_acquire(queue_lock):
        raise AlreadyQueuedError
    try:
        holder_name = "a command that holds its lock"
        with suppress(FileNotFoundError):
            holder_name = _HOLDER_FILE.read_text()
        on_wait(f"Waiting for another run in this workspace to end: {holder_name}.")
        lock.acquire()
    finally:
        queue_lock.release()
