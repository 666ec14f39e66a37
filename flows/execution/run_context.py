"""What the stage tasks of one flow run share, and how they are stopped."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from prefect.concurrency.services import ConcurrencySlotAcquisitionWithLeaseService
from prefect.exceptions import UpstreamTaskError
from prefect.futures import PrefectConcurrentFuture, PrefectFuture
from prefect.runtime import flow_run
from prefect.states import State, StateType
from pydantic import PrivateAttr

from stillhouse.flows.dvc import recovery
from stillhouse.flows.dvc.planning import ExecutionPlan
from stillhouse.flows.execution import fork_server
from stillhouse.flows.execution.console import ConsoleReporter
from stillhouse.flows.execution.gpus import Environment, list_gpu_environments
from stillhouse.flows.execution.resources import ResourcePool

GPU_TAG = "gpu"
STOP_GRACE_SECONDS = 3


class RunContext:
    """Passed to every stage task of a flow run.

    Attributes:
        stop_event: Set when a stage has failed or the run is ending. Running stages are killed.
        incomplete_stages: Those that started and have not succeeded, so may lack their outputs.
        futures: The future of each submitted stage.
        failed_stage: The first stage whose task did not complete, if any.
    """

    def __init__(self, plan: ExecutionPlan, max_jobs: int | None, device: str) -> None:
        self.plan = plan
        self._device = device
        self.allow_fork = fork_server.can_fork_stages(device)
        self.console = ConsoleReporter(plan.upstream_stages)
        self.stop_event = threading.Event()
        self.incomplete_stages: set[str] = set()
        self.futures: dict[str, PrefectConcurrentFuture] = {}
        self.failed_stage: str | None = None
        self._ended_stages: set[str] = set()
        self._task_ended = threading.Condition()
        affected_graph = {
            stage: [parent for parent in parents if parent in plan.affected_stages]
            for stage, parents in plan.upstream_stages.items()
            if stage in plan.affected_stages
        }
        self._pool = ResourcePool(affected_graph, max_jobs, list_gpu_environments(device))
        self._dependencies: list[ResourceDependency] = []

    def request_resources(self, stage: str) -> list[ResourceDependency]:
        """Return the `wait_for` entries for the cores and GPU of `stage`; none if it is cached.

        The task is Pending meanwhile, so the wait is no part of its duration or its timeout.
        """
        if stage not in self.plan.affected_stages:
            return []
        dependency = ResourceDependency.from_allocation(self._pool.allocations[stage])
        self._dependencies.append(dependency)
        return [dependency]

    def get_environment(self, stage: str) -> Environment:
        """Return the variables that select the device of a stage whose resources are granted."""
        return {"STILLHOUSE_DEVICE": self._device, **self._pool.allocations[stage].result()}

    def add_future(self, stage: str, future: PrefectFuture) -> None:
        """Release the stage's resources when its task completes, or stop the run if it fails."""
        assert isinstance(future, PrefectConcurrentFuture)  # from the thread pool task runner
        future.wrapped_future.add_done_callback(lambda done: self._on_task_done(stage, done))
        self.futures[stage] = future

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for all tasks, and return whether they have ended."""
        with self._task_ended:
            return self._task_ended.wait_for(
                lambda: self._ended_stages.issuperset(self.futures), timeout
            )

    def stop(self) -> None:
        """Kill the running stages, and wait until every task has ended."""
        self._request_stop()
        # What is left waits inside Prefect, for a concurrency slot or for its next retry.
        while not self.wait(STOP_GRACE_SECONDS):
            for dependency in self._dependencies:
                dependency.cancel_task()
            _cancel_slot_requests()

    def _request_stop(self) -> None:
        self.stop_event.set()
        self._pool.close()

    def _on_task_done(self, stage: str, future: concurrent.futures.Future) -> None:
        # A future wakes its waiters before its callbacks run, so `wait` uses a condition instead.
        with self._task_ended:
            self._ended_stages.add(stage)
            self._task_ended.notify_all()
            self._handle_result(stage, future)

    def _handle_result(self, stage: str, future: concurrent.futures.Future) -> None:
        if future.exception() is None and future.result().is_completed():
            if stage in self.plan.affected_stages:
                self._pool.release(stage)
            return
        is_first_failure = not self.stop_event.is_set()
        if is_first_failure:
            self.failed_stage = stage
            self._request_stop()
        if stage in self.incomplete_stages:
            self.console.print_status(stage, "failed" if is_first_failure else "stopped")


def _cancel_slot_requests() -> None:
    """Prefect keeps requesting a cancelled task's slot, and blocks the exit until it gets one."""
    service = ConcurrencySlotAcquisitionWithLeaseService.instance(frozenset([f"tag:{GPU_TAG}"]))
    if request_loop := service._task:  # private; the test of cancelling a waiting run covers it
        request_loop.get_loop().call_soon_threadsafe(request_loop.cancel)


@contextmanager
def open_run_context(
    plan: ExecutionPlan, max_jobs: int | None, device: str
) -> Iterator[RunContext]:
    """However the block ends, no stage is left running and the last good outputs are restored."""
    with fork_server.run_fork_server(plan, device):
        context = RunContext(plan, max_jobs, device)
        recovery.mark_run_started(flow_run.id)
        try:
            with context.console:
                try:
                    yield context
                finally:
                    context.stop()
        finally:
            recovery.finalize_run(context.incomplete_stages)


class ResourceDependency(State):
    """An entry for a task's `wait_for` that blocks until the pool grants the stage's resources.

    Prefect accepts futures and states there, and calls `result` on each. Unlike a future, a state
    needs no task run behind it, so it adds no edge to the run's graph.
    """

    _allocation: concurrent.futures.Future[Environment] = PrivateAttr()
    _waiting_task: asyncio.Task | None = PrivateAttr(None)

    @classmethod
    def from_allocation(cls, allocation: concurrent.futures.Future[Environment]) -> Self:
        dependency = cls(type=StateType.COMPLETED)
        dependency._allocation = allocation
        return dependency

    def result(self, *_args: Any, **_kwargs: Any) -> Any:
        self._waiting_task = asyncio.current_task()
        try:
            self._allocation.result()
        except concurrent.futures.CancelledError:
            raise UpstreamTaskError("The run stopped before this stage started.") from None

    def cancel_task(self) -> None:
        """Cancel the coroutine of the task that has this dependency."""
        if self._waiting_task:
            with suppress(RuntimeError):  # its event loop has closed
                self._waiting_task.get_loop().call_soon_threadsafe(self._waiting_task.cancel)
