"""File checksums and cache keys."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_cache_key(*values: object) -> str:
    """Return the SHA-256, in hexadecimal, of a canonical JSON encoding of `values`.

    At any depth, a `Path` is represented by its file's content and a dataclass by its fields, so
    moving the file or renaming the class does not change the key. Neither does the order of a
    mapping or a set. Lists and tuples are equivalent.

    Raises:
        TypeError: If a value has no JSON representation.
    """
    return hashlib.sha256(_encode_canonically(values).encode()).hexdigest()


def _encode_canonically(value: object) -> str:
    return json.dumps(value, default=_to_json_value, sort_keys=True, separators=(",", ":"))


def _to_json_value(value: Any) -> object:
    """Convert a value that `json` cannot encode into one that it can."""
    if isinstance(value, Path):
        return {"$file": compute_sha256(value)}
    if isinstance(value, bytes):
        return {"$bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, set | frozenset):
        return {"$set": sorted(_encode_canonically(item) for item in value)}
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar, detected without importing NumPy
        return value.item()
    raise TypeError(f"Cannot compute a cache key from a value of type {type(value).__name__}.")
