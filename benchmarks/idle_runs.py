"""How Prefect's database grows over idle runs: python benchmarks/idle_runs.py [RUN_COUNT]."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.prefect_server import Server
from support.workspaces import create_stub_workspace


def main(run_count: int = 200) -> None:
    with TemporaryDirectory() as directory:
        workspace = create_stub_workspace(Path(directory, "idle"))
        server = Server(workspace)
        try:
            for idle_count in range(run_count + 1):  # the first run has work to do
                state = server.wait_until_final(server.trigger_run())
                assert state["name"] == ("Idle" if idle_count else "Completed")
                if idle_count % (run_count // 4) == 0:
                    size = describe_database_size(workspace / ".stillhouse/prefect/prefect.db")
                    print(f"{idle_count} idle runs: {size}", flush=True)
        finally:
            server.stop()


def describe_database_size(database_file: Path) -> str:
    with closing(sqlite3.connect(database_file)) as database:
        table_bytes = dict(database.execute("select name, sum(pgsize) from dbstat group by name"))
    event_bytes = sum(size for name, size in table_bytes.items() if "event" in name)
    return f"{sum(table_bytes.values()) / 1e6:.2f} MB, {event_bytes / 1e6:.2f} MB of it events"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
