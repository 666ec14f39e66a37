"""Protects files among a stage's outputs that DVC's cache does not hold.

Running the stage would destroy them. `python -m` this module checks the stage named in argv.
"""

import logging
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from dvc.output import Output
from dvc.stage import Stage
from dvc_data.hashfile.hash import hash_file

from stillhouse.flows.dvc.commands import is_builtin_command
from stillhouse.flows.dvc.damaged_outputs import list_truncated_files
from stillhouse.flows.dvc.repo import open_repo
from stillhouse.tasks.runtime import exit_on_user_error, get_in_progress_marker
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.logging import configure_console_logging

logger = logging.getLogger("stillhouse.flows.dvc.untracked_outputs")  # __name__ may be __main__

PARTIAL_OUTPUT_DIRECTORY = paths.STATE_DIRECTORY / "set-aside"
MAX_LISTED_FILES = 10


def check_untracked_outputs(stages: Iterable[Stage]) -> None:
    """Make sure that running `stages` destroys no file.

    Truncated outputs, and the untracked files of an interrupted stage, are moved to
    `PARTIAL_OUTPUT_DIRECTORY`.

    Raises:
        StillhouseError: If any other stage has untracked files among its outputs.
    """
    endangered_files: list[Path] = []
    for stage in stages:
        _move_partial_outputs(list_truncated_files(stage))
        files = _list_untracked_files(stage)
        marker = get_in_progress_marker(stage.addressing)
        if marker.exists():
            _move_partial_outputs(files)
            marker.unlink()
        else:
            endangered_files += files
    if not endangered_files:
        return
    listing = "".join(f"\n  {file}" for file in endangered_files[:MAX_LISTED_FILES])
    if len(endangered_files) > MAX_LISTED_FILES:
        listing += f"\n  and {len(endangered_files) - MAX_LISTED_FILES:,} more"
    raise StillhouseError(
        "These files are inside a stage's output. The stage did not write them, and DVC's "
        f"cache does not hold them:{listing}\n"
        "Move or delete them, or give the output another path.",
        reason="untracked_output",
    )


def _list_untracked_files(stage: Stage) -> list[Path]:
    if not stage.cmd:
        return []
    # DVC does not delete a persistent output, but a built-in stage replaces it.
    is_builtin = is_builtin_command(str(stage.cmd))
    outputs = [output for output in stage.outs if is_builtin or not output.persist]
    return [file for output in outputs for file in _iter_uncached_files(output)]


def _iter_uncached_files(output: Output) -> Iterator[Path]:
    root = Path(output.fs_path)
    if output.protocol != "local" or root.is_symlink() or not root.exists():
        return
    matches_lock = bool(output.hash_info) and output.exists and not output.changed_checksum()
    for file in _iter_files(root):
        # A directory's hash omits the files in .dvcignore, yet DVC deletes them too.
        if matches_lock and not output.repo.dvcignore.is_ignored_file(file):
            continue
        # Not `output.cache`: for an output that dvc.lock lacks, that is the cache of DVC 2.
        _, hash_info = hash_file(file, output.fs, "md5", state=output.repo.state)
        if not output.repo.cache.local.exists(hash_info.value):
            yield Path(os.path.relpath(file))


def _iter_files(root: Path) -> Iterator[str]:
    """Yield the files at `root`, except symlinks, whose targets survive, and temporary files."""
    if root.is_file():
        yield str(root)
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not name.startswith((".stillhouse-tmp-", "__pycache__"))
        ]
        files = (f"{directory}/{name}" for name in sorted(names) if name != ".DS_Store")
        yield from (file for file in files if not os.path.islink(file))  # noqa: PTH114


def _move_partial_outputs(files: list[Path]) -> None:
    """Move instead of deleting: a partial output cannot be told from a file that a user added."""
    if not files:
        return
    directory = PARTIAL_OUTPUT_DIRECTORY / str(time.time_ns())
    for file in files:
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, directory / file)
    logger.info("Moved incomplete output, such as %s, to %s.", files[0], directory)


if __name__ == "__main__":
    configure_console_logging()
    with exit_on_user_error(), open_repo() as repo:
        check_untracked_outputs(repo.stage.collect(sys.argv[1]))
