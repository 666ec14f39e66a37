"""Builds the inputs of `train_models` from a section of params.yaml."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.training import AugmentationConfig, TrainingConfig
from stillhouse.models.calibration import compute_statistics_range
from stillhouse.models.spec import ModelSpec
from stillhouse.models.weights import describe_weights_source, get_pretrained_config
from stillhouse.training.augmentation import AugmentationParams
from stillhouse.training.batches import BatchLoader, StepSchedule, oversample_rare_classes
from stillhouse.training.objective import MemberConfig

# Bounds on the sample of training images that gives a model's input statistics.
MIN_SAMPLE_IMAGES = 16
MAX_SAMPLE_IMAGES = 2000
MAX_SAMPLE_BYTES = 2**26


def build_model_spec(
    config: TrainingConfig, dataset: PreparedDataset, custom_directory: Path
) -> ModelSpec:
    """Combine the architecture in `config` with the preprocessing that `dataset` calls for."""
    stored_size = dataset.image_shape[:2]
    channel_count = dataset.image_shape[2]
    input_size = (config.size, config.size) if isinstance(config.size, int) else config.size
    sample = _sample_training_images(dataset)
    mean, std = _compute_normalization(config, sample)
    return ModelSpec(
        architecture=config.architecture,
        widths=config.widths,
        strides=config.strides,
        dropout=config.dropout,
        input_shape=(*(input_size or stored_size), channel_count),
        fit=dataset.fit,
        classes=dataset.classes,
        mean=mean,
        std=std,
        custom_directory=custom_directory.as_posix(),
        dataset_image_size=stored_size,
        frozen=config.frozen,
        cut=config.cut,
        taps=config.taps,
        bit_depth=dataset.bit_depth,
        weights_source=describe_weights_source(config),
        dataset_fingerprint=dataset.fingerprint,
        input_statistics_range=compute_statistics_range(sample),
    )


def build_supervised_members(config: TrainingConfig) -> list[MemberConfig]:
    """Return a member for each of `config.seeds` that trains on hard labels only."""
    return [
        MemberConfig(
            seed=seed,
            learning_rate=config.learning_rate,
            weight_decay=config.weight_decay,
            label_smoothing=config.label_smoothing,
        )
        for seed in config.seeds
    ]


def build_labelled_loader(
    dataset: PreparedDataset,
    indices: np.ndarray,
    schedule: StepSchedule,
    seed: int,
    augmentation: AugmentationParams | AugmentationConfig | None,
) -> BatchLoader:
    """Return a loader of the labelled images at `indices`, without teacher outputs.

    Args:
        augmentation: Fixed views to cycle through; or a config, from which each pass gets a new
            view; or None for unaugmented images.
    """
    assert dataset.samples.labels is not None
    labels = dataset.samples.labels[indices]
    sample_indices = oversample_rare_classes(np.arange(len(indices)), labels)
    if not isinstance(augmentation, AugmentationParams):
        view_count = schedule.count_passes(len(sample_indices)) if augmentation else 0
        config = augmentation or AugmentationConfig()
        augmentation = AugmentationParams.sample(config, view_count, len(indices), seed)
    return BatchLoader(
        images=dataset.samples.images,
        indices=indices,
        labels=labels,
        class_count=len(dataset.classes),
        augmentation=augmentation,
        max_view_index=len(augmentation.strengths),
        schedule=schedule,
        seed=seed,
        sample_indices=sample_indices,
    )


def _sample_training_images(dataset: PreparedDataset) -> np.ndarray:
    indices = dataset.get_indices("train")
    images_within_budget = MAX_SAMPLE_BYTES // math.prod(dataset.image_shape)
    max_image_count = max(MIN_SAMPLE_IMAGES, min(MAX_SAMPLE_IMAGES, images_within_budget))
    stride = len(indices) // max_image_count + 1
    return dataset.samples.images[indices[::stride]]


def _compute_normalization(config: TrainingConfig, sample: np.ndarray) -> tuple[Any, Any]:
    """Return the input's mean and std, from 0 to 255: one for each channel with timm."""
    if config.timm_name:
        pretrained_config = get_pretrained_config(config.timm_name)
        means = tuple(255 * mean for mean in pretrained_config.mean)
        stds = tuple(255 * std for std in pretrained_config.std)
        return means, stds
    # Integers, because bfloat16 subtracts them exactly.
    return round(sample.mean()), max(1, round(sample.std(dtype=np.float32)))
