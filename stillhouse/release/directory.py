"""Replacement of several files of a directory in one atomic step."""

import ctypes
import errno
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from stillhouse.utils.filesystem import create_temp_directory

type FileChanges = Mapping[str, bytes | None]  # by relative path; None deletes the path

_AT_FDCWD = -100
_EXCHANGE_FLAG = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS
_TEMP_PREFIX = ".stillhouse-tmp-"  # listed in .dvcignore
# The file system cannot exchange directories, or the directory is a mount point.
_UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EBUSY}


def update_directory(directory: Path, changes: FileChanges) -> None:
    """Apply all of `changes` or none, even if the disk fills or the process is killed.

    A copy of `directory` with the changes is exchanged with it. The original is then updated too
    and exchanged back, so that a bind mount or a working directory that refers to it stays valid.

    If the file system cannot exchange directories, the files are renamed in the order of `changes`
    after all of them have been written.
    """
    directory = directory.resolve()
    directory.mkdir(exist_ok=True)
    for leftover in directory.glob(f"{_TEMP_PREFIX}*"):
        _delete(leftover)
    with create_temp_directory("release-staging") as staging_directory:
        staged_files: dict[str, Path | None] = {}
        for index, (name, content) in enumerate(changes.items()):
            staged_file = staging_directory / str(index)
            staged_files[name] = None if content is None else _write_durably(staged_file, content)

        copy = staging_directory / "copy"
        shutil.copytree(directory, copy, symlinks=True, copy_function=_link_or_copy)
        _install_files(staged_files, copy)
        if _exchange_paths(copy, directory):
            _install_files(staged_files, copy)
            _exchange_paths(copy, directory)
        else:
            _install_files(staged_files, directory)


def _write_durably(path: Path, content: bytes) -> Path:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # some file systems report a full disk only here
    return path


def _install_files(staged_files: Mapping[str, Path | None], directory: Path) -> None:
    """Allocate every file in `directory` under a temporary name, and only then rename them."""
    temp_paths = [directory / f"{_TEMP_PREFIX}{index}" for index in range(len(staged_files))]
    try:
        for staged_file, temp_path in zip(staged_files.values(), temp_paths, strict=True):
            if staged_file:
                _link_or_copy(staged_file, temp_path)
        for (name, staged_file), temp_path in zip(staged_files.items(), temp_paths, strict=True):
            if staged_file:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                temp_path.replace(directory / name)
            else:
                _delete(directory / name)
    finally:
        for temp_path in temp_paths:
            temp_path.unlink(missing_ok=True)


def _link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False if the system does not support that for them."""
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):
        status = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE_FLAG)
    elif hasattr(libc, "renamex_np"):
        status = libc.renamex_np(bytes(first), bytes(second), _EXCHANGE_FLAG)
    else:
        return False
    error_number = ctypes.get_errno()
    if status and error_number not in _UNSUPPORTED_ERRNOS:
        raise OSError(error_number, os.strerror(error_number), str(second))
    return not status
