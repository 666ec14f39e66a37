"""References to URLs that contain credentials.

A file that git tracks holds only a reference, `$STILLHOUSE_URL_NAME`. The URL itself is in the
environment variable of that name, or in a file that git ignores.
"""

import os
import re
from pathlib import Path

from stillhouse.utils import paths
from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError, check_url
from stillhouse.utils.hashing import compute_cache_key
from stillhouse.utils.urls import strip_credentials

PRIVATE_URLS_FILE = paths.STATE_DIRECTORY / "urls"  # lines of NAME=URL
URL_REFERENCE_PATTERN = r"^\$STILLHOUSE_URL_\w+$"


def resolve_url_reference(location: str) -> str:
    """Return the URL that `location` refers to, or `location` itself if it is not a reference.

    Raises:
        StillhouseError: If neither the environment nor `PRIVATE_URLS_FILE` defines the reference.
    """
    if not re.match(URL_REFERENCE_PATTERN, location):
        return location
    name = location.removeprefix("$")
    url = os.environ.get(name) or _load_private_urls(PRIVATE_URLS_FILE).get(name)
    if not url:
        raise StillhouseError(
            f"{name} refers to a private URL, which is not stored in git. Set that environment "
            f"variable, or add the line {name}=URL to {PRIVATE_URLS_FILE}.",
            reason="unresolved_url_reference",
        )
    check_url(url, name)
    return url


def save_private_url(url: str, workspace_root: Path = Path()) -> str:
    """Store `url` in `PRIVATE_URLS_FILE`, with mode 0600, and return the reference to it."""
    path = workspace_root / PRIVATE_URLS_FILE
    urls_by_name = _load_private_urls(path)
    name = _select_reference_name(url, urls_by_name)
    urls_by_name[name] = url
    with write_atomically(path) as temp_path:
        temp_path.touch(mode=0o600)
        temp_path.write_text("".join(f"{key}={value}\n" for key, value in urls_by_name.items()))
    return f"${name}"


def _select_reference_name(url: str, urls_by_name: dict[str, str]) -> str:
    """Return the name that `url` is stored under, or else an unused one."""
    for name, stored_url in urls_by_name.items():
        if stored_url == url:
            return name
    # The name is committed to git, so it must not be derived from the credentials.
    base_name = f"STILLHOUSE_URL_{compute_cache_key(strip_credentials(url))[:6].upper()}"
    name = base_name
    suffix = 0
    while name in urls_by_name:
        suffix += 1
        name = f"{base_name}_{suffix}"
    return name


def _load_private_urls(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    urls_by_name = {}
    for line in path.read_text().splitlines():
        name, _, url = line.partition("=")
        urls_by_name[name.strip()] = url.strip()
    return urls_by_name
