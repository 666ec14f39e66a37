"""Context managers that several commands share."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def enter_workspace() -> Iterator[None]:
    """Change to the workspace's root, and exit cleanly on SIGTERM, a full disk or a user error."""
    from stillhouse.tasks.runtime import exit_on_user_error
    from stillhouse.workspace.root import change_to_workspace_root

    change_to_workspace_root()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    with exit_on_user_error():
        yield


@contextmanager
def redirect_logs_to_stderr() -> Iterator[None]:
    """Keep log records out of stdout, for a command whose output another program may parse."""
    with redirect_stdout(sys.stderr):
        yield
