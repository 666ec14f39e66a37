"""The Prefect task that runs one stage of dvc.yaml."""

import os
import time
from typing import Any

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, State

from stillhouse.config.schema import PipelineConfig, TaskOptions
from stillhouse.flows.dvc.planning import ExecutionPlan
from stillhouse.flows.execution.run_context import GPU_TAG, RunContext
from stillhouse.flows.execution.stage_process import StageOutput, run_stage_process
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.progress import LOG_INTERVAL_SECONDS
from stillhouse.utils.resources import is_compute_stage

DEFAULT_TASK_OPTIONS = {"fetch": TaskOptions(retries=2, retry_delay_seconds=10)}
FIRST_PROGRESS_LOG_SECONDS = 3


class StageFailedError(StillhouseError):
    """A stage's process failed. `reason` is "input_refused" if it rejected its input."""


@task(cache_policy=NO_CACHE, persist_result=False)  # DVC is the cache
async def run_stage(stage: str, context: RunContext) -> State:
    """Reproduce `stage` with DVC in a child process, and stream its output to the task's log.

    It is a coroutine because Prefect can interrupt only those in a worker thread, at a timeout.

    Raises:
        StageFailedError: If the process fails.
    """
    if stage not in context.plan.affected_stages:
        return _complete_as_cached(stage, context)

    output = _create_output(stage, context)
    context.incomplete_stages.add(stage)
    with context.console.track_stage(stage):
        result = await run_stage_process(
            stage,
            force=stage in context.plan.forced_stages,
            allow_fork=context.allow_fork,
            environment=context.get_environment(stage),
            output=output,
            stop_event=context.stop_event,
        )

    if result.exit_status and context.stop_event.is_set():
        return Cancelled(name="Stopped", message="The run ended before this stage did.")
    if result.exit_status:
        message = f"Stage {stage} failed: {output.describe_failure(result.exit_status)}"
        get_run_logger().error("%s", message)
        reason = "input_refused" if result.exit_status == os.EX_DATAERR else "stage_failed"
        raise StageFailedError(message, reason=reason)

    output.flush()
    context.incomplete_stages.remove(stage)
    if result.is_cached:
        return _complete_as_cached(stage, context)
    context.console.print_status(stage, "done")
    return Completed()


def configure_stage_task(stage: str, context: RunContext) -> Task:
    """Return `run_stage` with the name, tags, retries and timeout of `stage`."""
    options = _get_task_options(stage, context.plan.config)
    retry_refused_input = options.pop("retry_refused_input", False)

    def should_retry(_task: Task, _task_run: Any, state: State) -> bool:
        is_refusal = getattr(state.data, "reason", None) == "input_refused"
        if context.stop_event.is_set() or (is_refusal and not retry_refused_input):
            return False
        context.console.print_line(stage, f"{state.data} Retrying.", "yellow")
        return True

    return run_stage.with_options(
        name=stage,
        task_run_name=stage.replace("{", "{{").replace("}", "}}"),  # it is a format string
        tags=[GPU_TAG] if _needs_gpu_tag(stage, context.plan) else [],
        retry_condition_fn=should_retry,
        **options,
    )


def raise_stage_failure(context: RunContext) -> None:
    """Raise StageFailedError for the first stage that failed, if any did."""
    stage = context.failed_stage
    if stage is None:
        return
    error = context.futures[stage].result(raise_on_failure=False)
    if isinstance(error, StageFailedError):
        raise error
    if isinstance(error, TimeoutError):
        seconds = _get_task_options(stage, context.plan.config)["timeout_seconds"]
        message = (
            f"Stage {stage} exceeded its timeout of {seconds:g} s, and was stopped. "
            "Raise its timeout_seconds under task_options in params.yaml."
        )
        raise StillhouseError(message, reason="stage_timeout")
    raise StillhouseError(f"Stage {stage} failed: {error!r}", reason="stage_failed")


def _get_task_options(stage: str, config: PipelineConfig) -> dict[str, Any]:
    """Merge the defaults, the options of the stage's `foreach` group and its own, in that order."""
    group = stage.partition("@")[0]
    merged: dict[str, Any] = {}
    for options in (
        DEFAULT_TASK_OPTIONS.get(stage),
        config.task_options.get(group),
        config.task_options.get(stage),
    ):
        if options:
            merged |= {key: value for key, value in vars(options).items() if value is not None}
    return merged


def _needs_gpu_tag(stage: str, plan: ExecutionPlan) -> bool:
    """A cached stage does no work, so it must not wait for a concurrency slot."""
    return is_compute_stage(stage) and stage in plan.affected_stages


def _complete_as_cached(stage: str, context: RunContext) -> State:
    context.console.print_status(stage, "cached")
    return Completed(name="Cached", message="DVC has the outputs for these inputs.")


def _create_output(stage: str, context: RunContext) -> StageOutput:
    """Send the stage's output to both the task's log and the console."""
    logger = get_run_logger()
    next_log_time = time.monotonic() + FIRST_PROGRESS_LOG_SECONDS

    def log_line(line: str) -> None:
        logger.info("%s", line)
        context.console.print_line(stage, line)

    def log_progress(label: str, fraction: float) -> None:
        nonlocal next_log_time
        context.console.update_progress(stage, label, fraction)
        if time.monotonic() >= next_log_time:
            next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            line = f"{fraction:.0%} of {label}"
            logger.info("%s", line)
            context.console.print_progress(stage, line)

    return StageOutput(log_line, log_progress)
