"""Edits to a workspace's configuration files that are rolled back if the run is rejected."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Self

from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.urls import redact_urls

logger = logging.getLogger(__name__)


class FileTransaction:
    """A context manager that restores, on exit, every file written since the last `commit`."""

    def __init__(self) -> None:
        self._original_contents: dict[Path, bytes | None] = {}  # None: the file did not exist
        self._messages: list[str] = []

    def write(self, path: Path, content: str | bytes) -> None:
        """Write `content` to `path` immediately, unless the file already has that content."""
        path = path.resolve()  # write through a symbolic link instead of replacing it
        old_content = path.read_bytes() if path.exists() else None
        new_content = content.encode() if isinstance(content, str) else content
        if new_content != old_content:
            self._original_contents.setdefault(path, old_content)
            write_bytes_atomically(path, new_content)

    def add_message(self, message: str) -> None:
        """Queue a message for the user, which is logged only on `commit`."""
        self._messages.append(redact_urls(message))

    def commit(self, log: Callable[[str], object] | None = None) -> None:
        """Make the writes permanent, and pass each queued message to `log` or `logger.info`."""
        log = log or logger.info
        self._original_contents.clear()
        while self._messages:
            log(self._messages.pop(0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path, original_content in self._original_contents.items():
            if original_content is None:
                path.unlink()
            else:
                write_bytes_atomically(path, original_content)
