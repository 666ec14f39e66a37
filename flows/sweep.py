"""The sweep flow: a task for each stack of trials that is not in the trial cache."""

import logging
import os
from contextlib import AbstractContextManager

import pandas as pd
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from stillhouse.config.loading import load_config
from stillhouse.config.training import StudentConfig
from stillhouse.flows.dvc.repo import track_path
from stillhouse.flows.execution.gpus import list_gpu_environments
from stillhouse.report.formatting import encode_data_uri
from stillhouse.sweep import ranking, workers
from stillhouse.sweep.grid import expand_grid
from stillhouse.sweep.stacking import group_trials
from stillhouse.sweep.trial_cache import TrialCache
from stillhouse.utils import paths
from stillhouse.utils.progress import track_progress
from stillhouse.utils.resources import get_cpu_count
from stillhouse.workspace import fingerprints

logger = logging.getLogger(__name__)

# Its threads only wait, so there can be one for every worker of a large cluster.
_TASK_RUNNER: ThreadPoolTaskRunner = ThreadPoolTaskRunner(max_workers=1024)


@flow(persist_result=False, task_runner=_TASK_RUNNER)
def sweep(ray: str | None = None, device: str = "auto", jobs: int | None = None) -> str:
    """Train the trials of params.yaml's sweep section, rank them and `dvc add` the result."""
    config = load_config()
    trials = expand_grid(config)
    assert config.sweep
    cache = TrialCache(_compute_inputs_key())
    new_trials = [trial for trial in trials if trial not in cache]
    cached_count = len(trials) - len(new_trials)
    logger.info("%d trials, of which %d have run before", len(trials), cached_count)
    if new_trials:
        with _open_worker_pool(ray, device, jobs) as pool:
            _run_trials(new_trials, pool, cache)

    results = {trial: cache.load(trial) for trial in trials}
    table = ranking.write_ranking(config.sweep.student, results)
    track_path(paths.SWEEP_DIRECTORY)
    _publish_ranking(table)
    failed_count = sum(result.has_failed for result in results.values())
    return (
        f"\n{table.head(10).to_string(index=False)}\n\n"
        f"{failed_count} of {len(trials)} trials diverged. "
        f"See {ranking.TRIALS_FILE} and {ranking.PARETO_PLOT_FILE}.\n"
        "The winner, to paste under `students:` in params.yaml:\n\n"
        f"{ranking.WINNER_FILE.read_text()}"
    )


def _run_trials(trials: list[StudentConfig], pool: workers.WorkerPool, cache: TrialCache) -> None:
    stacks = group_trials(trials, pool.worker_count)

    @task(cache_policy=NO_CACHE, persist_result=False, task_run_name="{name}")
    def train_stack(name: str, index: int) -> int:
        stack = stacks[index]
        for trial, result in zip(stack, pool.run_stack(stack), strict=True):
            cache.save(trial, result)
            get_run_logger().info("%s: %s", trial, result)
        return len(stack)

    futures = [train_stack.submit(_name_stack(stack), index) for index, stack in enumerate(stacks)]
    completed_count = 0
    with track_progress("trials", len(trials)) as report_progress:
        for future in as_completed(futures):
            completed_count += future.result()
            report_progress(completed_count)


def _publish_ranking(table: pd.DataFrame) -> None:
    plot_uri = encode_data_uri(ranking.PARETO_PLOT_FILE.read_bytes())
    create_markdown_artifact(f"![Pareto front]({plot_uri})", key="sweep-plot")
    create_table_artifact(table.head(100).astype(str).to_dict("records"), key="sweep")


def _compute_inputs_key() -> str:
    """The soft labels hold their data set's fingerprint, so they stand for the images too."""
    return fingerprints.compute_training_key(
        "student",
        paths.CUSTOM_STUDENTS_DIRECTORY,
        paths.SOFT_LABELS_FILE,
        fingerprints.resolve_code_dep("stillhouse/sweep/trials.py"),
        os.environ.get("STILLHOUSE_PRECISION") or "auto",
    )


def _open_worker_pool(
    ray_address: str | None, device: str, jobs: int | None
) -> AbstractContextManager[workers.WorkerPool]:
    if ray_address:
        return workers.connect_ray_workers(ray_address, device)
    environments = list_gpu_environments(device) or [{}] * get_cpu_count()
    return workers.start_local_workers(device, environments[:jobs])


def _name_stack(stack: list[StudentConfig]) -> str:
    widths = "-".join(map(str, stack[0].widths))
    return f"{len(stack)} × {stack[0].architecture} {widths}"
