"""The `fetch` stage: download and verify remote sources, and hash the files of local ones."""

import logging

from stillhouse.config.data import is_descriptor
from stillhouse.config.schema import PipelineConfig
from stillhouse.data.sources.fetching import fetch_sources
from stillhouse.data.sources.snapshot import load_fetch_records
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.filesystem import list_source_files
from stillhouse.utils.urls import has_credentials

from .runtime import run_stage

logger = logging.getLogger(__name__)


def run_fetch(config: PipelineConfig) -> None:
    for key, source in config.data.sources.items():
        if has_credentials(source):
            raise StillhouseError(
                f"params.yaml: data.{key} is a URL with a user, password or query, which DVC would "
                "copy into dvc.lock. Run `stillhouse run fetch` once: it moves the URL out of the "
                "tracked files.",
                reason="credentials_in_params",
            )
    fetch_sources(config.data, paths.RAW_DIRECTORY)

    records = load_fetch_records(paths.RAW_DIRECTORY).values()
    local_count = sum(len(record.files or ()) for record in records)
    # The fetch records are at the top level, and each source's downloads in a subdirectory.
    raw_files = list_source_files(paths.RAW_DIRECTORY)
    downloaded_count = sum(file.parent != paths.RAW_DIRECTORY for file in raw_files)
    logger.info(
        f"Wrote {paths.RAW_DIRECTORY} (downloaded files: {downloaded_count:,}; "
        f"local files listed: {local_count:,})."
    )


def list_growing_sources(config: PipelineConfig) -> list[str]:
    """Return the sources that may gain files during the stage; the next run fetches those."""
    return [source for source in config.data.sources.values() if not is_descriptor(source)]


if __name__ == "__main__":
    run_stage(
        run_fetch,
        list_mutable_deps=list_growing_sources,
        get_persistent_output=lambda config: paths.RAW_DIRECTORY,
    )
