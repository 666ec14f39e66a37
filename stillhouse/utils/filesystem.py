"""Directory traversal and temporary directories."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError


def walk_files(root: Path, should_skip: Callable[[str], bool]) -> Iterator[tuple[str, os.DirEntry]]:
    """Yield the relative POSIX path and the directory entry of each file under `root`.

    Symbolic links are followed, and the order is arbitrary. Hidden files and directories are
    skipped, as are those whose name satisfies `should_skip`.

    Raises:
        StillhouseError: If a directory is not readable.
    """

    def walk_directory(
        directory: Path, prefix: str, ancestors: tuple[Path, ...]
    ) -> Iterator[tuple[str, os.DirEntry]]:
        resolved_directory = directory.resolve()
        if resolved_directory in ancestors:  # a cycle of symbolic links
            return
        for entry in _list_entries(directory):
            if entry.name.startswith(".") or should_skip(entry.name):
                continue
            relative_path = prefix + entry.name
            if entry.is_dir():
                yield from walk_directory(
                    Path(entry), f"{relative_path}/", (*ancestors, resolved_directory)
                )
            elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is read
                yield relative_path, entry

    return walk_directory(root, "", ())


def list_source_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, else the sorted files under it, less hidden ones and bytecode."""
    if path.is_file():
        return [path]
    entries = walk_files(path, should_skip=lambda name: name == "__pycache__")
    return sorted(Path(entry) for _, entry in entries)


def _list_entries(directory: Path) -> list[os.DirEntry]:
    try:
        return list(os.scandir(directory))
    except FileNotFoundError:  # deleted since its parent was listed
        return []
    except PermissionError:
        raise StillhouseError(
            f"No permission to read {directory}. Grant read access, or move the directory.",
            reason="permission_denied",
        ) from None


@contextmanager
def create_temp_directory(name: str) -> Iterator[Path]:
    """Yield the empty directory `.stillhouse/<name>` as an absolute path, and delete it on exit.

    It is on the workspace's disk. The name is fixed, so killed processes leave at most one behind.
    """
    directory = (paths.STATE_DIRECTORY / name).absolute()
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
