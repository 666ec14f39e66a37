"""Replaces a damaged Prefect database. It holds the run history, on which no output depends."""

import logging
import sqlite3
import time
from contextlib import closing
from pathlib import Path

logger = logging.getLogger(__name__)

# SQLITE_ERROR is "no such table", which an empty file gives.
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def move_damaged_database(path: Path) -> None:
    """Move the SQLite files at `path` to a subdirectory `damaged`, if they fail SQLite's check."""
    if not path.exists() or not _is_damaged(path):
        return
    backup_directory = path.parent / "damaged" / str(time.time_ns())
    backup_directory.mkdir(parents=True)
    for file in list(path.parent.glob(f"{path.name}*")):
        file.rename(backup_directory / file.name)
    logger.warning(
        "%s is damaged, and was moved to %s. Prefect's run history starts anew; no model or "
        "release is affected.",
        path,
        backup_directory,
    )


def _is_damaged(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("select 1 from flow_run limit 1")
            return connection.execute("pragma quick_check(1)").fetchone() != ("ok",)
    except sqlite3.DatabaseError as error:
        # The server reports any other error, such as a full disk, when it starts.
        return error.sqlite_errorcode & 0xFF in _DAMAGE_CODES
