"""`stillhouse run`: calls the pipeline flow, but starts no server if there is nothing to do."""

import logging
from collections.abc import Sequence

from stillhouse.flows.dvc.planning import ExecutionPlan, plan_run
from stillhouse.flows.execution.console import print_cached_stages
from stillhouse.flows.execution.fork_server import start_fork_server
from stillhouse.flows.execution.locks import lock_workspace
from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)


def run_pipeline(
    stages: Sequence[str], settings: Sequence[str], jobs: int | None, device: str
) -> ExecutionPlan:
    """Run `stages`, or all of them, and return the plan. A refused release does not raise.

    Raises:
        StillhouseError: If the run is refused, fails or is cancelled.
    """
    with lock_workspace():
        with plan_run(stages, settings, logger.info) as plan:
            has_work = plan.has_work()
            if has_work:
                from stillhouse.flows.server import lifecycle

                start_fork_server(plan, device)  # it imports while Prefect's server starts
                lifecycle.check_remote_server()  # before the edits to params.yaml are committed
        if not has_work:
            print_cached_stages(plan.upstream_stages)
            return plan
        with lifecycle.open_session():
            from stillhouse.flows.pipeline import BELOW_GATE, DATA_CHANGED, pipeline

            state = pipeline(stages=tuple(stages), jobs=jobs, device=device, return_state=True)
    if not state.is_completed() and state.name not in (BELOW_GATE, DATA_CHANGED):
        message = state.message or f"The run ended as {state.name}."
        raise StillhouseError(message, reason="run_failed")
    return plan
