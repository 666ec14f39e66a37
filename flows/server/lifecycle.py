"""Starts and finds the workspace's Prefect server: on loopback, with a password and a database.

Prefect reads its settings at import time, so import it only inside `open_session` or `connect`.
"""

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.metadata import version

import httpx

from stillhouse.flows.execution import locks
from stillhouse.flows.execution.process_group import ManagedProcessGroup
from stillhouse.flows.server.database import move_damaged_database
from stillhouse.tasks.runtime import classify_error
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_atomically
from stillhouse.utils.errors import StillhouseError

PREFECT_HOME = paths.STATE_DIRECTORY / "prefect"
PASSWORD_FILE = paths.STATE_DIRECTORY / "password"
REPORT_DIRECTORY = PREFECT_HOME / "reports"  # a copy of each run's report, served by app.py
START_TIMEOUT_SECONDS = 300
STOP_TIMEOUT_SECONDS = 3

_ADDRESS_FILE = PREFECT_HOME / "address"  # valid while a process holds the server lock
_DATABASE_FILE = PREFECT_HOME / "prefect.db"
_MIGRATED_VERSION_FILE = PREFECT_HOME / "migrated"  # the Prefect version of the database schema
_LOG_FILE = PREFECT_HOME / "server.log"
# Garbage collection would take a quarter of Prefect's import time.
_UVICORN_SCRIPT = "import gc, sys, uvicorn; gc.set_threshold(100_000); uvicorn.main(sys.argv[2:])"


@contextmanager
def open_session() -> Iterator[None]:
    """Hold the workspace lock, with a server that records the flows called inside the block."""
    with locks.lock_workspace(), connect():
        try:
            yield
        except httpx.HTTPError as error:
            raise StillhouseError(
                f"The Prefect server failed during the run: {_summarize_error(error)}. "
                "Finished stages are kept, so run it again.",
                reason="server_failed",
            ) from None


@contextmanager
def connect(persistent_listener: socket.socket | None = None) -> Iterator[None]:
    """Point Prefect at PREFECT_API_URL, else at the workspace's running server, else at a new one.

    Args:
        persistent_listener: A socket for the new server, which then has the scheduler and the UI.
            Without it the new server is temporary.
    """
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if os.environ.get("PREFECT_API_URL"):
        check_remote_server()
        yield
    elif address := get_local_address():
        _configure_client(address)
        yield
    else:
        with locks.get_lock("server"), _run_local_server(persistent_listener):
            yield


def is_local_server() -> bool:
    """Return whether Prefect points at the workspace's own server."""
    return os.environ.get("PREFECT_HOME") == str(PREFECT_HOME.resolve())


def get_local_address() -> str | None:
    """Return the URL of the workspace's server if it is up. The caller holds the workspace lock."""
    lock = locks.get_lock("server")
    if not locks.try_acquire(lock):
        return _ADDRESS_FILE.read_text()
    lock.release()
    return None


def create_listener(port: int) -> socket.socket:
    """Bind a loopback socket to hand to the server, so that no other process can take the port."""
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_remote_server() -> None:
    """Raise StillhouseError if PREFECT_API_URL is set and that server does not accept requests."""
    url = os.environ.get("PREFECT_API_URL")
    if not url:
        return
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.hello().raise_for_status()
    except httpx.HTTPError as error:
        raise StillhouseError(
            f"Cannot use the Prefect server at {url}: {_summarize_error(error)}. Check it and "
            "PREFECT_API_AUTH_STRING, or unset PREFECT_API_URL to use the workspace's own server.",
            reason="server_unreachable",
        ) from None


def _configure_client(address: str) -> None:
    proxy_exceptions = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    os.environ.update(
        PREFECT_HOME=str(PREFECT_HOME.resolve()),
        PREFECT_API_URL=f"{address}/api",
        PREFECT_API_AUTH_STRING=_get_password(),
        no_proxy=f"127.0.0.1,{proxy_exceptions}",  # a proxy must not receive the password
    )


def _get_password() -> str:
    if not PASSWORD_FILE.exists():
        with write_atomically(PASSWORD_FILE) as temporary_file:
            temporary_file.touch(0o600)
            temporary_file.write_text(f"stillhouse:{secrets.token_urlsafe(24)}\n")
    password = PASSWORD_FILE.read_text().strip()
    if not password:
        raise StillhouseError(
            f"{PASSWORD_FILE} is empty. Delete it to get a new password.", reason="empty_password"
        )
    return password


@contextmanager
def _run_local_server(persistent_listener: socket.socket | None) -> Iterator[None]:
    PREFECT_HOME.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _MIGRATED_VERSION_FILE.exists():  # a killed first start leaves half a schema, no runs
        for database_file in PREFECT_HOME.glob("prefect.db*"):
            database_file.unlink()
    move_damaged_database(_DATABASE_FILE)
    if not _DATABASE_FILE.exists():
        _MIGRATED_VERSION_FILE.unlink(missing_ok=True)
    if PASSWORD_FILE.exists() and not PASSWORD_FILE.read_bytes().strip(b"\0 \n"):
        PASSWORD_FILE.unlink()  # no running server has the lost password
    with ManagedProcessGroup() as group:
        with persistent_listener or create_listener(0) as listener:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            _ADDRESS_FILE.write_text(address)
            _configure_client(address)
            settings = _build_server_settings(address, is_persistent=bool(persistent_listener))
            server = _start_uvicorn(group, listener, settings)
        import_module("prefect.flow_engine")  # while the server starts
        _wait_until_healthy(address)
        _MIGRATED_VERSION_FILE.write_text(version("prefect"))
        _reset_concurrency_slots()
        try:
            yield
        finally:
            drain_client_queues()
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(STOP_TIMEOUT_SECONDS)


def _start_uvicorn(
    group: ManagedProcessGroup, listener: socket.socket, settings: dict[str, str]
) -> subprocess.Popen:
    arguments = [
        "--factory",
        "stillhouse.flows.server.app:create_app",
        f"--fd={listener.fileno()}",
        "--log-level=warning",
        "--timeout-graceful-shutdown=1",
        "--timeout-keep-alive=60",
    ]
    with _LOG_FILE.open("w") as log:
        return group.start(
            [sys.executable, "-Pc", _UVICORN_SCRIPT, "uvicorn", *arguments],
            env={**os.environ, **settings},
            pass_fds=[listener.fileno()],
            stdout=log,
            stderr=log,
        )


def _build_server_settings(address: str, is_persistent: bool) -> dict[str, str]:
    migrated_version = _MIGRATED_VERSION_FILE.exists() and _MIGRATED_VERSION_FILE.read_text()
    return {
        "PREFECT_SERVER_API_AUTH_STRING": _get_password(),
        "PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED": "true",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address,
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(migrated_version != version("prefect")),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(is_persistent),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(PREFECT_HOME.resolve() / "ui"),
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
        "PREFECT_SERVER_TASKS_TAG_CONCURRENCY_SLOT_WAIT_SECONDS": "2",
        "PREFECT_SERVER_EVENTS_RETENTION_PERIOD": "P1D",  # events outlive pruned idle runs
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT__SERVER_EPHEMERAL": "" if is_persistent else "1",
    }


def _wait_until_healthy(address: str) -> None:
    """The request waits in the socket's backlog until the server accepts it or exits."""
    try:
        response = httpx.get(
            f"{address}/api/health", timeout=START_TIMEOUT_SECONDS, trust_env=False
        )
        response.raise_for_status()
    except httpx.HTTPError as error:
        log = _LOG_FILE.read_text(errors="replace").strip()
        if isinstance(error, httpx.TimeoutException):
            cause = f"It did not answer in {START_TIMEOUT_SECONDS} s. Check this machine's load."
        elif log:
            cause = classify_error(log) or f"{log.splitlines()[-1]} See {_LOG_FILE}."
        else:
            cause = "Its process ended without a message, as when the system is out of memory."
        message = f"The Prefect server did not start. {cause}"
        raise StillhouseError(message, reason="server_start_failed") from None


def _reset_concurrency_slots() -> None:
    """Free the slots of killed runs. Their leases were in the previous server's memory."""
    from prefect import get_client
    from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate

    with get_client(sync_client=True) as client:
        for limit in client.read_global_concurrency_limits(limit=200):
            if limit.active_slots:
                update = GlobalConcurrencyLimitUpdate(active_slots=0)
                client.update_global_concurrency_limit(limit.name, update)


def drain_client_queues(timeout_seconds: float = 5) -> None:
    """Send the logs and task run events that Prefect's client has buffered."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=timeout_seconds)
    EventsWorker.drain_all(timeout=timeout_seconds)


def _summarize_error(error: httpx.HTTPError) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
