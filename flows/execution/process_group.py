"""Child processes that cannot outlive this process, even if it is killed with SIGKILL."""

import os
import signal
import subprocess
from contextlib import suppress
from typing import Any, Self

# The group's leader blocks on a pipe, which the kernel closes however this process ends.
_WATCHDOG_SCRIPT = "trap '' TERM; read _; kill -s TERM 0; sleep 3; kill -s KILL 0"


class ManagedProcessGroup:
    """A process group. Leaving the `with` block kills all of its processes."""

    def __init__(self) -> None:
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
            env=os.environ.copy(),  # exec fails if another thread adds to the live environment
        )
        self.id = self._watchdog.pid
        self._children: list[subprocess.Popen] = []

    def start(self, command: list[str], **popen_options: Any) -> subprocess.Popen:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, process_group=self.id, **popen_options
        )
        self._children.append(child)
        return child

    def kill(self) -> None:
        if self._watchdog.returncode is None:  # until it is reaped, its ID cannot be reused
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._watchdog.communicate()
        for child in self._children:
            child.wait()
