"""Reporting failures that are not bugs with one message and an exit status, not a traceback."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from stillhouse.utils.errors import StillhouseError, TransientError

DISK_FULL_MESSAGE = (
    "The disk is full. Free some space (`dvc gc -w` prunes DVC's cache) and run again."
)
OUT_OF_MEMORY_MESSAGE = (
    "Out of memory. Try fewer --jobs, a smaller data.size or a smaller batch_size."
)

# Matched as text, because numpy, safetensors, torch and SQLite each raise their own exception type.
_PATTERNS_BY_MESSAGE = {
    DISK_FULL_MESSAGE: (
        r"No space left on device|Disk quota exceeded|disk is full|\d+ requested and \d+ written"
    ),
    OUT_OF_MEMORY_MESSAGE: r"MemoryError|[Cc]an(no|')t allocate memory|out of memory",
}


def classify_error(text: str) -> str | None:
    """Return the message for the exhausted resource that `text` reports, or None if there is none.

    Args:
        text: An exception's type and message, or the output of a failed process.
    """
    for message, pattern in _PATTERNS_BY_MESSAGE.items():
        if re.search(pattern, text):
            return message
    return None


@contextmanager
def exit_on_user_error(*, detailed_exit_status: bool = False) -> Iterator[None]:
    """Write `Error: ...` to stderr and exit on a StillhouseError, a full disk or a lack of memory.

    Any other exception propagates.

    Args:
        detailed_exit_status: Exit with `os.EX_TEMPFAIL` on a TransientError and `os.EX_DATAERR` on
            any other StillhouseError, so that a flow can decide whether to retry. The exit status
            is otherwise 1.
    """
    try:
        yield
    except StillhouseError as error:
        exit_status = os.EX_TEMPFAIL if isinstance(error, TransientError) else os.EX_DATAERR
        _exit_with_message(str(error), exit_status if detailed_exit_status else 1)
    except Exception as error:
        message = classify_error(f"{type(error).__name__}: {error}")
        if message is None:
            raise
        _exit_with_message(message, 1)


def _exit_with_message(message: str, exit_status: int) -> NoReturn:
    sys.stderr.write(f"Error: {message}\n")
    sys.stderr.flush()
    sys.exit(exit_status)
