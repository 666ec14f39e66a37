"""Sharing cores and GPUs between stages."""

import subprocess
import sys

import pytest

from stillhouse.flows.execution import gpus
from stillhouse.flows.execution.gpus import list_gpu_environments
from stillhouse.flows.execution.resources import ResourcePool, sort_by_critical_path
from stillhouse.utils import resources

STUDENTS = ["student@a", "student@b", "student@c"]


@pytest.fixture
def usable_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "_filter_usable_gpus", lambda names: names)


@pytest.fixture
def set_cpu_count(monkeypatch):
    return lambda count: monkeypatch.setattr(resources, "get_cpu_count", lambda: count)


def create_pool(independent_stages, max_jobs=None, gpu_environments=()):
    graph = {stage: [] for stage in independent_stages}
    return ResourcePool(graph, max_jobs, list(gpu_environments))


def get_granted(pool):
    """Return every allocation that has been granted so far, released ones included."""
    return {stage: future.result() for stage, future in pool.allocations.items() if future.done()}


def test_critical_path_sorts_first():
    upstream_stages = {
        "prepare": [],
        "convert@npz": ["prepare"],
        "teacher": ["prepare"],
        "export": ["teacher"],
        "soft_labels": ["teacher"],
        "student@a": ["soft_labels"],
        "report": ["student@a", "export"],
    }

    order = sort_by_critical_path(upstream_stages)

    assert order[:4] == ["prepare", "teacher", "soft_labels", "student@a"]
    assert order[4:] == ["export", "convert@npz", "report"]


def test_thread_counts_never_exceed_the_cpu_count(set_cpu_count):
    set_cpu_count(2)
    graph = {"teacher": [], "convert@npz": []} | {name: ["teacher"] for name in STUDENTS}
    pool = ResourcePool(graph, None, [])
    assert set(get_granted(pool)) == {"teacher"}

    pool.release("teacher")
    assert set(get_granted(pool)) == {"teacher", *STUDENTS[:2]}

    pool.release("student@a")
    pool.release("student@b")
    assert set(get_granted(pool)) == set(graph)


def test_small_stages_do_not_starve_a_large_one(set_cpu_count):
    set_cpu_count(4)
    graph = {"prepare": [], "other": [], "teacher": ["prepare"], "convert@idx": ["prepare"]}
    pool = ResourcePool(graph, None, [])

    pool.release("prepare")

    assert set(get_granted(pool)) == {"prepare", "other"}


def test_max_jobs_limits_concurrent_stages(set_cpu_count):
    set_cpu_count(16)

    pool = create_pool(STUDENTS, max_jobs=2)

    assert list(get_granted(pool)) == STUDENTS[:2]


def test_close_cancels_waiting_allocations(set_cpu_count):
    set_cpu_count(2)
    pool = create_pool(STUDENTS)

    pool.close()

    assert [future.cancelled() for future in pool.allocations.values()] == [False, False, True]


def test_concurrent_stages_get_different_gpus(set_cpu_count, usable_gpus, monkeypatch):
    set_cpu_count(32)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    pool = create_pool([*STUDENTS, "convert@npz"], gpu_environments=list_gpu_environments("auto"))
    assert get_granted(pool) == {
        "student@a": {"CUDA_VISIBLE_DEVICES": "3"},
        "student@b": {"CUDA_VISIBLE_DEVICES": "5"},
        "convert@npz": {},
    }

    pool.release("student@b")

    assert get_granted(pool)["student@c"] == {"CUDA_VISIBLE_DEVICES": "5"}


@pytest.mark.parametrize(("device", "concurrent_count"), [("cuda:1", 1), ("mps", 1), ("cpu", 3)])
def test_named_gpu_serves_one_stage_at_a_time(set_cpu_count, monkeypatch, device, concurrent_count):
    set_cpu_count(32)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")

    pool = create_pool(STUDENTS, gpu_environments=list_gpu_environments(device))

    assert get_granted(pool) == {name: {} for name in STUDENTS[:concurrent_count]}


@pytest.fixture
def empty_path_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_machine_without_a_driver_has_no_gpus(empty_path_directory, usable_gpus):
    assert list_gpu_environments("auto") == []


def test_gpus_are_listed_by_the_driver(empty_path_directory, usable_gpus):
    (empty_path_directory / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b")
    (empty_path_directory / "nvidia-smi").chmod(0o755)

    environments = list_gpu_environments("cuda")

    assert [env["CUDA_VISIBLE_DEVICES"] for env in environments] == ["GPU-a", "GPU-b"]


def test_gpu_that_torch_cannot_use_is_not_listed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-absent")

    assert list_gpu_environments("auto") == []


def test_apple_silicon_has_one_gpu(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")

    assert list_gpu_environments("auto") == [{}]


@pytest.mark.parametrize(("module", "library"), [("pipeline", "torch"), ("terminal", "prefect")])
def test_flow_module_does_not_import_slow_library(module, library):
    code = f"import sys, stillhouse.flows.{module}; sys.exit({library!r} in sys.modules)"

    result = subprocess.run([sys.executable, "-c", code])

    assert result.returncode == 0
