"""The `convert` stage: export the dataset in one format, with the source's splits and order."""

import logging
from pathlib import Path

from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.config.schema import PipelineConfig
from stillhouse.data.save import save
from stillhouse.data.subset import sample_stratified
from stillhouse.utils import paths

from .runtime import run_stage

logger = logging.getLogger(__name__)


def run_convert(config: PipelineConfig, format_name: str) -> None:
    source_dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY).to_source_dataset()
    dataset = sample_stratified(source_dataset, config.convert[format_name].limit)
    output_path = get_output_path(config, format_name)
    save(dataset, output_path, format_name, overwrite=True)
    image_count = sum(len(split) for split in dataset.splits.values())
    logger.info(
        f"Wrote {output_path}: {image_count:,} images in {len(dataset.classes):,} classes, "
        f"as {format_name}."
    )


def get_output_path(config: PipelineConfig, format_name: str) -> Path:
    return Path(config.convert[format_name].to)


if __name__ == "__main__":
    run_stage(run_convert, get_persistent_output=get_output_path)
