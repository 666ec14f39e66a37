"""The flows: the whole pipeline, data only, and soft labels only."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed, Failed, State
from pydantic import Field

from stillhouse.flows.dvc import release_tracking
from stillhouse.flows.dvc.planning import ExecutionPlan, plan_run
from stillhouse.flows.execution.console import print_cached_stages
from stillhouse.flows.execution.gpus import DEVICE_PATTERN
from stillhouse.flows.execution.locks import AlreadyQueuedError, lock_workspace
from stillhouse.flows.execution.run_context import RunContext, open_run_context
from stillhouse.flows.output_summary import describe_outputs
from stillhouse.flows.server import artifacts, flow_runs, run_history
from stillhouse.flows.stage_task import StageFailedError, configure_stage_task, raise_stage_failure
from stillhouse.release import headline
from stillhouse.release.registry import ReleaseRecord, load_release_record
from stillhouse.utils.errors import StillhouseError

BELOW_GATE = "BelowGate"  # the state of a run whose stages completed, but whose models are refused
DATA_CHANGED = "DataChanged"  # likewise, if classes vanished or many labels changed
CANCELLATION_POLL_SECONDS = 2

Settings = Annotated[
    tuple[str, ...],
    Field(
        title="Edit params.yaml",
        description="Entries such as teacher.epochs=8 or teacher.epochs: 8. They are written to "
        "params.yaml, so they hold for every later run too.",
    ),
]
Stages = Annotated[tuple[str, ...], Field(description="Run only these stages and what they need.")]
Jobs = Annotated[int | None, Field(ge=1, description="The most stages to run at once.")]
Device = Annotated[
    str | None, Field(pattern=DEVICE_PATTERN, description="auto, cpu, cuda[:N] or mps.")
]

_FLOW_OPTIONS: dict[str, Any] = {
    "persist_result": False,
    "on_crashed": [flow_runs.close_task_runs],
    "on_cancellation": [flow_runs.close_task_runs],
}


@flow(**_FLOW_OPTIONS)
def pipeline(
    settings: Settings = (), stages: Stages = (), jobs: Jobs = None, device: Device = None
) -> State:
    """Every stage of dvc.yaml, then the quality gate and the release."""
    return _run_flow(stages, settings, jobs, device)


@flow(**_FLOW_OPTIONS)
def data(settings: Settings = (), jobs: Jobs = None) -> State:
    """Fetch, prepare and convert the data set."""
    return _run_flow(["prepare", "convert"], settings, jobs, None)


@flow(**_FLOW_OPTIONS)
def soft_labels(settings: Settings = (), jobs: Jobs = None, device: Device = None) -> State:
    """Everything up to the teacher's soft labels and their NPZ files."""
    return _run_flow(["soft_labels", "soft_npz"], settings, jobs, device)


@task(cache_policy=NO_CACHE, persist_result=False, task_run_name="release", retries=0)
def release(context: RunContext) -> State:
    """Decide whether this run's candidate replaces the released model, and publish the results."""
    try:
        record, is_new = release_tracking.update_release(context.plan.config)
    except StillhouseError as error:
        get_run_logger().error("%s", error)
        return Failed(message=str(error))
    artifacts.publish_results(record)
    state = _get_release_state(record, is_new)
    run_history.set_outcome_name(state, record)
    return state


def _run_flow(
    targets: Sequence[str], settings: Sequence[str], jobs: int | None, device: str | None
) -> State:
    """Lock the workspace, run what is out of date, and return the flow run's final state."""
    flow_context = FlowRunContext.get()
    assert flow_context and flow_context.flow_run
    flow_run, logger = flow_context.flow_run, get_run_logger()
    device = device or os.environ.get("STILLHOUSE_DEVICE") or "auto"
    flow_runs.initialize_flow_run(settings)
    try:
        with lock_workspace(
            flow_run.name, is_scheduled=flow_run.auto_scheduled, on_wait=flow_runs.set_waiting_state
        ):
            flow_runs.clear_waiting_state()
            flow_runs.close_killed_flow_run()
            with plan_run(targets, settings, logger.warning) as plan:
                has_work = plan.has_work()
            state = _run_stages(plan, jobs, device) if has_work else _finish_idle_run(plan)
    except AlreadyQueuedError:
        run_history.mark_idle()
        state = Cancelled(name="Skipped", message="A run is in progress and another is waiting.")
    except flow_runs.RunCancelledError as error:
        state = Cancelled(message=str(error))
    except StageFailedError as error:  # its task has logged it
        state = Failed(message=str(error))
    except StillhouseError as error:
        logger.error("%s", error)
        state = Failed(message=str(error))
    run_history.clear_outdated_name(state)
    flow_runs.flush_to_server(is_failure=state.is_failed())
    return state


def _run_stages(plan: ExecutionPlan, jobs: int | None, device: str) -> State:
    with open_run_context(plan, jobs, device) as context:
        for stage, upstream_stages in plan.upstream_stages.items():
            upstream_futures = [context.futures[upstream] for upstream in upstream_stages]
            future = configure_stage_task(stage, context).submit(
                stage, context, wait_for=[*upstream_futures, *context.request_resources(stage)]
            )
            context.add_future(stage, future)
        check_cancellation = flow_runs.create_cancellation_check()
        while not context.stop_event.is_set() and not context.wait(CANCELLATION_POLL_SECONDS):
            check_cancellation()
    raise_stage_failure(context)

    if not plan.includes_release:
        summary = describe_outputs(plan)
        get_run_logger().info("%s", summary)
        return Completed(message=summary)
    state = release(context, wait_for=[context.futures["report"]], return_state=True)
    return (Completed if state.is_completed() else Failed)(name=state.name, message=state.message)


def _finish_idle_run(plan: ExecutionPlan) -> State:
    """Create no tasks and no artifacts, so that a frequent schedule does not fill the database."""
    print_cached_stages(plan.upstream_stages)
    run_history.mark_idle()
    if plan.includes_release:
        record = load_release_record()
        if record.is_failure:
            return _get_release_state(headline.clear_change(record), is_new=False)
    message = "Nothing has changed."
    get_run_logger().info("%s", message if plan.includes_release else describe_outputs(plan))
    return run_history.get_earlier_outcome() or Completed(name="Idle", message=message)


def _get_release_state(record: ReleaseRecord, is_new: bool) -> State:
    if record.is_failure:
        get_run_logger().error("%s", headline.format_text(record.headline))
        name = DATA_CHANGED if record.decision == "blocked" else BELOW_GATE
        return Failed(name=name, message=record.reason)
    get_run_logger().info("%s", headline.format_text(record.headline))
    message = " ".join(f"{label}: {text}" for label, text in record.headline)
    is_released = is_new and record.decision == "released"
    return Completed(name="Released" if is_released else "Kept", message=message)
