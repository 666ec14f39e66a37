"""The container of Stillhouse's single-file artifacts: safetensors with versioned JSON metadata."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError, check_format_version

# The current format version of each kind of artifact. The kinds are stored in the files.
FORMAT_VERSIONS = {
    "model": 2,
    "soft labels": 2,
    "scores": 2,
    "export logits": 1,
    "checkpoint": 1,
    "seen": 1,
}

# All metadata is under one key, because safetensors writes several keys in arbitrary order.
_METADATA_KEY = "stillhouse"
_RESTORE_HINT = "Recreate it with `stillhouse run`, or download it with `dvc pull`."


def save_tensors(
    path: Path, kind: str, arrays: dict[str, np.ndarray], metadata: dict[str, Any]
) -> None:
    """Write `arrays` and JSON-serializable `metadata` atomically, as an artifact of `kind`."""
    header = json.dumps({"kind": kind, "version": FORMAT_VERSIONS[kind], **metadata})
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with write_atomically(path) as temp_path:
        # safetensors creates files with mode 0600. Restore the mode that the umask gives.
        temp_path.touch()
        default_mode = temp_path.stat().st_mode
        save_file(contiguous_arrays, temp_path, {_METADATA_KEY: header})
        temp_path.chmod(default_mode)


def load_tensors(
    path: Path, kind: str, names: Sequence[str] | None = None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and the metadata of an artifact. With `names`, read only those arrays.

    Raises:
        StillhouseError: If the file is unreadable, is not of `kind` or has a newer version.
    """
    try:
        with safe_open(path, "numpy") as file:
            header = (file.metadata() or {}).get(_METADATA_KEY, "{}")
            metadata = json.loads(header)
            stored_names = file.keys()
            arrays = {
                name: file.get_tensor(name)
                for name in stored_names
                if names is None or name in names
            }
    except (OSError, ValueError, SafetensorError) as error:
        raise StillhouseError(
            f"{path} cannot be read: {error}. {_RESTORE_HINT}", reason="unreadable_artifact"
        ) from None
    if metadata.pop("kind", None) != kind:
        raise StillhouseError(
            f"{path} is not a Stillhouse {kind} file. {_RESTORE_HINT}", reason="wrong_artifact_kind"
        )
    check_format_version(path, metadata.pop("version"), FORMAT_VERSIONS[kind])
    return arrays, metadata
