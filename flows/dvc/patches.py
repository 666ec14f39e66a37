"""Every use of a private API of DVC, dvc-data or fsspec.

pyproject.toml bounds the versions of these packages, and tests/flows/dvc/test_patches.py has a
contract test for each function here.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from dvc.repo import Repo
from dvc.stage import Stage
from dvc.stage.exceptions import StageCmdFailedError

# Arguments: the command line, its working directory, its environment, and a function that runs it
# in a shell as DVC would. Returns the exit status.
type CommandRunner = Callable[[str, str, dict[str, str], Callable[[], int]], int]


def create_blocking_repo() -> Repo:
    """Open the repository so that it waits for DVC's lock, as `dvc --wait-for-lock` does."""
    return Repo(_wait_for_lock=True)


@cache
def skip_unhashable_files() -> None:
    """Hide unreadable files and nested .dvcignore files from DVC's directory hashing.

    DVC fails on both. The fetch stage's own listing reports unreadable files by name.
    """
    build: Any = import_module("dvc_data.hashfile.build")
    walk_files = build._walk_files

    def walk_hashable_files(fs: Any, path: str, ignore: Any = None) -> Iterator:
        return walk_files(fs, path, ignore and _HashableFileFilter(ignore))

    build._walk_files = walk_hashable_files


class _HashableFileFilter:
    def __init__(self, ignore: Any) -> None:
        self._ignore = ignore

    def walk(self, fs: Any, path: str) -> Iterator[tuple[str, list[str], list[str]]]:
        for root, directories, names in self._ignore.walk(fs, path):
            hashable_names = [
                name
                for name in names
                if name != ".dvcignore" and os.access(f"{root}/{name}", os.R_OK)
            ]
            yield root, directories, hashable_names


@cache
def ignore_redirect_targets() -> None:
    """Make DVC hash the requested URL, not the URL that it redirects to.

    Without an ETag the URL is part of the hash, and a signed redirect differs on every request.
    """
    http: Any = import_module("fsspec.implementations.http")
    get_file_info = http._file_info

    async def get_requested_file_info(url: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return await get_file_info(url, *args, **kwargs) | {"url": url}

    http._file_info = get_requested_file_info


def intercept_commands(runner: CommandRunner) -> None:
    """Pass every stage command of this process to `runner`.

    DVC does not call `runner` for a stage that it restores from the run cache.
    """
    run_module: Any = import_module("dvc.stage.run")
    run_with_dvc = run_module._run

    def run_command(executable: str, command: str, **popen_options: Any) -> None:
        def run_in_shell() -> int:
            try:
                run_with_dvc(executable, command, **popen_options)
            except StageCmdFailedError as error:  # only its message holds the exit status
                return int(str(error).rpartition(" ")[2])
            return 0

        exit_status = runner(command, popen_options["cwd"], popen_options["env"], run_in_shell)
        if exit_status:
            raise StageCmdFailedError(command, exit_status)

    run_module._run = run_command


def verify_before_save(stage: Stage, verify: Callable[[list[Any]], None]) -> None:
    """Call `verify` after DVC has hashed the stage's deps and before it records the result.

    Args:
        verify: Receives the deps whose hash changed since the stage started. If it raises,
            neither the run cache nor dvc.lock is written.
    """
    save, save_deps = stage.save, stage.save_deps

    def verify_and_save(**options: bool) -> None:
        initial_hashes = [dep.hash_info for dep in stage.deps]
        save_deps()
        pairs = zip(stage.deps, initial_hashes, strict=True)
        verify([dep for dep, initial_hash in pairs if dep.hash_info != initial_hash])
        stage.save_deps = lambda **_: None  # the verified hashes are the recorded ones
        save(**options)

    stage.save = verify_and_save
