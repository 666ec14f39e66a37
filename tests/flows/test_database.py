import os
import sqlite3
from contextlib import closing

import pytest

from stillhouse.flows.server.database import move_damaged_database


@pytest.fixture
def database_path(tmp_path):
    path = tmp_path / "prefect.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("create table flow_run as select zeroblob(100000)")
    return path


def test_intact_database_stays(database_path):
    move_damaged_database(database_path)

    assert list(database_path.parent.iterdir()) == [database_path]


@pytest.mark.parametrize("size", [0, 10, 50_000])
def test_truncated_database_is_moved(database_path, size):
    os.truncate(database_path, size)

    move_damaged_database(database_path)

    assert not database_path.exists()
    assert len(list(database_path.parent.glob("damaged/*/prefect.db"))) == 1
