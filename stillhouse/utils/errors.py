"""Exceptions that are reported to the user as a message, without a traceback."""

from typing import Self

from stillhouse.utils.urls import find_url_error, redact_urls


class StillhouseError(Exception):
    """Invalid input. The message names the file, the cause and the remedy.

    Credentials in URLs are removed from the message.

    Attributes:
        reason: A snake_case code for the kind of failure, such as `"truncated_file"`. Programs
            should test this code rather than the wording of the message.
    """

    def __init__(self, message: object = "", *, reason: str = "invalid_input") -> None:
        super().__init__(redact_urls(str(message)))
        self.reason = reason

    def with_message(self, message: str) -> Self:
        """Return an error of the same class and reason with a different message."""
        return type(self)(message, reason=self.reason)


class TransientError(StillhouseError):
    """A failure that may not recur on a retry, such as a timeout or an HTTP 503 response."""

    def __init__(self, message: object = "", *, reason: str = "transient_failure") -> None:
        super().__init__(message, reason=reason)


def check_url(source: str, origin: object) -> None:
    """Raise if `source` is a URL with an ambiguous host. `origin` names where it was specified."""
    if message := find_url_error(source):
        raise StillhouseError(f"{origin}: {message}.", reason="invalid_url")


def check_format_version(source: object, version: int, supported_version: int) -> None:
    """Raise if the file `source` has a format version above `supported_version`."""
    if version > supported_version:
        raise StillhouseError(
            f"{source} was written by a newer Stillhouse (format version {version}; this one "
            f"reads up to {supported_version}). Upgrade Stillhouse to read it.",
            reason="unsupported_version",
        )
