"""Meeting per-class recall floors with offsets that an ONNX file adds to its logits."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from stillhouse.config.recall_floors import compute_required_true_positives

METADATA_KEY = "shift"
# Added to each offset, so that another runtime's rounding does not change a borderline prediction.
LOGIT_MARGIN = 0.01
MAX_ITERATIONS = 1000


def fit_logit_offsets(
    logits: np.ndarray, labels: np.ndarray, classes: Sequence[str], floors: Mapping[str, float]
) -> dict[str, float]:
    """Return the smallest positive offsets, by class name, with which `logits` meet every floor.

    The result is empty if the floors are already met, or if no offsets meet all of them at once.

    Args:
        logits: (N, classes), for the validation images.
        labels: (N,).
        floors: The minimum recall by class name, as accepted by `check_recall_floors`.
    """
    floors_by_label = {classes.index(name): floor for name, floor in sorted(floors.items())}
    logits_by_label = {label: logits[labels == label] for label in floors_by_label}
    offsets = np.zeros(len(classes))
    # Raising one class can push another below its floor, so this iterates to a fixed point.
    for _ in range(MAX_ITERATIONS):
        has_converged = True
        for label, floor in floors_by_label.items():
            deficit = _compute_logit_deficit(logits_by_label[label] + offsets, label, floor)
            if deficit >= 0:
                offsets[label] += deficit + LOGIT_MARGIN
                has_converged = False
        if has_converged:
            return {classes[label]: float(offset) for label, offset in enumerate(offsets) if offset}
    return {}


def add_logit_offsets(
    content: bytes, classes: Sequence[str], offsets: Mapping[str, float]
) -> bytes:
    """Return the ONNX model `content` with `offsets` added to its logits and to its metadata."""
    if not offsets:
        return content
    model = onnx.load_from_string(content)
    graph = model.graph
    output_name = graph.output[0].name
    unshifted_name = f"{output_name}.unshifted"
    offsets_name = f"{output_name}.offsets"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [unshifted_name if name == output_name else name for name in names]
    offset_vector = build_offset_vector(classes, offsets)
    graph.initializer.append(numpy_helper.from_array(offset_vector, offsets_name))
    graph.node.append(onnx.helper.make_node("Add", [unshifted_name, offsets_name], [output_name]))
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(dict(offsets)))
    return model.SerializeToString()


def read_logit_offsets(content: bytes) -> dict[str, float]:
    """Return the offsets inside an ONNX model by class name; empty if it is not shifted."""
    metadata = {entry.key: entry.value for entry in onnx.load_from_string(content).metadata_props}
    return json.loads(metadata.get(METADATA_KEY, "{}"))


def build_offset_vector(classes: Sequence[str], offsets: Mapping[str, float]) -> np.ndarray:
    """Return float32 (1, classes), with 0 for each class that `offsets` omits."""
    return np.array([[offsets.get(name, 0) for name in classes]], np.float32)


def _compute_logit_deficit(class_logits: np.ndarray, label: int, floor: float) -> float:
    """Return by how much the logit of `label` must rise to meet `floor`; negative if it is met.

    Args:
        class_logits: (N, classes), for the images of the class `label`.
    """
    best_other_logits = np.delete(class_logits, label, axis=1).max(axis=1)
    deficits = np.sort(best_other_logits - class_logits[:, label])
    required_count = compute_required_true_positives(floor, len(class_logits))
    return float(deficits[required_count - 1])
