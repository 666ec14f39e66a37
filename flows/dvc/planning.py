"""Determines what a run has to do, from dvc.yaml and dvc.lock. It does not import Prefect."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dvc.repo import Repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.stage import Stage

from stillhouse.config import editing
from stillhouse.config.loading import load_config
from stillhouse.config.schema import PipelineConfig
from stillhouse.data.sources.snapshot import is_fetch_stale
from stillhouse.flows.dvc import recovery, release_tracking
from stillhouse.flows.dvc.damaged_outputs import has_unreadable_output
from stillhouse.flows.dvc.repo import open_locked_repo
from stillhouse.flows.dvc.untracked_outputs import check_untracked_outputs
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.transaction import FileTransaction
from stillhouse.workspace import credentials, fingerprints, pins
from stillhouse.workspace.upgrade import upgrade_workspace


@dataclass(frozen=True)
class ExecutionPlan:
    config: PipelineConfig
    # Every stage of the run, in topological order, with the stages whose outputs it reads.
    upstream_stages: dict[str, list[str]]
    # Out of date or downstream of such a stage. All other stages are cached.
    affected_stages: set[str]
    # Out of date in a way that DVC cannot detect.
    forced_stages: set[str]
    # The stages that were asked for, and their output paths.
    target_outputs: dict[str, list[str]]

    @property
    def includes_release(self) -> bool:
        return "report" in self.upstream_stages

    def has_work(self) -> bool:
        """Return whether a stage is out of date, or the results await a release decision.

        It first restores a damaged or outdated release/, which must not wait for the stages.
        """
        if not self.includes_release:
            return bool(self.affected_stages)
        if self.affected_stages:
            release_tracking.synchronize_release()
            return True
        return not release_tracking.is_release_current(self.config)


@contextmanager
def plan_run(
    targets: Sequence[str], settings: Sequence[str], log: Callable[[str], object]
) -> Iterator[ExecutionPlan]:
    """Update the workspace for a run and yield its plan. The caller holds the workspace lock.

    The edits to params.yaml and dvc.yaml are rolled back if planning or the block raises.

    Args:
        targets: Stages or `foreach` groups to run, with their ancestors. Empty means all.
        settings: `KEY=VALUE` edits to params.yaml.
        log: Receives a message about each edit, once the edits are committed.
    """
    recovery.clean_up_killed_run()
    with FileTransaction() as transaction:
        config = editing.apply_overrides(settings, transaction)
        credentials.extract_credentials(config.data, transaction)
        upgrade_workspace(transaction)
        pins.add_missing_pins(load_config(), transaction)
        yield _create_plan(targets, load_config())
        transaction.commit(log)


def _create_plan(targets: Sequence[str], config: PipelineConfig) -> ExecutionPlan:
    with open_locked_repo() as repo:
        graph = get_active_graph(repo.index.graph)
        target_stages = _collect_target_stages(repo, targets)
        _check_stage_names(repo, config.task_options, "task_options in params.yaml")
        stages = plan_repro(graph, target_stages)
        upstream_stages = {
            stage.addressing: [parent.addressing for parent in graph.successors(stage)]
            for stage in stages
        }
        forced_stages = (
            {"fetch"} if "fetch" in upstream_stages and is_fetch_stale(config.data) else set()
        )
        forced_stages |= {
            stage.addressing
            for stage in stages
            if has_unreadable_output(stage) and not stage.changed()
        }
        affected_stages = set(forced_stages)
        for stage in stages:
            if affected_stages.intersection(upstream_stages[stage.addressing]) or stage.changed():
                affected_stages.add(stage.addressing)
        check_untracked_outputs(stage for stage in stages if stage.addressing in affected_stages)
    target_outputs = {
        stage.addressing: [output.def_path for output in stage.outs] for stage in target_stages
    }
    return ExecutionPlan(config, upstream_stages, affected_stages, forced_stages, target_outputs)


def _collect_target_stages(repo: Repo, targets: Sequence[str]) -> list[Stage]:
    _check_stage_names(repo, targets, "The run")
    target_stages = [
        stage
        for stage in repo.stage.collect("dvc.yaml")
        if not targets or stage.name in targets or stage.name.partition("@")[0] in targets
    ]
    if not target_stages:
        raise StillhouseError(
            f"params.yaml lists nothing for {', '.join(targets)} to do.", reason="empty_stage_group"
        )
    return target_stages


def _check_stage_names(repo: Repo, names: Collection[str], origin: str) -> None:
    if not names:
        return
    stage_names = [stage.name for stage in repo.stage.collect("dvc.yaml")]
    # dvc.yaml also names the `foreach` groups, even empty ones as with `convert: {}`.
    group_names = fingerprints.load_yaml(paths.PIPELINE_FILE)["stages"]
    for name in names:
        if name not in stage_names and name not in group_names:
            raise StillhouseError(
                f"{origin} names a stage that does not exist: dvc.yaml has no stage {name!r}. "
                f"There are: {', '.join(stage_names)}.",
                reason="unknown_stage",
            )
