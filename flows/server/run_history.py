"""Keeps the UI's list of runs readable: names that state the outcome, and few idle runs."""

import re
from contextlib import suppress
from typing import Any

from coolname.data import config as name_generator_config
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, State
from prefect.utilities.names import generate_slug

from stillhouse.release.registry import ReleaseRecord
from stillhouse.report.formatting import format_percent

IDLE_TAG = "idle"  # marks a run that had nothing to do, and may be deleted
MAX_IDLE_RUNS = 20
RELEASE_STATE_NAMES = ("Released", "Kept")

_OUTCOME_NAME = re.compile(r"(released|kept) \S+\.onnx [\d.]+%")


def mark_idle() -> None:
    """Tag this run as idle, and delete its deployment's idle runs beyond `MAX_IDLE_RUNS`.

    A retried run is not tagged, because it holds the record of its earlier attempt.
    """
    if not deployment.id or flow_run.run_count > 1:
        return
    finished_idle_runs = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [deployment.id]},
            "tags": {"all_": [IDLE_TAG]},
            "state": {"type": {"any_": ["COMPLETED", "FAILED", "CANCELLED"]}},
        }
    )
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, tags={*flow_run.tags, IDLE_TAG})
        for expired_run in client.read_flow_runs(
            flow_run_filter=finished_idle_runs,
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            offset=MAX_IDLE_RUNS - 1,
        ):
            with suppress(ObjectNotFound):
                client.delete_flow_run(expired_run.id)


def remove_idle_tag() -> None:
    """Untag an idle run that is retried or copied, since it may now have work to do."""
    if IDLE_TAG in flow_run.tags:
        with get_client(sync_client=True) as client:
            tags = [tag for tag in flow_run.tags if tag != IDLE_TAG]
            client.update_flow_run(flow_run.id, tags=tags)


def get_earlier_outcome() -> State | None:
    """Return the Released or Kept state of this run's previous attempt, if it ended in one."""
    if flow_run.run_count <= 1:
        return None
    with get_client(sync_client=True) as client:
        states = client.read_flow_run_states(flow_run.id)
    final_states = [state for state in states if state.is_final()]
    last_state = max(final_states, key=lambda state: state.timestamp, default=None)
    if last_state is None or last_state.name not in RELEASE_STATE_NAMES:
        return None
    return Completed(name=last_state.name, message=last_state.message)


def set_outcome_name(state: State, record: ReleaseRecord) -> None:
    """Name the run after its release decision. A name that a user typed is left as it is."""
    name = flow_run.name or ""
    is_replaceable = _OUTCOME_NAME.fullmatch(name) or _is_generated_name(name)
    if is_replaceable and state.name in RELEASE_STATE_NAMES and record.test_accuracy is not None:
        accuracy = format_percent(record.test_accuracy, record.test_image_count)
        _set_name(f"{state.name.lower()} {record.model_name} {accuracy}")


def clear_outdated_name(state: State) -> None:
    """Give a retried run a neutral name, if the outcome in its name no longer holds."""
    if state.name not in RELEASE_STATE_NAMES and _OUTCOME_NAME.fullmatch(flow_run.name or ""):
        _set_name(generate_slug(2))


def _set_name(name: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(flow_run.id, name)


def _is_generated_name(name: str) -> bool:
    """Prefect does not record who chose a name. Its own are coolname's `adjective-animal`."""
    adjective, _, animal = name.partition("-")
    return _is_in_word_group(adjective, "adj_any") and _is_in_word_group(animal, "subj")


def _is_in_word_group(word: str, group: str) -> bool:
    config: dict[str, Any] = name_generator_config
    return any(word in config[list_name]["words"] for list_name in config[group]["lists"])
