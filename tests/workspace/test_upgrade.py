"""Upgrading the workspaces of earlier releases."""

from pathlib import Path

import pytest
from support.workspaces import Workspace, parse_executed_stages, parse_stage_statuses, wait_until

from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.transaction import FileTransaction
from stillhouse.workspace import template
from stillhouse.workspace.fingerprints import (
    FINGERPRINTS_FILE,
    compute_fingerprint,
    load_code_deps,
    load_yaml,
)
from stillhouse.workspace.upgrade import upgrade_workspace

USER_STAGE_YAML = """\
stages:
  row_count: # counts the rows
    cmd: wc reports/results.csv > row_count
    deps: [reports/results.csv]
    outs: [row_count]
"""


@pytest.fixture
def workspace(legacy_workspace):
    """A legacy workspace to which the user has added the stage `row_count`."""
    workspace = Workspace(legacy_workspace)
    workspace.replace_text("dvc.yaml", "stages:\n", USER_STAGE_YAML)
    return workspace


@pytest.fixture
def future_stages(monkeypatch):
    """The stages of a later Stillhouse, whose teacher has another output. A test may edit them."""
    pipeline = template.build_pipeline()
    pipeline["stages"]["teacher"]["outs"].append("models/extra")
    monkeypatch.setattr(template, "build_pipeline", lambda: pipeline)
    return pipeline["stages"]


@pytest.fixture
def workspace_with_conflict(workspace, future_stages):
    command = "python -m stillhouse.tasks.teacher"
    workspace.replace_text("dvc.yaml", command, f"nice {command}")
    return workspace


def run_upgrade(**options):
    """Upgrade the workspace in the current directory, and return the messages."""
    messages = []
    with FileTransaction() as transaction:
        upgrade_workspace(transaction, **options)
        transaction.commit(messages.append)
    return "\n".join(messages)


def load_stages():
    return load_yaml(paths.PIPELINE_FILE)["stages"]


@pytest.mark.parametrize("legacy_workspace", ["0.1.0", "0.2.0"], indirect=True)
def test_each_release_upgrades_to_the_current_template(workspace):
    user_stage = load_stages()["row_count"]

    run_upgrade()

    record = load_yaml(FINGERPRINTS_FILE)
    assert load_stages() == {"row_count": user_stage, **template.build_pipeline()["stages"]}
    for name, code_deps in load_code_deps().items():
        assert record[name] == compute_fingerprint(code_deps)


@pytest.mark.parametrize("legacy_workspace", ["0.2.0"], indirect=True)
def test_stage_hashes_match_those_that_a_release_stored(legacy_workspace):
    hashes = {name: template.hash_stage(stage) for name, stage in load_stages().items()}

    assert hashes == load_yaml(FINGERPRINTS_FILE)["written"]


def test_template_stages_are_changed_added_and_removed(workspace, future_stages):
    future_stages["card"] = future_stages.pop("export_teacher")
    user_stage = load_stages()["row_count"]

    messages = run_upgrade()

    assert load_stages() == {"row_count": user_stage, **future_stages}
    assert "teacher" in messages
    assert "added card" in messages
    assert "removed export_teacher" in messages


def test_user_comments_are_kept(workspace, future_stages):
    run_upgrade()

    assert "# counts the rows" in paths.PIPELINE_FILE.read_text()


def test_newly_required_param_is_added_with_its_default(workspace, future_stages):
    future_stages["report"]["params"].append("data.test")
    old_params = load_yaml(paths.PARAMS_FILE)

    run_upgrade()

    new_params = load_yaml(paths.PARAMS_FILE)
    assert new_params["data"] == {**old_params["data"], "test": 0.15}
    assert new_params["students"] == old_params["students"]


def test_second_upgrade_reports_no_change(workspace, future_stages):
    future_stages["report"]["params"].append("data.test")
    future_stages["card"] = future_stages.pop("export_teacher")
    run_upgrade()

    messages = run_upgrade()

    assert messages == ""


def test_conflict_shows_a_diff_and_modifies_no_file(workspace_with_conflict):
    old_contents = {file: file.read_bytes() for file in workspace_with_conflict.root.glob("*.yaml")}
    diff_pattern = r"(?s)-  cmd: nice python.*\+ +- models/extra"

    with pytest.raises(StillhouseError, match=diff_pattern) as caught:
        run_upgrade()

    assert caught.value.reason == "upgrade_conflict"
    assert {file: file.read_bytes() for file in old_contents} == old_contents


def test_keep_edited_resolves_a_conflict_permanently(workspace_with_conflict):
    run_upgrade(keep_edited=True)

    messages = run_upgrade()

    assert messages == ""
    assert load_stages()["teacher"]["cmd"].startswith("nice")


def test_user_stage_conflicts_with_a_new_stage_of_the_same_name(workspace, future_stages):
    future_stages["row_count"] = future_stages["report"]

    with pytest.raises(StillhouseError, match="changes row_count") as caught:
        run_upgrade()

    assert caught.value.reason == "upgrade_conflict"


def test_workspace_of_a_newer_version_is_rejected(workspace):
    workspace.replace_text("code.yaml", "fetch:", "version: 99\nfetch:")

    with pytest.raises(StillhouseError, match=r"code\.yaml") as caught:
        run_upgrade()

    assert caught.value.reason == "unsupported_version"


def test_run_upgrades_without_ever_removing_the_release(workspace, server, tmp_path):
    workspace.env.update(server.env, PREFECT_HOME=str(tmp_path / "prefect"))
    workspace.git("init")
    # The archive omits DVC's cache and the report's page, which a real workspace has.
    (workspace / "reports/pictures").mkdir(exist_ok=True)
    (workspace / "reports/report.html").touch()
    workspace.dvc("commit", "--force", "prepare", "report")
    released_model = paths.RELEASE_DIRECTORY / "model.onnx"

    process = workspace.start("stillhouse", "run")
    wait_until(lambda: not released_model.exists() or process.poll() is not None, timeout=200)

    output = process.read_output()
    assert process.poll() == 0, output
    assert "installed code has changed" in output
    assert {"teacher", "row_count"} < parse_executed_stages(output)
    assert workspace.is_up_to_date()

    second_output = workspace.run()

    assert set(parse_stage_statuses(second_output).values()) == {"cached"}


def test_upgrade_adds_the_dvcignore_patterns_and_keeps_the_users(workspace):
    (workspace / ".dvcignore").write_text("*.bak")
    template_lines = template.read_static_files()[Path(".dvcignore")].decode().splitlines()

    with FileTransaction() as transaction:
        upgrade_workspace(transaction)
        transaction.commit()

    expected = ["*.bak", *(line for line in template_lines if "data/prepared" in line)]
    assert (workspace / ".dvcignore").read_text().splitlines() == expected
