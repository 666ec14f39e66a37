"""Starts stage processes from multiprocessing's fork server, which imports their libraries once.

Importing torch, timm and DVC in every stage would dominate a short run; docs/results.md has the
measurement. The server only imports, so a fork inherits no thread pool and no CUDA context.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType

from stillhouse.flows.dvc.planning import ExecutionPlan
from stillhouse.flows.execution.gpus import may_use_gpu

_CONTEXT = multiprocessing.get_context("forkserver")
_START_LOCK = threading.Lock()
_TORCH_STAGES = {"teacher", "soft_labels", "student", "export"}
_LAZY_IMPORTS = {
    "teacher": ["scipy.optimize", "torch._dynamo"],  # FlopCounterMode imports the latter
    "student": ["scipy.optimize", "torch._dynamo"],
    "export": ["torch.onnx"],
    "report": ["matplotlib.backends.backend_agg"],
}


def can_fork_stages(device: str) -> bool:
    """Return whether stage code may run in a fork: not with a GPU, nor with macOS's libraries."""
    return sys.platform == "linux" and not may_use_gpu(device)


def start_fork_server(plan: ExecutionPlan, device: str) -> None:
    """Start the server, unless it is running. It imports in the background."""
    modules = _list_preload_modules(plan) if can_fork_stages(device) else []
    os.environ["STILLHOUSE_PRELOAD_MODULES"] = " ".join(modules)
    _CONTEXT.set_forkserver_preload(["stillhouse.flows.execution.preload"])
    # The server inherits the signal mask. Ctrl-C during its imports would print a traceback.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        del os.environ["STILLHOUSE_PRELOAD_MODULES"]


@contextmanager
def run_fork_server(plan: ExecutionPlan, device: str) -> Iterator[None]:
    """Wait until the server has finished importing, and kill it after the block."""
    start_fork_server(plan, device)
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    with receiver:
        with sender:
            start_process(_send_parent_pid, sender).join()
        server_pid = receiver.recv()
    try:
        yield
    finally:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(server_pid, signal.SIGKILL)
            os.waitid(os.P_PID, server_pid, os.WEXITED | os.WNOWAIT)  # multiprocessing reaps it


def start_process(target: Callable[..., None], *args: object) -> BaseProcess:
    """Call `target(*args)` in a child of the server. SIGINT is blocked in the child."""
    process = _CONTEXT.Process(target=target, args=args)
    with _START_LOCK:
        # multiprocessing would import the main module in the child. That is slow for Prefect's
        # runner, and would call the flow again from a script without a `__main__` guard.
        main_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"] = main_module
    return process


def _send_parent_pid(connection: Connection) -> None:
    connection.send(os.getppid())


def _list_preload_modules(plan: ExecutionPlan) -> list[str]:
    uses_timm = any(config.timm_name for config in plan.config.training_configs.values())
    modules = []
    for group in sorted({stage.partition("@")[0] for stage in plan.affected_stages}):
        name = "export" if group == "export_teacher" else group
        modules += [f"stillhouse.tasks.{name}", *_LAZY_IMPORTS.get(name, [])]
        if uses_timm and name in _TORCH_STAGES:
            modules.append("timm")
    return modules
