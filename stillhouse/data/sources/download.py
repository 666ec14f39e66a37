"""HTTP downloads of single files, with retries and checksum verification."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from stillhouse.data.codec.strings import sanitize_filename
from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError, TransientError
from stillhouse.utils.hashing import compute_sha256
from stillhouse.utils.progress import track_progress
from stillhouse.utils.urls import strip_credentials

logger = logging.getLogger(__name__)

REQUEST_TIMEOUT = httpx.Timeout(30, connect=10)
RETRY_DELAYS_SECONDS = (0.3, 1.0)
MAX_RETRY_AFTER_SECONDS = 300  # the longest Retry-After that a download waits for

# The headers that DVC uses to detect a change in an HTTP dependency, in order of preference.
_VALIDATOR_HEADERS = ("ETag", "Content-MD5", "Digest", "Last-Modified")
# Some servers declare a .gz file as a content encoding, and decoding would change its checksum.
_REQUEST_HEADERS = {"Accept-Encoding": "identity"}

# Failures that are retried here, after `RETRY_DELAYS_SECONDS`. A failure to connect is transient
# too, but it is left to the stage's retry, so that the next mirror is tried without delay.
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_RETRYABLE_EXCEPTIONS = (httpx.ReadTimeout, httpx.ReadError, httpx.RemoteProtocolError)
_CONNECTION_EXCEPTIONS = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ProxyError)


class RemoteFileNotFoundError(StillhouseError):
    """The server responded with 404, or with 403, which object stores use for a missing key."""


def download_file(url: str, output_path: Path) -> str:
    """Download `url` to `output_path` atomically, and return the response's cache validator.

    Raises:
        TransientError: On a connection error, a timeout, a truncated body or HTTP 408, 429 or 5xx.
        RemoteFileNotFoundError: On HTTP 403 or 404.
        StillhouseError: On any other failure, or if the body is empty or is an HTML page.
    """
    with write_atomically(output_path) as temp_path:
        cache_validator = _send_request(url, lambda response: _save_body(response, url, temp_path))
        if temp_path.stat().st_size == 0 or _is_web_page(temp_path):
            raise StillhouseError(
                f"{strip_credentials(url)}: got {describe_file(temp_path)}, not data. "
                "Use the direct link to the file.",
                reason="invalid_download",
            )
    return cache_validator


def fetch_cache_validator(url: str) -> str:
    """Return a string that changes when the remote file does, or "" if the server sends none.

    It consists of the ETag, or a similar header, and the Content-Length. The body is not read.
    """
    return _send_request(url, _get_cache_validator)


def verify_checksum(path: Path, expected_sha256: str, origin: str) -> None:
    """Raise `StillhouseError`, naming `origin`, unless the file has the expected SHA-256."""
    actual_sha256 = compute_sha256(path)
    if actual_sha256 != expected_sha256.lower():
        raise StillhouseError(
            f"{origin}: got {describe_file(path)} with SHA-256 {actual_sha256}, "
            f"but expected {expected_sha256}.",
            reason="checksum_mismatch",
        )


def describe_file(path: Path) -> str:
    """Return a phrase for error messages: "1,024 bytes" or "a web page of 1,024 bytes"."""
    size = f"{path.stat().st_size:,} bytes"
    return f"a web page of {size}" if _is_web_page(path) else size


def get_url_filename(url: str) -> str:
    """Return the last segment of the URL's path as a safe file name."""
    last_segment = urlsplit(strip_credentials(url)).path.rpartition("/")[2]
    return sanitize_filename(unquote(last_segment) or "download")


def _is_web_page(path: Path) -> bool:
    with path.open("rb") as stream:
        prefix = stream.read(256)
    return prefix.lstrip().lower().startswith((b"<!doctype html", b"<html"))


def _send_request[T](url: str, handle_response: Callable[[httpx.Response], T]) -> T:
    """Send a streaming GET request, with retries, and return the result of `handle_response`."""
    retry_delays = list(RETRY_DELAYS_SECONDS)
    while True:
        retry_after = 0.0
        try:
            with httpx.stream(
                "GET", url, headers=_REQUEST_HEADERS, timeout=REQUEST_TIMEOUT, follow_redirects=True
            ) as response:
                return handle_response(response.raise_for_status())
        except httpx.HTTPStatusError as cause:
            retry_after = _parse_retry_after(cause.response)
            error = _build_status_error(url, cause.response, retry_after)
            is_retryable = (
                cause.response.status_code in _RETRYABLE_STATUS_CODES
                and retry_after <= MAX_RETRY_AFTER_SECONDS
            )
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as cause:
            error = _build_request_error(url, cause)
            is_retryable = isinstance(cause, _RETRYABLE_EXCEPTIONS)

        if not is_retryable or not retry_delays:
            raise error
        if retry_after > 0:
            logger.info("%s sent Retry-After: waiting %.0f s.", strip_credentials(url), retry_after)
        time.sleep(max(retry_delays.pop(0), retry_after))


def _build_status_error(url: str, response: httpx.Response, retry_after: float) -> StillhouseError:
    status_code = response.status_code
    message = (
        f"{strip_credentials(url)}: the server responded {status_code} {response.reason_phrase}"
    )
    if status_code in (403, 404):
        return RemoteFileNotFoundError(f"{message}.", reason="remote_file_not_found")
    if retry_after > MAX_RETRY_AFTER_SECONDS:
        message += f" with a Retry-After of {retry_after / 60:.0f} minutes"
    if status_code in (408, 429) or response.is_server_error:
        return TransientError(f"{message}.", reason="server_unavailable")
    return StillhouseError(f"{message}.", reason="request_rejected")


def _build_request_error(url: str, cause: Exception) -> StillhouseError:
    description = str(cause) or type(cause).__name__
    message = f"{strip_credentials(url)}: the download failed ({description})."
    if isinstance(cause, httpx.TimeoutException):
        return TransientError(message, reason="network_timeout")
    # httpx reports an untrusted certificate as a ConnectError, but a retry would fail again.
    if isinstance(cause, _CONNECTION_EXCEPTIONS) and "CERTIFICATE_VERIFY_FAILED" not in description:
        return TransientError(message, reason="connection_failed")
    return StillhouseError(message, reason="request_failed")


def _parse_retry_after(response: httpx.Response) -> float:
    """Return the Retry-After delay in seconds, or 0. The header holds seconds or an HTTP date."""
    value = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    return float(value) if value.isdecimal() else 0


def _get_cache_validator(response: httpx.Response) -> str:
    for name in _VALIDATOR_HEADERS:
        if name in response.headers:
            return f"{response.headers[name]} {response.headers.get('Content-Length', '')}"
    return ""


def _save_body(response: httpx.Response, url: str, path: Path) -> str:
    """Write the undecoded response body to `path`, and return the cache validator."""
    total_bytes = int(response.headers.get("Content-Length", 0))
    label = f"Downloading {get_url_filename(url)}"
    with path.open("wb") as stream, track_progress(label, total_bytes) as report_progress:
        for chunk in response.iter_raw():
            stream.write(chunk)
            report_progress(min(response.num_bytes_downloaded, total_bytes))
    return _get_cache_validator(response)
