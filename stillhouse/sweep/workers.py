"""Runs stacks of trials in local processes or on a Ray cluster.

`sweep.trials` imports torch, so it is imported only where it is needed: with local workers, the
parent process never loads it.
"""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import TYPE_CHECKING

from packaging.version import Version

import stillhouse
from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.training import StudentConfig
from stillhouse.sweep.results import TrialResult
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.filesystem import list_source_files

if TYPE_CHECKING:
    from stillhouse.sweep.trials import TrialInputs

MIN_RAY_VERSION = "2.61"
MAX_ATTEMPTS = 4  # for a stack whose worker is lost


@dataclass(frozen=True)
class WorkerPool:
    """`run_stack` blocks until the stack has trained, so call it from `worker_count` threads."""

    worker_count: int
    run_stack: Callable[[list[StudentConfig]], list[TrialResult]]


@contextmanager
def start_local_workers(
    device: str, worker_environments: list[dict[str, str]]
) -> Iterator[WorkerPool]:
    """Start a process for each set of environment variables, and kill them on exit."""
    # One executor for each process, because the death of one process breaks its whole executor.
    executors = [_create_executor(environment) for environment in worker_environments]
    idle_indices: SimpleQueue[int] = SimpleQueue()
    for index in range(len(executors)):
        idle_indices.put(index)
    is_closed = threading.Event()

    def run_on_idle_worker(trials: list[StudentConfig]) -> list[TrialResult]:
        index = idle_indices.get()
        try:
            for _ in range(MAX_ATTEMPTS):
                try:
                    return executors[index].submit(_run_stack_in_worker, trials, device).result()
                except BrokenProcessPool:
                    if is_closed.is_set():
                        break
                    executors[index] = _create_executor(worker_environments[index])
            raise _build_worker_lost_error()
        finally:
            idle_indices.put(index)

    try:
        yield WorkerPool(len(executors), run_on_idle_worker)
    finally:
        is_closed.set()
        for child in multiprocessing.active_children():
            child.kill()


@contextmanager
def connect_ray_workers(address: str, device: str) -> Iterator[WorkerPool]:
    """Use each CPU, or each GPU, of a Ray cluster as a worker.

    Ray sends the code and the inputs to each node once.

    Raises:
        StillhouseError: If Ray is missing or too old, or the cluster is unreachable or has no
            node for `device`.
    """
    ray = _import_ray()
    from stillhouse.sweep.trials import run_stack

    runtime_env = {"py_modules": [str(Path(stillhouse.__file__).parent)]}
    try:
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise StillhouseError(
            f"Cannot connect to a Ray cluster at {address}: {error} Check it with `ray status`.",
            reason="ray_unreachable",
        ) from None

    try:
        resources = ray.cluster_resources()
        use_gpu = device.startswith("cuda") or (device == "auto" and "GPU" in resources)
        worker_device = "cuda" if use_gpu else "cpu"
        worker_count = int(resources.get("GPU" if use_gpu else "CPU", 0))
        if worker_count == 0:
            raise StillhouseError(
                f"The Ray cluster at {address} has no node for device {device}. "
                "Add one, or change --device.",
                reason="device_unavailable",
            )
        # max_retries=0: Ray would retry without limit a task that is killed for lack of memory.
        # max_calls=0: Ray would start a new process, and so CUDA, for each task on a GPU.
        make_remote = ray.remote(num_cpus=1, num_gpus=int(use_gpu), max_retries=0, max_calls=0)
        remote_run_stack = make_remote(run_stack)
        inputs_ref = ray.put(_load_trial_inputs().to_shareable())

        def run_on_cluster(trials: list[StudentConfig]) -> list[TrialResult]:
            for _ in range(MAX_ATTEMPTS):
                try:
                    return ray.get(remote_run_stack.remote(inputs_ref, trials, worker_device))
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError:
                    continue
            raise _build_worker_lost_error()

        yield WorkerPool(worker_count, run_on_cluster)
    finally:
        ray.shutdown()


def _import_ray() -> ModuleType:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise StillhouseError(
            '--ray needs Ray. In a clone, run pip install ".[ray]".', reason="missing_dependency"
        ) from None
    if Version(ray.__version__) < Version(MIN_RAY_VERSION):
        raise StillhouseError(
            f"Ray {ray.__version__} has no authentication by default, so anyone who can reach the "
            f"cluster can run code on it. Install 'ray>={MIN_RAY_VERSION}' here and on every node.",
            reason="ray_too_old",
        )
    return ray


def _build_worker_lost_error() -> StillhouseError:
    return StillhouseError(
        f"A stack of trials lost its worker {MAX_ATTEMPTS} times, perhaps for lack of memory. "
        "Finished trials are cached: run the sweep again, with smaller trials if this recurs.",
        reason="worker_lost",
    )


@cache
def _load_trial_inputs() -> TrialInputs:
    from stillhouse.sweep.trials import TrialInputs

    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    store = load_soft_labels(paths.SOFT_LABELS_FILE, dataset)
    custom_directory = paths.CUSTOM_STUDENTS_DIRECTORY
    custom_files = {
        path.relative_to(custom_directory).as_posix(): path.read_bytes()
        for path in list_source_files(custom_directory)
    }
    return TrialInputs(dataset, store, custom_files)


def _create_executor(environment: dict[str, str]) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_initialize_worker,
        initargs=(environment,),
    )


def _initialize_worker(environment: dict[str, str]) -> None:
    """Set the environment, leave SIGINT to the parent, and exit if the parent is killed."""
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_stack_in_worker(trials: list[StudentConfig], device: str) -> list[TrialResult]:
    from stillhouse.sweep.trials import run_stack

    return run_stack(_load_trial_inputs(), trials, device)
