"""Builds data/raw from the sources that params.yaml names."""

import logging
import shutil
from pathlib import Path

from stillhouse.config.data import DataConfig, is_descriptor
from stillhouse.data.sources.credentials import save_private_url
from stillhouse.data.sources.download import download_file, get_url_filename
from stillhouse.data.sources.listing import list_stable_files
from stillhouse.data.sources.mirrors import download_from_mirrors
from stillhouse.data.sources.snapshot import (
    FetchRecord,
    is_download_current,
    load_previous_records,
    resolve_source_url,
    save_fetch_records,
)
from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError, TransientError
from stillhouse.utils.hashing import compute_sha256
from stillhouse.utils.urls import has_credentials, strip_credentials

logger = logging.getLogger(__name__)


def fetch_sources(data_config: DataConfig, output_directory: Path) -> None:
    """Download or list each source, and replace `output_directory` atomically with the result.

    A file in the existing `output_directory` is reused if its URL's content has not changed.

    Raises:
        TransientError: If a retry may succeed.
        StillhouseError: If a source is missing or invalid.
    """
    with write_atomically(output_directory, replace_directory=True) as temp_directory:
        temp_directory.mkdir()
        records = {}
        for key, source in data_config.sources.items():
            url = resolve_source_url(source)
            if url:
                records[key] = _fetch_url(key, url, temp_directory / key, output_directory)
            elif is_descriptor(source):
                spec = download_from_mirrors(Path(source), temp_directory / key)
                records[key] = FetchRecord(source, classes=list(spec.classes))
            else:
                records[key] = _list_local_source(source)
        save_fetch_records(records, temp_directory)


def _list_local_source(source: str) -> FetchRecord:
    files, pending_files = list_stable_files(Path(source))
    if pending_files and not files:
        raise TransientError(
            f"{source} is still being written. Run again when it is complete.",
            reason="source_incomplete",
        )
    if pending_files:
        logger.info(f"Files still being written, left for the next run: {len(pending_files):,}.")
    noun = "file" if len(files) == 1 else "files"
    logger.info(f"Listed {source}: {len(files):,} {noun}.")
    return FetchRecord(source, files, pending_files)


def _fetch_url(key: str, url: str, output_directory: Path, previous_directory: Path) -> FetchRecord:
    """Download the source `data.<key>`, or copy it from the previous data/raw if it is current."""
    public_url = strip_credentials(url)
    output_path = output_directory / get_url_filename(url)
    previous_record = load_previous_records(previous_directory).get(key)
    previous_path = previous_directory / key / output_path.name
    try:
        if previous_record and _is_reusable(previous_record, previous_path, url):
            output_directory.mkdir()
            shutil.copyfile(previous_path, output_path)
            logger.info("%s has not changed.", public_url)
            return previous_record
        cache_validator = download_file(url, output_path)
    except StillhouseError as error:
        raise error.with_message(f"{error} Check data.{key} in params.yaml.") from None

    sha256 = compute_sha256(output_path)
    if not cache_validator:
        mirror = save_private_url(url) if has_credentials(url) else url
        raise StillhouseError(
            f"{public_url} has no ETag or Last-Modified header, so a change cannot be detected. "
            f"Pin it: save these lines as sources/{key}.yaml and set data.{key} to that path.\n"
            f"  files: {{{output_path.name!r}: {sha256!r}}}\n  from: [{mirror!r}]",
            reason="missing_cache_validator",
        )
    logger.info("Fetched %s.", public_url)
    return FetchRecord(public_url, cache_validator=cache_validator, sha256=sha256)


def _is_reusable(record: FetchRecord, path: Path, url: str) -> bool:
    """Return whether neither the remote file nor its local copy has changed since `record`."""
    return (
        path.is_file()
        and is_download_current(record, url)
        and compute_sha256(path) == record.sha256
    )
