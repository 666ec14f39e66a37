"""The last step for every ONNX file: shift its decision, and record its size and outputs."""

from collections.abc import Mapping
from typing import NamedTuple

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.export.decision_shift import add_logit_offsets, fit_logit_offsets
from stillhouse.export.records import FileRecord, HoldoutLogits
from stillhouse.models.onnx_runtime import OnnxModel


class FinalizedFile(NamedTuple):
    content: bytes
    record: FileRecord


def compute_holdout_logits(content: bytes, dataset: PreparedDataset) -> HoldoutLogits:
    """Run the serialized ONNX model `content` on every held-out image."""
    model = OnnxModel(content)
    images = dataset.samples.images
    return HoldoutLogits(
        validation=model(images, dataset.get_indices("validation")),
        test=model(images, dataset.get_indices("test")),
        unlabelled_holdout=model(images, dataset.unlabelled_holdout_indices),
    )


def finalize_file(
    content: bytes,
    logits: HoldoutLogits | None,
    dataset: PreparedDataset,
    recall_floors: Mapping[str, float],
) -> FinalizedFile:
    """Shift the ONNX model `content` to meet `recall_floors`.

    Args:
        logits: The outputs of `content`. If None, they are computed only if there are floors.
    """
    offsets = {}
    if recall_floors:
        logits = logits or compute_holdout_logits(content, dataset)
        labels = dataset.get_labels("validation")
        offsets = fit_logit_offsets(logits.validation, labels, dataset.classes, recall_floors)
        content = add_logit_offsets(content, dataset.classes, offsets)
    record = FileRecord(len(content), offsets, logits)
    return FinalizedFile(content, record)
