from pathlib import Path

import numpy as np
import pytest
from dvc.repo import Repo, lock_repo

from stillhouse.artifacts.tensors import save_tensors
from stillhouse.flows.dvc.damaged_outputs import has_unreadable_output
from stillhouse.flows.dvc.untracked_outputs import PARTIAL_OUTPUT_DIRECTORY, check_untracked_outputs
from stillhouse.utils.errors import StillhouseError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

RECORD_FILE = Path("record.json")
TENSOR_FILE = Path("scores.safetensors")
NESTED_FILE = Path("plots/size.csv")
DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "zero-filled": lambda content: content[:4].ljust(len(content), b"\0"),
}


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Yield a built-in stage whose outputs are in DVC's cache."""
    monkeypatch.chdir(tmp_path)
    RECORD_FILE.write_text('{"onnx_bytes": 1}')
    save_tensors(TENSOR_FILE, "scores", {"logits": np.ones(4)}, {})
    NESTED_FILE.parent.mkdir()
    NESTED_FILE.write_text("parameters,test_errors\n")
    with Repo.init(no_scm=True) as repo, lock_repo(repo):
        stage = repo.stage.create(
            name="report",
            cmd="python -m stillhouse.tasks.report",
            outs=[str(RECORD_FILE), str(TENSOR_FILE), str(NESTED_FILE.parent)],
        )
        stage.save()
        stage.commit()
        yield stage


def get_cached_record(stage):
    output = stage.outs[0]
    return Path(output.cache.oid_to_path(output.hash_info.value))


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("path", [RECORD_FILE, NESTED_FILE], ids=str)
def test_damaged_output_is_moved_instead_of_stopping_the_run(stage, path, damage):
    path.write_bytes(damage(path.read_bytes()))

    check_untracked_outputs([stage])

    assert not path.exists()
    assert len(list(PARTIAL_OUTPUT_DIRECTORY.glob(f"*/{path}"))) == 1


@pytest.mark.parametrize("path", [RECORD_FILE, NESTED_FILE], ids=str)
def test_shorter_edited_output_still_stops_the_run(stage, path):
    path.write_text("{}")

    with pytest.raises(StillhouseError) as raised:
        check_untracked_outputs([stage])

    assert raised.value.reason == "untracked_output"
    assert path.read_text() == "{}"


def test_truncated_copy_in_the_cache_is_deleted(stage):
    cached_record = get_cached_record(stage)
    cached_record.unlink()
    cached_record.write_text('{"on')
    cached_record.chmod(0o444)  # DVC does not verify a read-only cache file
    RECORD_FILE.write_text('{"onnx')

    check_untracked_outputs([stage])

    assert not cached_record.exists()
    assert not RECORD_FILE.exists()


def test_truncated_output_without_a_cached_copy_is_moved(stage):
    get_cached_record(stage).unlink()
    RECORD_FILE.write_text('{"onnx')

    check_untracked_outputs([stage])

    assert not RECORD_FILE.exists()


def test_intact_outputs_are_readable(stage):
    assert not has_unreadable_output(stage)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("path", [RECORD_FILE, TENSOR_FILE], ids=str)
def test_damaged_output_is_unreadable(stage, path, damage):
    path.write_bytes(damage(path.read_bytes()))

    assert has_unreadable_output(stage)
