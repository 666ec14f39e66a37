"""The release decision in whole runs of the real pipeline."""

import shutil

from support.workspaces import Workspace


def test_vanished_class_fails_every_run_until_it_is_accepted(trained_workspace, server, tmp_path):
    root = shutil.copytree(trained_workspace.root, tmp_path / "copy")
    workspace = Workspace(root, trained_workspace.env)
    model_file = workspace / "release/model.onnx"
    released_model = model_file.read_bytes()
    shutil.rmtree(workspace / "images/bottom")

    outputs = [workspace.run(should_fail=True), workspace.run(should_fail=True)]

    assert server.list_flow_runs()[-1]["state_name"] == "DataChanged"
    assert model_file.read_bytes() == released_model
    for output in outputs:
        error = output.partition("Error: ")[2]
        assert "bottom" in error
        assert "stillhouse release --accept-data" in error

    workspace.call("stillhouse", "release", "--accept-data")

    assert model_file.read_bytes() != released_model
    assert "Change:   none" in workspace.run()
