"""The `prepare` stage: decode the fetched images to one shape, and assign each to a split."""

import logging

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.artifacts.prepared import PreparedDataset, save_prepared_dataset
from stillhouse.config.schema import PipelineConfig
from stillhouse.data.codec.strings import format_file_errors
from stillhouse.data.preparation.prepare import prepare_dataset
from stillhouse.data.sources.snapshot import has_source_changed, request_refetch
from stillhouse.utils import paths
from stillhouse.utils.filesystem import create_temp_directory

from .runtime import run_stage

logger = logging.getLogger(__name__)


def run_prepare(config: PipelineConfig) -> None:
    if has_source_changed(config.data):
        request_refetch()
        logger.info("The source has changed since fetch. The next run will include the changes.")
    with create_temp_directory("spool") as temp_directory:
        dataset = prepare_dataset(config.data, paths.RAW_DIRECTORY, temp_directory)
        save_prepared_dataset(dataset, paths.PREPARED_DIRECTORY)
    _log_summary(dataset)


def _log_summary(dataset: PreparedDataset) -> None:
    for note in dataset.notes:
        logger.info(note)
    for caveat in dataset.caveats:
        logger.warning(f"{caveat.message} {caveat.remedy}")
    for line in format_file_errors(dataset.unreadable):
        logger.warning(f"Skipped {line}")
    split_sizes = {name: len(dataset.get_indices(name)) for name in SPLIT_NAMES}
    counts = ", ".join(f"{size:,} {name}" for name, size in split_sizes.items() if size)
    shape = "×".join(map(str, dataset.image_shape))
    logger.info(
        f"Wrote {paths.PREPARED_DIRECTORY}: {counts} images; "
        f"{len(dataset.classes):,} classes, {shape} pixels."
    )


if __name__ == "__main__":
    run_stage(run_prepare)
