"""What a released model's file does not record: its name in models/ and its teacher.

Each model has a record in data/manifests/, which serves a rollback or a later release of the file.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

from stillhouse.artifacts.tensors import load_tensors
from stillhouse.data.manifest_paths import MANIFEST_DIRECTORY, get_manifest_path
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically
from stillhouse.utils.errors import check_format_version
from stillhouse.utils.hashing import compute_sha256

FORMAT_VERSION = 1
MAX_RECORDED_MODELS = 30
_LOCK_FILE = Path("dvc.lock")


class Provenance(NamedTuple):
    name: str  # the file's name in models/
    teacher: str | None  # a description; None if it is unknown
    dataset_fingerprint: str
    sequence_number: int  # increases with each model that is released for the first time


def load_provenance(sha256: str) -> Provenance | None:
    return _load_file(_get_path(sha256))


def record_provenance(sha256: str, name: str, dataset_fingerprint: str) -> Provenance:
    """Return the provenance of the model file with this hash, and store it on its first release."""
    provenance = load_provenance(sha256)
    if provenance is None:
        teacher = _describe_teacher() if _is_output_of_current_teacher(name, sha256) else None
        last_number = max((record.sequence_number for record in _load_all().values()), default=0)
        provenance = Provenance(name, teacher, dataset_fingerprint, last_number + 1)
        stored = {
            "version": FORMAT_VERSION,
            "name": provenance.name,
            "teacher": provenance.teacher,
            "data": provenance.dataset_fingerprint,
            "sequence_number": provenance.sequence_number,
        }
        write_bytes_atomically(_get_path(sha256), json.dumps(stored, indent=1).encode())
    return provenance


def prune_records(required_sha256s: Collection[str]) -> None:
    """Delete the records and manifests of all but the latest `MAX_RECORDED_MODELS` models.

    Args:
        required_sha256s: The hashes of models whose records are kept regardless of their age.
    """
    records = _load_all()
    required_paths = {_get_path(sha256) for sha256 in required_sha256s}
    oldest_first = sorted(
        records.keys() - required_paths, key=lambda path: records[path].sequence_number
    )
    for path in oldest_first[: max(0, len(records) - MAX_RECORDED_MODELS)]:
        fingerprint = records.pop(path).dataset_fingerprint
        if all(record.dataset_fingerprint != fingerprint for record in records.values()):
            get_manifest_path(fingerprint).unlink(missing_ok=True)
        path.unlink()


def _get_path(sha256: str) -> Path:
    return MANIFEST_DIRECTORY / f"model-{sha256[:16]}.json"


def _load_all() -> dict[Path, Provenance]:
    files = MANIFEST_DIRECTORY.glob("model-*.json")
    return {path: provenance for path in files if (provenance := _load_file(path))}


def _load_file(path: Path) -> Provenance | None:
    try:
        stored = json.loads(path.read_bytes())
        check_format_version(path, stored["version"], FORMAT_VERSION)
        return Provenance(
            stored["name"], stored["teacher"], stored["data"], stored["sequence_number"]
        )
    except FileNotFoundError, ValueError, LookupError, TypeError:
        return None


def _is_output_of_current_teacher(name: str, sha256: str) -> bool:
    """Return whether the file is models/`name`, and dvc.lock derives it from this teacher."""
    path = paths.MODELS_DIRECTORY / name
    if not (paths.TEACHER_FILE.is_file() and path.is_file() and compute_sha256(path) == sha256):
        return False
    stages = YAML(typ="safe").load(_LOCK_FILE)["stages"] if _LOCK_FILE.exists() else {}
    producers = {
        output["path"]: (stage, output.get("md5"))
        for stage in stages.values()
        for output in stage.get("outs", ())
    }

    def is_current(output_path: str) -> bool:
        if output_path == paths.TEACHER_FILE.as_posix() or output_path not in producers:
            return True
        stage, _ = producers[output_path]
        return all(
            dep.get("md5") == producers[dep["path"]][1] and is_current(dep["path"])
            for dep in stage.get("deps", ())
            if dep["path"] in producers and dep["path"].endswith(".safetensors")
        )

    return is_current(path.as_posix())


def _describe_teacher() -> str:
    _, metadata = load_tensors(paths.TEACHER_FILE, "model", names=())
    if "blueprint" not in metadata:
        return "a user-supplied ONNX model, whose license is not recorded"
    weights_source = metadata["blueprint"].get("origin")
    if weights_source:
        return f"a network with pretrained weights from {weights_source}"
    return "a network trained from scratch"
