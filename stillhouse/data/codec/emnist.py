"""EMNIST's conventions: transposed images, letters numbered from 1, and a class mapping file."""

import re
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase

from stillhouse.data.codec.records import RecordBatch
from stillhouse.data.codec.streams import wrap_read_errors
from stillhouse.data.codec.text_tables import read_text

_SUBSET_PATTERN = re.compile(r"emnist[-_](?!train|test)[a-z]+", re.IGNORECASE)


def apply_emnist_conventions(batch: RecordBatch) -> RecordBatch:
    """Transpose the N×H×W×C images and name the classes, if the filename is an EMNIST one."""
    match = _SUBSET_PATTERN.match(batch.path.name)
    if not match:
        return batch
    subset_name = match[0]
    batch = replace(batch, images=batch.images.transpose(0, 2, 1, 3))
    mapping_path = batch.path.with_name(f"{subset_name}-mapping.txt")
    if mapping_path.exists():
        class_names, first_label = _read_class_mapping(mapping_path)
        return replace(batch, classes=class_names, label_offset=min(first_label, 1))
    if subset_name.lower().endswith("letters"):
        return replace(batch, classes=list(ascii_uppercase), label_offset=1)
    return batch


def _read_class_mapping(path: Path) -> tuple[list[str], int]:
    """Parse lines of `label code_point [code_point]` into class names and the lowest label."""
    with wrap_read_errors(path):
        rows = [line.split() for line in read_text(path).splitlines() if line.strip()]
        name_by_label = {int(row[0]): chr(int(row[1])) for row in rows}
        first_label = min(name_by_label)
        labels = range(first_label, first_label + len(name_by_label))
        return [name_by_label[label] for label in labels], first_label
