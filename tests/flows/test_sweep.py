"""`stillhouse sweep` on local processes, and on a two-node Ray cluster on loopback."""

import os
import shutil
import signal
import socket
import tempfile
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from support.workspaces import Workspace, wait_until

from stillhouse.config import editing
from stillhouse.config.loading import parse_pipeline_config

VALUES = {"widths": [[8], [9], [10], [11]], "learning_rate": [0.05, 1e30], "seeds": [0, 1]}


def set_sweep_values(workspace, values):
    params = workspace / "params.yaml"
    text = editing.merge_into_yaml(params.read_text(), [{"sweep": {"values": None}}])
    params.write_text(
        editing.merge_into_yaml(text, [{"sweep": {"values": {"epochs": [3], **values}}}])
    )


def read_trials(workspace):
    table = pd.read_csv(workspace / "sweep/trials.csv")
    return table.set_index(["widths", "learning_rate", "seed"]).sort_index()


@pytest.fixture(scope="module")
def swept_workspace(trained_workspace, tmp_path_factory):
    root = shutil.copytree(trained_workspace.root, tmp_path_factory.mktemp("swept") / "workspace")
    workspace = Workspace(root, trained_workspace.env)
    set_sweep_values(workspace, VALUES | {"widths": VALUES["widths"][:3]})
    workspace.call("stillhouse", "sweep")
    set_sweep_values(workspace, VALUES)
    workspace.output = workspace.call("stillhouse", "sweep")
    workspace.local_trials = read_trials(workspace)
    yield workspace
    workspace.close()


def test_extended_sweep_reuses_its_trials_and_is_tracked(swept_workspace):
    assert "16 trials, of which 12 have run before" in swept_workspace.output
    assert (
        list(swept_workspace.local_trials.status)
        == ["finished", "finished", "failed", "failed"] * 4
    )
    assert (swept_workspace / "sweep.dvc").exists() and swept_workspace.is_up_to_date()


def test_winner_can_be_pasted_into_params(swept_workspace):
    winner = (swept_workspace / "sweep/winner.yaml").read_text()
    head, _, tail = (swept_workspace / "params.yaml").read_text().partition("  tiny-mlp:\n")
    assert winner in swept_workspace.output
    assert parse_pipeline_config(f"{head}{winner}  tiny-mlp:\n{tail}").students[
        "tiny-mlp-best"
    ].seeds == (0, 1)


@pytest.fixture
def cluster(swept_workspace, tmp_path):
    """A head and a worker node, of one CPU each, that cannot see the workspace as theirs."""
    pytest.importorskip("ray")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.2:{port}"  # Ray would swap 127.0.0.1 for the outward address
    # Without this file a head asks the clouds' metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as short_directory:  # for socket names
        env = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short_directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_initial_delay_ms": "500",
        }
        (tmp_path / "nodes").mkdir()
        nodes = Workspace(tmp_path / "nodes", env)
        start_arguments = ["start", "--block", "--num-cpus=1", "--object-store-memory=100000000"]
        nodes.call("ray", "get-auth-token", "--generate")
        try:
            head_arguments = "--head", f"--port={port}", "--include-dashboard=no"
            head = nodes.start(
                "ray", *start_arguments, "--node-ip-address=127.0.0.2", *head_arguments
            )
            wait_until(lambda: "--block" in head.read_output() or head.poll())
            worker_node = nodes.start(
                "ray", *start_arguments, "--node-ip-address=127.0.0.3", f"--address={address}"
            )
            wait_until(lambda: "--block" in worker_node.read_output() or worker_node.poll())
            assert worker_node.poll() is None, head.read_output() + worker_node.read_output()
            yield address, env, psutil.Process(worker_node.pid)
        finally:
            for process in nodes.list_processes():
                with suppress(psutil.Error):
                    process.kill()


def test_ray_gives_the_same_trials_after_a_node_is_killed(swept_workspace, cluster):
    address, env, worker_node = cluster
    shutil.rmtree(swept_workspace / "sweep")
    run = swept_workspace.start("stillhouse", "sweep", "--ray", address, env=env)

    def is_training():
        with suppress(psutil.Error):
            names = (" ".join(child.cmdline()) for child in worker_node.children(recursive=True))
            return any("run_stack" in name for name in names)

    wait_until(lambda: is_training() or run.poll() is not None)
    assert run.poll() is None, run.read_output()
    for process in (worker_node, *worker_node.children(recursive=True)):
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    assert run.wait(200) == 0, run.read_output()
    assert "of which 0 have run before" in run.read_output()
    pd.testing.assert_frame_equal(
        read_trials(swept_workspace), swept_workspace.local_trials, check_exact=False, atol=2
    )
