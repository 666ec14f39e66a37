"""Atomic writes: a file or directory appears complete, by a rename, or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_TEMP_PREFIX = ".stillhouse-tmp-"  # listed in .dvcignore


@contextmanager
def write_atomically(path: Path, *, replace_directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    The caller creates a file or a directory at the temporary path. It is under the parent of
    `path`, so the rename does not cross file systems.

    Args:
        path: The destination. Missing parent directories are created.
        replace_directory: Allow the destination to be a non-empty directory, which is deleted.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=_TEMP_PREFIX, dir=path.parent) as temp_directory:
        temp_path = Path(temp_directory) / path.name
        yield temp_path
        if replace_directory and path.exists():
            # The previous contents are deleted together with the temporary directory.
            path.rename(temp_path.with_name(f"{path.name}.old"))
        temp_path.replace(path)


@contextmanager
def replace_entries(directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield an empty directory, whose entries replace `names` in `directory` if the block succeeds.

    Other entries of `directory` are kept, and a name that the block does not create is deleted.
    The last name is removed first and added last, so it exists only while the others are complete.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=_TEMP_PREFIX, dir=directory) as temp_directory:
        new_directory = Path(temp_directory, "new")
        new_directory.mkdir()
        yield new_directory
        if unlisted_names := {path.name for path in new_directory.iterdir()} - set(names):
            raise ValueError(f"`names` omits the written entries {sorted(unlisted_names)}.")
        for name in reversed(names):
            if (directory / name).exists(follow_symlinks=False):
                (directory / name).rename(Path(temp_directory, f"old-{name}"))
        for name in names:
            if (new_directory / name).exists():
                (new_directory / name).rename(directory / name)


def write_bytes_atomically(path: Path, content: bytes) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content)
