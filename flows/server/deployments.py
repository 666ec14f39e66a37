"""`stillhouse serve`: the server, the UI and a deployment of each flow, until Ctrl-C."""

import hashlib
import logging
import os
import re
import socket
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from stillhouse.config.loading import load_config
from stillhouse.flows.execution.locks import lock_workspace
from stillhouse.flows.server import artifacts, lifecycle
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.transaction import FileTransaction
from stillhouse.workspace.upgrade import upgrade_workspace

logger = logging.getLogger(__name__)

DEFAULT_PORT = 4200
_INTERVAL_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def serve_workspace(cron: str | None, every: str | None, port: int | None) -> None:
    """Serve the flows until interrupted. `cron` or `every` schedules the pipeline flow."""
    if cron and every:
        raise StillhouseError("Give --cron or --every, not both.", reason="conflicting_options")
    interval = parse_interval(every) if every else None
    load_config()  # an invalid params.yaml is reported now, not at the first scheduled run
    is_local = not os.environ.get("PREFECT_API_URL")
    with ExitStack() as stack:
        # The lock ensures that no run has a temporary server up, or finds this one half started.
        with lock_workspace(), FileTransaction() as transaction:
            upgrade_workspace(transaction)
            if is_local and (address := lifecycle.get_local_address()):
                message = f"This workspace is already served at {address}."
                raise StillhouseError(message, reason="already_served")
            stack.enter_context(lifecycle.connect(_create_listener(port) if is_local else None))
            transaction.commit()
            if is_local:  # on a shared server, the latest artifacts may be another workspace's
                artifacts.publish_unpublished_release()
        _serve_deployments(cron, interval, is_local)


def parse_interval(text: str) -> timedelta:
    """Parse an interval of at least one second, such as "90s", "30m", "6h" or "1d"."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    interval = timedelta(**{_INTERVAL_UNITS[match[2]]: float(match[1])}) if match else timedelta()
    if interval < timedelta(seconds=1):
        raise StillhouseError(
            f"--every {text} is not an interval. Write it as 90s, 30m, 6h or 1d.",
            reason="invalid_interval",
        )
    return interval


def _create_listener(port: int | None) -> socket.socket:
    try:
        return lifecycle.create_listener(DEFAULT_PORT if port is None else port)
    except OSError as error:
        if port is None:  # another workspace has the default port
            return lifecycle.create_listener(0)
        message = f"Cannot use port {port}: {error.strerror}."
        raise StillhouseError(message, reason="port_unavailable") from None


def _serve_deployments(cron: str | None, interval: timedelta | None, is_local: bool) -> None:
    import prefect
    from prefect.deployments.runner import EntrypointType
    from prefect.settings import get_current_settings

    from stillhouse.flows.pipeline import data, pipeline, soft_labels

    options: dict[str, Any] = {
        "name": _get_deployment_name(is_local),
        "entrypoint_type": EntrypointType.MODULE_PATH,
    }
    deployments: list[Any] = [
        pipeline.to_deployment(schedules=_create_schedules(cron, interval), **options),
        data.to_deployment(**options),
        soft_labels.to_deployment(**options),
    ]
    logger.info("Prefect UI: %s", get_current_settings().ui_url)
    if is_local:
        logger.info("Password:   in %s", lifecycle.PASSWORD_FILE.resolve())
    if interval:
        logger.info("Schedule:   every %s", interval)
    else:
        logger.info("Schedule:   %s", f"at '{cron}', local time" if cron else "none")
    logger.info("Press Ctrl-C to stop.")
    prefect.serve(*deployments, print_starting_message=False, query_seconds=2, prefetch_seconds=0)


def _create_schedules(cron: str | None, interval: timedelta | None) -> list[Any]:
    from prefect.schedules import Cron, Interval
    from tzlocal import get_localzone_name

    if not cron:
        return [Interval(interval)] if interval else []
    try:
        return [Cron(cron, timezone=get_localzone_name())]
    except ValueError:
        raise StillhouseError(
            f"--cron '{cron}' is not a cron expression. Give five fields, as in '0 2 * * *'.",
            reason="invalid_cron",
        ) from None


def _get_deployment_name(is_local: bool) -> str:
    """On a shared server, two workspaces with one name must not take each other's runs."""
    name = re.sub(r"[^\w-]+", "-", Path.cwd().name)
    location_hash = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{Path.cwd()}")).hexdigest()
    return name if is_local else f"{name}-{location_hash[:6]}"
