"""An ONNX file, evaluated on the current dataset's validation and test images."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.config.data import DataConfig
from stillhouse.data.training_manifest import TrainingManifest, find_training_manifest
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.export.decision_shift import build_offset_vector, read_logit_offsets
from stillhouse.inference.predictor import Predictor, load_predictor
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.filesystem import create_temp_directory

BATCH_SIZE = 512


@dataclass(frozen=True, eq=False)
class EvaluatedModel:
    """A champion or a candidate. Inference runs once, when predictions are first needed."""

    name: str  # its filename in models/
    path: Path  # where it was loaded from
    content: bytes  # the ONNX file
    predictor: Predictor
    dataset: PreparedDataset
    data_config: DataConfig  # that `dataset` was prepared with

    @classmethod
    def load(cls, path: Path, name: str, dataset: PreparedDataset, data_config: DataConfig) -> Self:
        """Read an ONNX file. See `load_predictor` for the errors."""
        predictor = load_predictor(path)
        return cls(name, path, path.read_bytes(), predictor, dataset, data_config)

    @property
    def is_trained_on_current_dataset(self) -> bool:
        return self.predictor.dataset_fingerprint == self.dataset.fingerprint

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def has_training_record(self) -> bool:
        """Whether its training images are known. If not, `get_unseen_indices` excludes none."""
        return self.is_trained_on_current_dataset or self._training_manifest is not None

    @cached_property
    def logit_offsets(self) -> dict[str, float]:
        """The shift that the file applies to meet `report.min_recall`, by class name."""
        return read_logit_offsets(self.content)

    @cached_property
    def logits(self) -> np.ndarray:
        """(N, model classes): a row for each image of the dataset.

        The rows outside the validation and test splits are 0.
        """
        holdout_indices = self.dataset.get_indices("validation", "test")
        logits = np.zeros((len(self.dataset.samples), len(self.predictor.classes)), np.float32)
        batch_count = len(holdout_indices) // BATCH_SIZE + 1
        with self._open_preprocessed_images() as (images, image_indices):
            for batch_indices in np.array_split(holdout_indices, batch_count):
                batch = images[image_indices[batch_indices]]
                logits[batch_indices] = self.predictor.compute_logits(batch)
        return logits

    def predict_labels(self, indices: np.ndarray, is_shifted: bool = True) -> np.ndarray:
        """Return the predictions for the validation or test images at `indices`.

        They are labels of the dataset, or `UNKNOWN_LABEL` for a class that it does not have.

        Args:
            is_shifted: Pass False for the predictions without `logit_offsets`.
        """
        logits = self.logits[indices]
        if not is_shifted:
            logits = logits - build_offset_vector(self.predictor.classes, self.logit_offsets)
        return self.predictor.build_label_mapping(self.dataset.classes)[logits.argmax(axis=1)]

    def get_labels(self, indices: np.ndarray) -> np.ndarray:
        assert self.dataset.samples.labels is not None
        return self.dataset.samples.labels[indices]

    def get_unseen_indices(self, *splits: str) -> np.ndarray:
        """Return the indices of the validation or test images that it was not trained on."""
        indices = self.dataset.get_indices(*splits)
        return indices[~np.isin(indices, self._seen_holdout_indices)]

    def select_known_classes(self, indices: np.ndarray) -> np.ndarray:
        """Return those of `indices` whose class the model has an output for."""
        known_labels = self.predictor.build_label_mapping(self.dataset.classes)
        return indices[np.isin(self.get_labels(indices), known_labels)]

    def compute_metrics(
        self, indices: np.ndarray, is_shifted: bool = True
    ) -> ClassificationMetrics:
        """Return the metrics on the validation or test images at `indices`."""
        return ClassificationMetrics.from_predictions(
            self.dataset.classes, self.get_labels(indices), self.predict_labels(indices, is_shifted)
        )

    def compute_unseen_metrics(self, split: str, is_shifted: bool = True) -> ClassificationMetrics:
        """Return the metrics on the images in `split` that it was not trained on."""
        return self.compute_metrics(self.get_unseen_indices(split), is_shifted)

    @cached_property
    def _training_manifest(self) -> TrainingManifest | None:
        return find_training_manifest(self.predictor.dataset_fingerprint, self.path)

    @cached_property
    def _seen_holdout_indices(self) -> np.ndarray:
        """The validation and test images that are its training images, or near-duplicates."""
        if self.is_trained_on_current_dataset or self._training_manifest is None:
            return np.empty(0, int)
        indices = self.dataset.get_indices("validation", "test")
        hashes = self.dataset.perceptual_hashes
        is_seen = self._training_manifest.match_images(
            self.dataset.get_image_hashes(indices), None if hashes is None else hashes[indices]
        )
        return indices[is_seen]

    @contextmanager
    def _open_preprocessed_images(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield images in this model's preprocessing, and each dataset image's index among them.

        If the model was trained with another size or fit, the source is decoded again, because
        resizing the stored images a second time would bias a comparison against it.
        """
        dataset = self.dataset
        all_indices = np.arange(len(dataset.samples))
        shape = self.predictor.preprocessed_shape
        if shape == dataset.image_shape and self.predictor.fit == dataset.fit:
            yield dataset.samples.images, all_indices
            return

        from stillhouse.data.preparation.prepare import prepare_dataset  # rarely needed

        overrides: dict[str, Any] = {
            "size": shape[:2],
            "channels": shape[2],
            "fit": self.predictor.fit,
        }
        data_config = replace(self.data_config, **overrides)
        with create_temp_directory("release") as temp_directory:
            reprocessed = prepare_dataset(data_config, paths.RAW_DIRECTORY, temp_directory)
            reprocessed_hashes = reprocessed.get_image_hashes(np.arange(len(reprocessed.samples)))
            indices_by_hash = {value: index for index, value in enumerate(reprocessed_hashes)}
            image_hashes = dataset.get_image_hashes(all_indices)
            if not indices_by_hash.keys() >= set(image_hashes):
                raise StillhouseError(
                    f"{self.data_config.source} has changed since the prepare stage. Run again.",
                    reason="source_changed",
                )
            image_indices = np.array([indices_by_hash[value] for value in image_hashes])
            yield reprocessed.samples.images, image_indices
