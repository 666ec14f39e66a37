"""Fixtures that drive real DVC and a real Prefect server."""

import shutil

import pytest
from support.prefect_server import Server
from support.tiny import configure_tiny_pipeline
from support.workspaces import Workspace, copy_checkout, create_stub_workspace


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One `stillhouse serve`. Other workspaces use it too, which saves each run a server start."""
    served = Server(create_stub_workspace(tmp_path_factory.mktemp("served") / "served"))
    yield served
    served.stop()


@pytest.fixture(scope="session")
def stub_workspace_template(tmp_path_factory):
    workspace = create_stub_workspace(tmp_path_factory.mktemp("template") / "stub")
    workspace.dvc("repro")
    workspace.pop_stage_calls()
    return workspace.root


@pytest.fixture
def serverless_workspace(stub_workspace_template, tmp_path):
    """An up-to-date workspace of stub stages, with no server."""
    workspace = Workspace(shutil.copytree(stub_workspace_template, tmp_path / "my stüb"))
    yield workspace
    workspace.close()


@pytest.fixture
def stub_workspace(serverless_workspace, server, tmp_path):
    """The same, with PREFECT_API_URL set to `server`."""
    serverless_workspace.env.update(server.env, PREFECT_HOME=str(tmp_path / "prefect"))
    return serverless_workspace


@pytest.fixture(scope="session")
def trained_workspace(server, tmp_path_factory):
    """A copy of the checkout after a first `stillhouse run` on generated images, committed."""
    directory = tmp_path_factory.mktemp("trained")
    env = {**server.env, "PREFECT_HOME": str(directory / "prefect")}
    checkout = Workspace(copy_checkout(directory / "checkout"), env)
    configure_tiny_pipeline(checkout.root)
    checkout.git("init")
    checkout.first_output = checkout.run()
    checkout.flow_run_id = server.list_flow_runs()[-1]["id"]
    checkout.commit()
    return checkout
