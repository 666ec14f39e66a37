"""Console logging for the command line and the stages. The library installs no handler."""

import logging
import sys
from typing import TextIO

from stillhouse.utils.urls import redact_urls

# In a checkout, flows/, tasks/ and benchmarks/ are also importable as top-level packages, and
# `python -m` names a module `__main__`. The root logger is not used, because httpx logs URLs with
# their credentials at INFO.
_LOGGER_NAMES = ("stillhouse", "flows", "tasks", "benchmarks", "__main__")
_HANDLER_NAME = "stillhouse.console"


class _StdoutHandler(logging.StreamHandler):
    """Writes to the current `sys.stdout`, which may be redirected after the handler is created."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)  # StreamHandler.__init__ would assign `stream`
        self.name = _HANDLER_NAME

    @property
    def stream(self) -> TextIO:
        return sys.stdout

    def format(self, record: logging.LogRecord) -> str:
        return redact_urls(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        # The reader of a pipe has exited, as in `stillhouse ... | head`. Fail as `print` does.
        if isinstance(sys.exception(), BrokenPipeError):
            raise
        super().handleError(record)


def configure_console_logging() -> None:
    """Write Stillhouse's log records of level INFO and above to stdout, as plain messages.

    Credentials in URLs are removed. Repeated calls have no further effect.
    """
    for name in _LOGGER_NAMES:
        logger = logging.getLogger(name)
        # Compared by name, because a forked stage imports this module again, with a new class.
        if not any(handler.name == _HANDLER_NAME for handler in logger.handlers):
            logger.addHandler(_StdoutHandler())
        logger.setLevel(logging.INFO)
        # Prefect installs a root handler, which would print each record a second time.
        logger.propagate = False
