"""Shares this machine's CPU cores and GPUs between the stages of a run."""

import threading
from concurrent.futures import Future

from stillhouse.flows.execution.gpus import Environment
from stillhouse.utils import resources

COMPUTE_STAGE_COST = 100  # relative to any other stage


def sort_by_critical_path(upstream_stages: dict[str, list[str]]) -> list[str]:
    """Order stages by the cost of the longest chain that starts at each.

    Args:
        upstream_stages: Each stage's direct dependencies, in topological order. Ties keep it.
    """
    chain_costs = dict.fromkeys(upstream_stages, 0)
    for stage in reversed(upstream_stages):
        chain_costs[stage] += COMPUTE_STAGE_COST if resources.is_compute_stage(stage) else 1
        for parent in upstream_stages[stage]:
            chain_costs[parent] = max(chain_costs[parent], chain_costs[stage])
    return sorted(upstream_stages, key=lambda stage: -chain_costs[stage])


class ResourcePool:
    """A priority semaphore over cores and GPUs, which Prefect's counting limits cannot express.

    Stages need different numbers of threads, and a compute stage needs a particular GPU. The
    critical path has priority. A stage's allocation is granted only after its upstream stages have
    released theirs, so that it holds nothing while it waits for them.

    Attributes:
        allocations: For each stage, a future of the environment variables that assign its GPU.
    """

    def __init__(
        self, upstream_stages: dict[str, list[str]], max_jobs: int | None, gpus: list[Environment]
    ) -> None:
        self.allocations = {stage: Future[Environment]() for stage in upstream_stages}
        self._upstream_stages = upstream_stages
        self._max_jobs = max_jobs or resources.get_cpu_count()
        self._has_gpus = bool(gpus)
        self._free_gpus = list(gpus)
        self._waiting = sort_by_critical_path(upstream_stages)
        self._granted: dict[str, Environment] = {}
        self._released: set[str] = set()
        self._lock = threading.Lock()
        self._grant_allocations()

    def release(self, stage: str) -> None:
        """Return the resources of a stage that has completed."""
        with self._lock:
            environment = self._granted.pop(stage)
            if self._needs_gpu(stage):
                self._free_gpus.append(environment)
            self._released.add(stage)
            self._grant_allocations()

    def close(self) -> None:
        """Cancel every allocation that has not been granted."""
        with self._lock:
            while self._waiting:
                self.allocations[self._waiting.pop()].cancel()

    def _grant_allocations(self) -> None:
        for stage in list(self._waiting):
            if not self._released.issuperset(self._upstream_stages[stage]):
                continue
            if self._needs_gpu(stage) and not self._free_gpus:
                continue
            if not self._has_cores_for(stage):
                break  # a smaller stage must not take the cores that this one waits for
            self._waiting.remove(stage)
            self._granted[stage] = self._free_gpus.pop(0) if self._needs_gpu(stage) else {}
            self.allocations[stage].set_result(self._granted[stage])

    def _has_cores_for(self, stage: str) -> bool:
        if not self._granted:
            return True
        thread_count = sum(map(resources.get_thread_count, [*self._granted, stage]))
        return len(self._granted) < self._max_jobs and thread_count <= resources.get_cpu_count()

    def _needs_gpu(self, stage: str) -> bool:
        return self._has_gpus and resources.is_compute_stage(stage)
