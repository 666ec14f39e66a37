"""data/raw/index.json: the state of each source at the time of the fetch stage.

Local files are listed rather than copied, so a growing directory does not add a full copy to DVC's
cache on every run. The prepare stage reads exactly the listed files.

DVC hashes a source only after fetch has finished, so it regards a file that arrived in between as
fetched. The prepare stage runs after that hashing. If it finds the listing out of date, it rewrites
`REFETCH_TRIGGER_FILE`, which is also a dependency of fetch, so the next run fetches again.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from stillhouse.config.data import DataConfig, is_descriptor
from stillhouse.data.sources.credentials import resolve_url_reference
from stillhouse.data.sources.descriptor import load_source_spec
from stillhouse.data.sources.download import fetch_cache_validator
from stillhouse.data.sources.listing import FileHashes, hash_source_files
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import StillhouseError, check_format_version
from stillhouse.utils.urls import is_url, strip_credentials

FORMAT_VERSION = 2  # added the keys `edition` and `sha256`
REFETCH_TRIGGER_FILE = Path("sources/late-files.txt")

_INDEX_FILE_NAME = "index.json"
_TRIGGER_COMMENT = (
    "# prepare changes the line below when files arrive mid-run, so that fetch reruns."
)


@dataclass(frozen=True)
class FetchRecord:
    """The result of fetching `data.source` or `data.unlabelled`.

    Attributes:
        source: The path, or the URL without credentials.
        files: The complete files of a local source. None for a download, which is in data/raw.
        pending_files: The files of a local source that were still being written.
        classes: The class names that a descriptor gives.
        cache_validator: For a URL, the ETag or a similar header, and the content length.
        sha256: For a URL, the checksum of the downloaded file.
    """

    source: str
    files: FileHashes | None = None
    pending_files: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    cache_validator: str = ""
    sha256: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the values under the keys that they have in index.json."""
        return {
            "source": self.source,
            "files": self.files,
            "arriving": self.pending_files,
            "classes": self.classes,
            "edition": self.cache_validator,
            "sha256": self.sha256,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> FetchRecord:
        return cls(
            source=stored["source"],
            files=stored["files"],
            pending_files=stored["arriving"],
            classes=stored["classes"],
            # Format version 1 lacks these two keys.
            cache_validator=stored.get("edition", ""),
            sha256=stored.get("sha256", ""),
        )


def save_fetch_records(records: dict[str, FetchRecord], directory: Path) -> None:
    """Write the index, with `records` keyed by `source` and `unlabelled`."""
    # The index includes the trigger's token, so a triggered fetch always changes data/raw. That
    # reruns prepare, which checks the listing again.
    trigger_tokens = (
        REFETCH_TRIGGER_FILE.read_text().split() if REFETCH_TRIGGER_FILE.exists() else []
    )
    index = {
        "version": FORMAT_VERSION,
        "late": trigger_tokens[-1:],
        "sources": {key: record.to_dict() for key, record in records.items()},
    }
    (directory / _INDEX_FILE_NAME).write_text(json.dumps(index, indent=1))


def load_fetch_records(directory: Path = paths.RAW_DIRECTORY) -> dict[str, FetchRecord]:
    """Return the records, keyed by `source` and `unlabelled`.

    Raises:
        StillhouseError: If the index is missing or has a newer format version.
    """
    index_path = directory / _INDEX_FILE_NAME
    if not index_path.exists():
        raise StillhouseError(
            f"{directory} contains no fetched data. Run `stillhouse run fetch`.",
            reason="missing_artifact",
        )
    index = json.loads(index_path.read_text())
    check_format_version(directory, index["version"], FORMAT_VERSION)
    return {key: FetchRecord.from_dict(stored) for key, stored in index["sources"].items()}


def load_previous_records(directory: Path = paths.RAW_DIRECTORY) -> dict[str, FetchRecord]:
    """Like `load_fetch_records`, but return no records if fetch has never run."""
    return load_fetch_records(directory) if (directory / _INDEX_FILE_NAME).exists() else {}


def resolve_source_url(source: str) -> str | None:
    """Return `source` if it is a URL, the `url` of a descriptor that has one, or else None.

    Raises:
        StillhouseError: If `source` is a missing path or an invalid descriptor.
    """
    if is_url(source):
        return source
    if not Path(source).exists():
        raise StillhouseError(
            f"The source {source} does not exist; paths are relative to {Path.cwd()}. Put it there "
            "(`dvc pull` does, if it was `dvc add`ed), or change `data` in params.yaml.",
            reason="source_not_found",
        )
    if not is_descriptor(source):
        return None
    url = load_source_spec(Path(source)).url
    return resolve_url_reference(url) if url else None


def is_download_current(record: FetchRecord, url: str) -> bool:
    """Return whether `record` is for `url` and the server's cache validator is unchanged."""
    if record.source != strip_credentials(url):
        return False
    return record.cache_validator == fetch_cache_validator(url)


def has_source_changed(data_config: DataConfig) -> bool:
    """Return whether a local source differs from its listing in data/raw."""
    for key, record in load_previous_records().items():
        is_listed_source = record.files is not None and record.source == data_config.sources[key]
        source = Path(record.source)
        if is_listed_source and source.exists() and record.files != hash_source_files(source):
            return True
    return False


def is_fetch_stale(data_config: DataConfig) -> bool:
    """Return whether a source has changed in a way that DVC may not detect.

    DVC monitors a URL in params.yaml, but not a URL inside a descriptor.

    Raises:
        StillhouseError: If a source is missing, or a descriptor's URL cannot be checked.
    """
    descriptor_urls = {
        key: resolve_source_url(source)
        for key, source in data_config.sources.items()
        if not is_url(source)
    }
    if has_source_changed(data_config):
        return True
    for key, record in load_previous_records().items():
        url = descriptor_urls.get(key)
        if url and not is_download_current(record, url):
            return True
    return False


def request_refetch() -> None:
    """Change `REFETCH_TRIGGER_FILE`, so that DVC considers the fetch stage out of date."""
    # Hashing the previous content gives a new token each time without a timestamp.
    state = (paths.RAW_DIRECTORY / _INDEX_FILE_NAME).read_bytes()
    if REFETCH_TRIGGER_FILE.exists():
        state += REFETCH_TRIGGER_FILE.read_bytes()
    token = xxhash.xxh3_64_hexdigest(state)
    write_bytes_atomically(REFETCH_TRIGGER_FILE, f"{_TRIGGER_COMMENT}\n{token}\n".encode())
