"""Keeps the server's record of the current flow run and its task runs accurate."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from uuid import UUID

import httpx
from prefect import Flow, get_client, get_run_logger
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, TaskRun
from prefect.exceptions import CancelledRun, FailedRun, ObjectNotFound, Pause
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Crashed, Running, State

from stillhouse.flows.dvc import recovery
from stillhouse.flows.server import lifecycle, run_history
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.urls import strip_credentials

WAITING = "Waiting"  # the state of a run while another run holds the workspace lock
FLUSH_TIMEOUT_SECONDS = 5
# The UI polls a run's state every 5 s, and its log every 5 s while that state is Running.
UI_REFRESH_SECONDS = 11


class RunCancelledError(StillhouseError):
    """The run was cancelled, and no runner is there to terminate its process."""


def initialize_flow_run(settings: Sequence[str]) -> None:
    """Filter duplicate log records, redact `settings`, and reset a run that is being retried."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_should_log_record)
    redacted_settings = list(map(strip_credentials, settings))
    if redacted_settings != list(settings):  # the server has stored them as they were typed
        parameters = flow_run.parameters | {"settings": redacted_settings}
        with get_client(sync_client=True) as client:
            client.update_flow_run(flow_run.id, parameters=parameters)
    run_history.remove_idle_tag()


def _should_log_record(record: logging.LogRecord) -> bool:
    """Prefect would repeat a failure's cause for the task, for the flow and in a traceback."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, FailedRun | CancelledRun | StillhouseError | TimeoutError):
        return False
    message = record.getMessage()
    is_final_failure = message.startswith("Task run failed with") and " - Retry " not in message
    return not is_final_failure and not message.startswith("Finished in state")


def set_waiting_state(message: str) -> None:
    get_run_logger().warning("%s", message)
    _replace_state("Running", Running(name=WAITING, message=message))


def clear_waiting_state() -> None:
    _replace_state(WAITING, Running())


def _replace_state(expected_name: str, state: State) -> None:
    with get_client(sync_client=True) as client:
        if client.read_flow_run(flow_run.id).state_name == expected_name:
            client.set_flow_run_state(flow_run.id, state, force=True)


def create_cancellation_check() -> Callable[[], None]:
    """Return a function that raises if the run was cancelled or paused, or its runner has died."""
    runner_pid = os.getppid() if deployment.id else None

    def check_cancellation() -> None:
        if runner_pid and os.getppid() != runner_pid:
            message = "The process that served this run has exited."
            raise RunCancelledError(message, reason="runner_exited")
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            state = client.read_flow_run(flow_run.id).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                raise RunCancelledError("The run was cancelled.", reason="cancelled")
            if state and state.is_paused():  # only on a remote server; resuming restarts the flow
                raise Pause(state=state)

    return check_cancellation


def close_killed_flow_run() -> None:
    """Mark a killed flow run and its task runs as Crashed. Otherwise they stay Running forever."""
    killed_id = recovery.get_killed_flow_run_id()
    if not killed_id:
        return
    crashed: State = Crashed(message="Its process was killed.")
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        killed_run = client.read_flow_run(UUID(killed_id))
        is_retry_of_it = killed_id == flow_run.id
        if killed_run.state and not killed_run.state.is_final() and not is_retry_of_it:
            client.set_flow_run_state(killed_id, crashed, force=True)
        close_task_runs(None, killed_run, crashed)


def close_task_runs(flow: Flow | None, flow_run: FlowRun, state: State) -> None:
    """End the task runs of a crashed or cancelled flow run. It is a flow state hook."""
    create_state = Crashed if state.is_crashed() else Cancelled
    lifecycle.drain_client_queues()
    with get_client(sync_client=True) as client:
        for task_run in _read_open_task_runs(flow_run.id):
            final_state: State = create_state(message="The flow run ended before this task did.")
            client.set_task_run_state(task_run.id, final_state, force=True)


def flush_to_server(is_failure: bool) -> None:
    """Wait until the server has this run's logs and task states.

    Prefect sends both in the background, and its UI stops polling once a run's state is final.
    """
    lifecycle.drain_client_queues()
    deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
    with suppress(httpx.HTTPError):
        while _read_open_task_runs(flow_run.id) and time.monotonic() < deadline:
            time.sleep(0.1)
    # The local server makes an open page refresh itself. Another server's page needs one more poll.
    if is_failure and deployment.id and not lifecycle.is_local_server():
        time.sleep(UI_REFRESH_SECONDS)


def _read_open_task_runs(flow_run_id: UUID | str) -> list[TaskRun]:
    """Return the task runs that have not ended. NotReady ones never start, so they have ended."""
    open_states = {"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED"]}}
    with get_client(sync_client=True) as client:
        task_runs = client.read_task_runs(
            flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": [flow_run_id]}}),
            task_run_filter=TaskRunFilter.model_validate({"state": open_states}),
        )
    return [task_run for task_run in task_runs if task_run.state_name != "NotReady"]
