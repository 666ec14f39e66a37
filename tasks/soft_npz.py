"""The `soft_npz` stage: export the dataset with soft labels, for the PaddlePaddle loader."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import softmax

from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.schema import PipelineConfig
from stillhouse.data.save import save
from stillhouse.utils import paths

from .runtime import run_stage

logger = logging.getLogger(__name__)


def run_soft_npz(config: PipelineConfig, temperature: str) -> None:
    """Write the source's splits, with the teacher's probabilities for its `train` split.

    Args:
        config: The pipeline's config.
        temperature: The softmax temperature, as DVC formats it in the output's file name.
    """
    prepared = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    store = load_soft_labels(paths.SOFT_LABELS_FILE, prepared, unaugmented_only=True)
    dataset = prepared.to_source_dataset()
    soft_label_count = 0
    start = 0  # the logits are in the order of the source's splits
    for split_name, split in dataset.splits.items():
        if split_name == "train":
            logits = store.arrays["plain"][start : start + len(split)].astype(np.float32)
            probabilities = softmax(logits / np.float32(float(temperature)), axis=-1)
            dataset.splits[split_name] = replace(split, soft_labels=probabilities)
            soft_label_count = len(split)
        start += len(split)

    output_path = Path(f"data/{config.data.name}_soft_{temperature}.npz")
    save(dataset, output_path, "npz", overwrite=True)
    image_count = sum(len(split) for split in dataset.splits.values())
    logger.info(
        f"Wrote {output_path}: {image_count:,} images, {soft_label_count:,} of them with soft "
        f"labels over {len(dataset.classes):,} classes at temperature {temperature}."
    )


if __name__ == "__main__":
    run_stage(run_soft_npz)
