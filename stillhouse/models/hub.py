"""Downloading pretrained weights from the Hugging Face hub, and explaining failures."""

import logging
import os
import re
from pathlib import Path
from types import ModuleType

from stillhouse.utils.errors import StillhouseError, TransientError
from stillhouse.utils.hashing import compute_sha256
from stillhouse.utils.urls import redact_urls

logger = logging.getLogger(__name__)

WEIGHTS_FILENAME = "model.safetensors"
MAX_TIMEOUT_SECONDS = 86_400

_OFFLINE_ALTERNATIVES = (
    "You can also put the weights in custom/teacher/ or custom/students/ and set that model's "
    "`weights` to their path, or train from scratch, with `weights: none` and `frozen: null`, or "
    "the preset digits."
)


def find_cached_weights(repository: str, revision: str | None = None) -> Path | None:
    """Return the weights of `repository` from the hub's local cache, without network access."""
    try:
        return _get_weights_file(repository, revision, local_files_only=True)
    except Exception:  # a cache miss; `download_weights` reports any other problem
        return None


def download_weights(repository: str, revision: str | None = None) -> Path:
    """Download the weights of `repository` into the hub's local cache, and return their path.

    Args:
        revision: A commit hash; by default the main branch. If the server lacks that commit, as a
            mirror or a squashed repository may, the main branch is used. The caller verifies the
            file's hash in either case.

    Raises:
        StillhouseError: With the cause and a remedy; a `TransientError` if a retry may succeed.
    """
    try:
        path = _get_weights_file(repository, revision)
        if _is_corrupt(path):
            logger.warning("Downloading %s again, since it does not match its checksum.", path)
            path = _get_weights_file(repository, revision, force_download=True)
        return path
    except Exception as error:  # the errors of the hub, its HTTP client and the OS share no base
        if revision and _get_status_code(error) in (403, 404):
            return download_weights(repository)
        raise _build_download_error(repository, error) from error


def get_revision(cached_path: Path) -> str:
    """Return the commit hash of a file in the hub's cache, `.../snapshots/COMMIT/FILENAME`."""
    return cached_path.parent.name


def _get_weights_file(repository: str, revision: str | None, **options: bool) -> Path:
    client = _import_hub_client()
    return Path(client.hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision, **options))


def _import_hub_client() -> ModuleType:
    """Import huggingface_hub, and cap its timeouts, which overflow a socket's if very large."""
    import huggingface_hub
    from huggingface_hub import constants

    # The client reads its variables once, on import, which timm or the caller may have done.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if getattr(constants, name) > MAX_TIMEOUT_SECONDS:
            setattr(constants, name, MAX_TIMEOUT_SECONDS)
    if os.environ.get("HF_HUB_DISABLE_TELEMETRY") == "1":  # the default that stillhouse sets
        constants.HF_HUB_DISABLE_TELEMETRY = True
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return huggingface_hub


def _is_corrupt(cached_path: Path) -> bool:
    """Return whether the file's SHA-256 differs from its symlink target's name, if that is one."""
    blob_name = cached_path.readlink().name if cached_path.is_symlink() else ""
    is_named_by_sha256 = re.fullmatch("[0-9a-f]{64}", blob_name) is not None
    return is_named_by_sha256 and compute_sha256(cached_path) != blob_name


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the underlying error: the client wraps most failed requests in a cache-miss error."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _get_status_code(error: BaseException) -> int | None:
    response = getattr(_unwrap_error(error), "response", None)
    return getattr(response, "status_code", None)


def _build_download_error(repository: str, error: Exception) -> StillhouseError:
    from huggingface_hub import constants, errors

    cause = _unwrap_error(error)
    status_code = _get_status_code(error) or 0
    url = f"{constants.ENDPOINT}/{repository}"
    # Matched by name, since the client's versions use different HTTP packages.
    is_transport_error = any(base.__name__ == "TransportError" for base in type(cause).__mro__)

    error_class = StillhouseError
    if isinstance(cause, errors.OfflineModeIsEnabled):
        reason = "hub_offline"
        remedy = "They are not in the local cache. Unset HF_HUB_OFFLINE."
    elif status_code in (401, 403):
        reason = "hub_access_denied"
        remedy = (
            f"The model may be gated or private: request access at {url}, and set HF_TOKEN to a "
            "valid access token of that account."
        )
    elif status_code == 404:
        reason = "no_pretrained_weights"
        remedy = "The hub has no safetensors weights for this model. Choose another."
    elif is_transport_error or status_code in (408, 429) or status_code >= 500:
        error_class = TransientError
        reason = "hub_unreachable"
        remedy = "Check the network, any proxy and HF_ENDPOINT, and try again."
    elif isinstance(cause, OSError) and cause.errno:
        reason = "hub_cache_unusable"
        remedy = (
            f"The cache {constants.HF_HUB_CACHE} must be writable and have free space. Fix that, "
            "or set HF_HUB_CACHE to another directory."
        )
    else:
        reason = "weights_download_failed"
        remedy = "Check HF_ENDPOINT and the other HF_* variables, and try again."

    if status_code:
        description = f"HTTP {status_code}"
    else:
        first_line = str(cause).strip().partition("\n")[0]
        description = f"{type(cause).__name__}: {first_line.rstrip('.')}"
    message = f"Cannot download {WEIGHTS_FILENAME} from {url} ({description}). {remedy}"
    return error_class(f"{redact_urls(message)} {_OFFLINE_ALTERNATIVES}", reason=reason)
