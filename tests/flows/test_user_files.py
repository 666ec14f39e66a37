"""A user's files beside the outputs of `prepare` and `report`, under bare DVC."""

import shutil

import pytest
from support.workspaces import REPOSITORY, Workspace

from stillhouse.artifacts.prepared import ENTRY_NAMES
from stillhouse.utils import paths
from stillhouse.workspace.fingerprints import load_yaml

USER_FILES = (
    "data/prepared/notes.txt",
    "data/prepared/backup/labels.npy",
    "reports/pictures/poster.png",
    "reports/plots/mine.csv",
)


@pytest.fixture
def checkout(trained_workspace, tmp_path):
    """A copy of the trained checkout, with `USER_FILES` added."""
    root = shutil.copytree(trained_workspace.root, tmp_path / "copy")
    for name in USER_FILES:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("mine")
    workspace = Workspace(root, trained_workspace.env)
    yield workspace
    workspace.close()


def list_lost_files(workspace):
    return [name for name in USER_FILES if not (workspace / name).exists()]


def test_outputs_and_dvcignore_list_every_entry_of_the_prepared_dataset():
    expected = [f"{paths.PREPARED_DIRECTORY}/{name}" for name in ENTRY_NAMES]

    outputs = load_yaml(REPOSITORY / paths.PIPELINE_FILE)["stages"]["prepare"]["outs"]
    patterns = (REPOSITORY / ".dvcignore").read_text().splitlines()

    assert outputs == expected
    assert [line.removeprefix("!/") for line in patterns if line.startswith("!")] == expected


def test_rerun_keeps_user_files_and_they_make_no_stage_stale(checkout):
    checkout.dvc("repro", "--force", "--single-item", "prepare", "report")

    assert list_lost_files(checkout) == []
    assert checkout.is_up_to_date()


def test_run_cache_restores_the_outputs_and_keeps_user_files(checkout):
    shutil.rmtree(checkout / "data/prepared/pixels")
    (checkout / "reports/plots/size.csv").unlink()
    (checkout / "dvc.lock").unlink()

    output = checkout.dvc("repro", "--single-item", "prepare", "report")

    assert "Stage 'prepare' is cached" in output
    assert "Stage 'report' is cached" in output
    assert list_lost_files(checkout) == []


def test_changed_shard_makes_the_dependent_stages_stale(checkout):
    next((checkout / "data/prepared/pixels").iterdir()).unlink()

    assert "teacher" in checkout.dvc("status", "--json", "teacher")
