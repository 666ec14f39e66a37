"""Opening the workspace's DVC repository, and writing to it safely."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from dvc.dvcfile import Lockfile
from dvc.exceptions import DvcException
from dvc.logger import set_loggers_level
from dvc.repo import Repo, lock_repo
from dvc.stage import PipelineStage, Stage

from stillhouse.config.aliases import check_alias_expansion
from stillhouse.config.validation import read_config_text
from stillhouse.flows.dvc import patches
from stillhouse.tasks.runtime import classify_error
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError


def open_repo() -> Repo:
    """Open the repository of the current directory, without locking it."""
    for path in (paths.PARAMS_FILE, paths.PIPELINE_FILE):  # DVC expands aliases without a limit
        if path.exists():
            check_alias_expansion(read_config_text(path), path)
    patches.skip_unhashable_files()
    patches.ignore_redirect_targets()
    return patches.create_blocking_repo()


@contextmanager
def open_locked_repo() -> Iterator[Repo]:
    """Open and lock the repository. Use it from one thread only.

    Raises:
        StillhouseError: For any DVC or operating system error inside the block.
    """
    try:
        # At any lower level, DVC draws progress bars of its own.
        with set_loggers_level(logging.CRITICAL), open_repo() as repo, lock_repo(repo):
            _remove_stale_rwlock(Path(repo.tmp_dir, "rwlock"))
            yield repo
    except (DvcException, OSError) as error:
        raise StillhouseError(format_error(error), reason="dvc_error") from None


def format_error(error: BaseException) -> str:
    """Return a message for `error` that includes its chained causes, where DVC puts the reason."""
    message = str(error)
    while error.__cause__:
        error = error.__cause__
        message += f": {error}"
    return classify_error(message) or message


def write_lock_entry(repo: Repo, stage: Stage) -> None:
    """Record `stage` atomically. DVC rewrites dvc.lock in place, which a kill would truncate."""
    if not isinstance(stage, PipelineStage):
        stage.dump()
        return
    lock_path = Path(stage.path).with_suffix(".lock")
    with write_atomically(lock_path) as temporary_path:
        if lock_path.exists():
            shutil.copy(lock_path, temporary_path)
        Lockfile(repo, str(temporary_path)).dump(stage)


def track_path(path: Path) -> None:
    """Run `dvc add` on `path`."""
    with open_locked_repo() as repo:
        repo.add(str(path))


def _remove_stale_rwlock(rwlock_path: Path) -> None:
    """Delete DVC's table of path locks unless a live process holds one.

    DVC fails on a truncated table, and treats a zombie process as a holder.
    """
    with suppress(FileNotFoundError, json.JSONDecodeError):
        table = json.loads(rwlock_path.read_text())
        writers = table.get("write", {}).values()
        readers = [holder for holders in table.get("read", {}).values() for holder in holders]
        if any(_is_alive(holder["pid"]) for holder in [*writers, *readers]):
            return
    rwlock_path.unlink(missing_ok=True)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
