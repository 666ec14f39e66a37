"""The soft-label store: the teacher's outputs for each view, and the parameters to replay it.

A view is one augmented copy of an image. Its pixels are not stored.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.artifacts.tensors import load_tensors, save_tensors
from stillhouse.utils.errors import StillhouseError

# The transfer set: the splits that students are trained on, in the order of the store's rows.
TRANSFER_SPLITS = ("train", "unlabelled")

_ARTIFACT_KIND = "soft labels"


@dataclass(frozen=True, eq=False)
class SoftLabelStore:
    """The teacher's outputs for V views of the N images of the transfer set.

    Attributes:
        arrays: Keyed by the names in the file:

            - `plain`: float16 logits of every prepared image, without augmentation.
            - `logits`: float16, V×N×classes.
            - `codes`: the quantized augmentation parameters, V×N×...
            - `partners`: the index of each view's second image for mixup, V×N; V×0 without mixup.
            - `strengths`: the augmentation strength of each view, V.
            - `features`: float16, (1+V)×N×D, with the unaugmented images first. Absent in format
              version 1, and if the teacher provides no features.
        metadata: `teacher` and `data` (fingerprints), `device`, `precision`, `augment` and `seed`.
    """

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    def save(self, path: Path) -> None:
        save_tensors(path, _ARTIFACT_KIND, self.arrays, self.metadata)


def load_soft_labels(
    path: Path, dataset: PreparedDataset, *, unaugmented_only: bool = False
) -> SoftLabelStore:
    """Load the store at `path`. With `unaugmented_only`, read only the array `plain`.

    Raises:
        StillhouseError: If the store is unreadable, or was not generated from `dataset`.
    """
    names = ["plain"] if unaugmented_only else None
    arrays, metadata = load_tensors(path, _ARTIFACT_KIND, names)
    if metadata["data"] != dataset.fingerprint:
        raise StillhouseError(
            f"{path} was generated for another dataset (fingerprint {metadata['data'][:12]}, "
            f"expected {dataset.fingerprint[:12]}). Run `stillhouse run soft_labels` to "
            "regenerate it.",
            reason="dataset_mismatch",
        )
    return SoftLabelStore(arrays, metadata)
