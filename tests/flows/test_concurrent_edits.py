"""Whatever is edited while a stage runs, dvc.lock describes what ran."""

import pytest
from support.workspaces import parse_executed_stages


def edit_input(workspace, name):
    if name == "teacher.epochs":
        workspace.replace_text("params.yaml", "epochs: 6", "epochs: 7")
    else:
        (workspace / name).write_text("edited")


@pytest.mark.parametrize(
    ("edited_input", "command"),
    [
        ("teacher.epochs", ["dvc", "repro"]),
        ("extra", ["dvc", "repro"]),
        ("teacher.epochs", ["stillhouse", "run"]),
    ],
)
def test_edit_of_a_running_stages_input_fails_it(stub_workspace, edited_input, command):
    lock_entry = stub_workspace.read_lock_file()["left"]
    (stub_workspace / "extra").write_text("x")
    stub_workspace.block_stage("left")
    run = stub_workspace.start(*command)
    stub_workspace.wait_until_blocked("left")

    edit_input(stub_workspace, edited_input)
    stub_workspace.unblock_stage("left")

    assert run.wait(90) != 0
    assert f"{edited_input} changed while the stage ran" in run.read_output()
    assert stub_workspace.read_lock_file()["left"] == lock_entry
    stub_workspace.dvc("repro")
    assert stub_workspace.pop_stage_calls() == ["left", "left"]  # not in the run cache either


def test_other_stages_params_and_a_growing_source_may_change(stub_workspace):
    (stub_workspace / "input").write_text("b")
    stub_workspace.block_stage("first")
    run = stub_workspace.start("stillhouse", "run")
    stub_workspace.wait_until_blocked("first")

    edit_input(stub_workspace, "inbox/two")
    edit_input(stub_workspace, "teacher.epochs")
    stub_workspace.unblock_stage("first")

    assert run.wait(90) == 0, run.read_output()
    assert (stub_workspace / "out/left").read_text() == "b7"
    assert stub_workspace.is_up_to_date()


def test_flow_detects_an_edit_between_stage_exit_and_dvc_hashing(stub_workspace):
    command = "left out/first extra"
    stub_workspace.replace_text("dvc.yaml", command, f"{command} && echo late >> extra")
    lock = stub_workspace.read_lock_file()

    output = stub_workspace.run(should_fail=True)

    assert "extra changed while the stage ran" in output
    assert stub_workspace.read_lock_file() == lock


def test_flow_detects_an_edit_during_a_users_stage(stub_workspace):
    edit_once = "> out/last && if [ -e once ]; then mv once note; fi"
    stub_workspace.replace_text("dvc.yaml", "> out/last", edit_once)
    (stub_workspace / "once").write_text("edited")

    first_output = stub_workspace.run(should_fail=True)
    second_output = stub_workspace.run()

    assert "note changed while the stage ran" in first_output
    assert parse_executed_stages(second_output) == {"last"}
    assert (stub_workspace / "out/last").read_text() == "a6aedited"
