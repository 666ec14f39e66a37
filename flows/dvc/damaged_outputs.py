"""Detects the outputs of built-in stages that a power loss or an interrupted copy has damaged."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dvc.output import Output
from dvc.stage import Stage
from dvc_data.hashfile.hash import hash_file
from dvc_objects.errors import ObjectFormatError

from stillhouse.flows.dvc.commands import is_builtin_command

_CHUNK_BYTES = 1 << 20


def list_truncated_files(stage: Stage) -> list[Path]:
    """Return the stage's files that hold only a part of what dvc.lock records, and no edit.

    If DVC's cache has a corrupt copy of a changed or missing file, that copy is deleted, since DVC
    would restore it without verification.
    """
    truncated_files = []
    for output in _list_builtin_outputs(stage):
        if not output.hash_info or (output.exists and not output.changed_checksum()):
            continue
        for file, expected_md5 in _iter_changed_files(output):
            cached_file = Path(output.cache.oid_to_path(expected_md5))
            is_cache_corrupt = cached_file.exists() and _compute_md5(cached_file) != expected_md5
            if is_cache_corrupt:
                cached_file.unlink()
            if not file.is_file():
                continue
            if cached_file.exists():
                is_truncated = _is_truncated_copy(file, cached_file)
            else:  # dvc.lock has no size for a file in a directory
                expected_bytes = 1 if output.hash_info.isdir else output.meta.size or 1
                is_truncated = is_cache_corrupt or file.stat().st_size < expected_bytes
            if is_truncated:
                truncated_files.append(Path(os.path.relpath(file)))
    return truncated_files


def has_unreadable_output(stage: Stage) -> bool:
    """Return whether a JSON or safetensors output cannot be parsed.

    DVC regards such a stage as up to date if dvc.lock has the hash of the damaged file.
    """
    files = (Path(output.fs_path) for output in _list_builtin_outputs(stage))
    return any(file.is_file() and not _is_readable(file) for file in files)


def _list_builtin_outputs(stage: Stage) -> list[Output]:
    if not stage.cmd or not is_builtin_command(str(stage.cmd)):
        return []
    return [output for output in stage.outs if output.protocol == "local" and output.use_cache]


def _iter_changed_files(output: Output) -> Iterator[tuple[Path, str]]:
    """Yield each recorded file of `output` that is missing or differs, with its recorded MD5."""
    root = Path(output.fs_path)
    if not output.hash_info.isdir:
        yield root, output.hash_info.value
        return
    tree = None
    with suppress(FileNotFoundError, ObjectFormatError):  # the directory's listing is not cached
        tree = output.get_obj()
    for key, _, expected_hash in tree or ():
        file = root.joinpath(*key)
        if file.is_file():
            _, actual_hash = hash_file(str(file), output.fs, "md5", state=output.repo.state)
            if actual_hash.value == expected_hash.value:
                continue
        yield file, expected_hash.value


def _compute_md5(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _is_truncated_copy(path: Path, original_path: Path) -> bool:
    """Return whether `path` is a prefix of `original_path`, followed by nothing but zero bytes."""
    with path.open("rb") as stream, original_path.open("rb") as original_stream:
        while chunk := stream.read(_CHUNK_BYTES):
            if not original_stream.read(_CHUNK_BYTES).startswith(chunk.rstrip(b"\0")):
                return False
    return True


def _is_readable(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            return _read_safetensors_size(path) == path.stat().st_size
    except ValueError:
        return False
    return True


def _read_safetensors_size(path: Path) -> int:
    """Return the file size that the header implies. The library would import NumPy in every run."""
    with path.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(header_bytes, path.stat().st_size)))
    header.pop("__metadata__", None)
    data_bytes = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
    return 8 + header_bytes + data_bytes
