"""What an export stage stores in reports/scores about its ONNX files.

NAME.export.json describes the files, and NAME.export.safetensors holds their held-out logits.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stillhouse.artifacts.predictions import get_export_logits_path, get_export_record_path
from stillhouse.artifacts.tensors import load_tensors, save_tensors
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import check_format_version

RECORD_VERSION = 2  # version 1 has no `version` key, logits or offsets
_LOGITS_KIND = "export logits"
_SPLIT_KEYS = ("validation", "test", "probes")  # in the order of `HoldoutLogits`


class HoldoutLogits(NamedTuple):
    """A model's (N, classes) logits for each set of held-out images."""

    validation: np.ndarray
    test: np.ndarray
    unlabelled_holdout: np.ndarray


@dataclass(frozen=True, eq=False)
class FileRecord:
    """One ONNX file.

    Attributes:
        file_bytes: Its size, or None if it is the placeholder of an oversize teacher.
        logit_offsets: What it adds to its logits to meet `report.min_recall`, by class name.
        unshifted_logits: Its outputs less `logit_offsets`. None for a float32 file that was
            exported without floors, whose outputs are those of the trained model.
    """

    file_bytes: int | None
    logit_offsets: Mapping[str, float] = field(default_factory=dict)
    unshifted_logits: HoldoutLogits | None = None


@dataclass(frozen=True, eq=False)
class Int8Record:
    file: FileRecord
    kind: str | None  # "whole" (weights and activations) or "weights"; None in records of 0.1.0
    agreement: float  # the fraction of held-out images with the float32 model's top-1 class
    test_error_count: int


@dataclass(frozen=True, eq=False)
class ExportRecord:
    """The files of one model."""

    float32: FileRecord
    int8: Int8Record | None = None  # None for the teacher


def save_export_records(
    name: str, records: Mapping[str, ExportRecord], file_hashes: Mapping[str, str]
) -> None:
    """Write the records of `name`, which is `teacher` or the name of a student.

    Args:
        records: By role.
        file_hashes: The SHA-256 of each of its files in models/, by filename.
    """
    stored: dict[str, Any] = {"version": RECORD_VERSION}
    arrays: dict[str, np.ndarray] = {}
    for role, record in records.items():
        stored[role] = _encode_file(record.float32, "onnx")
        arrays |= _encode_logits(record.float32, f"{role}.onnx")
        if record.int8:
            stored[role] |= _encode_file(record.int8.file, "int8") | {
                "int8_kind": record.int8.kind,
                "int8_agreement": record.int8.agreement,
                "int8_test_errors": record.int8.test_error_count,
            }
            arrays |= _encode_logits(record.int8.file, f"{role}.int8")
    stored["files"] = dict(file_hashes)
    save_tensors(get_export_logits_path(name), _LOGITS_KIND, arrays, {})
    write_bytes_atomically(get_export_record_path(name), json.dumps(stored, indent=1).encode())


def load_export_records(name: str) -> dict[str, ExportRecord]:
    """Return the records of `name` by role."""
    path = get_export_record_path(name)
    stored = json.loads(path.read_bytes())
    version = stored.pop("version", 1)
    check_format_version(path, version, RECORD_VERSION)
    stored.pop("files", None)
    arrays = load_tensors(get_export_logits_path(name), _LOGITS_KIND)[0] if version > 1 else {}

    records = {}
    for role, values in stored.items():
        int8 = None
        if "int8_bytes" in values:
            int8 = Int8Record(
                file=_decode_file(values, arrays, role, "int8"),
                kind=values.get("int8_kind"),
                agreement=values["int8_agreement"],
                test_error_count=values["int8_test_errors"],
            )
        records[role] = ExportRecord(_decode_file(values, arrays, role, "onnx"), int8)
    return records


def read_file_hashes(record_path: Path) -> dict[str, str]:
    """Return the SHA-256 of a record's files in models/, by filename; empty if it is truncated."""
    try:
        return json.loads(record_path.read_bytes()).get("files", {})
    except ValueError:
        return {}


def _encode_file(file: FileRecord, prefix: str) -> dict[str, Any]:
    return {
        f"{prefix}_bytes": file.file_bytes,
        f"{prefix}_logit_offsets": dict(file.logit_offsets),
    }


def _encode_logits(file: FileRecord, prefix: str) -> dict[str, np.ndarray]:
    split_logits: Sequence[np.ndarray] = file.unshifted_logits or ()
    return {
        f"{prefix}.{key}": logits for key, logits in zip(_SPLIT_KEYS, split_logits, strict=False)
    }


def _decode_file(
    values: Mapping[str, Any], arrays: Mapping[str, np.ndarray], role: str, prefix: str
) -> FileRecord:
    logits = None
    if f"{role}.{prefix}.validation" in arrays:
        logits = HoldoutLogits(*(arrays[f"{role}.{prefix}.{key}"] for key in _SPLIT_KEYS))
    return FileRecord(
        file_bytes=values.get(f"{prefix}_bytes"),
        logit_offsets=values.get(f"{prefix}_logit_offsets", {}),
        unshifted_logits=logits,
    )
