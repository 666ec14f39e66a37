import pytest
import torch

from stillhouse.training.checkpoints import Checkpoint

DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "zero-filled": lambda content: bytes(len(content)),
    "zero-filled data": lambda content: content[:-16] + bytes(16),
}


@pytest.fixture
def checkpoint(tmp_path):
    checkpoint = Checkpoint(tmp_path, "key", interval_seconds=0)
    checkpoint.save("run", [torch.ones(8)], completed_intervals=3)
    return checkpoint


def test_intact_checkpoint_is_restored(checkpoint):
    state = torch.zeros(8)

    completed_intervals = checkpoint.restore("run", [state])

    assert completed_intervals == 3
    assert state.tolist() == [1] * 8


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_damaged_checkpoint_is_ignored(checkpoint, tmp_path, damage):
    path = tmp_path / "run"
    path.write_bytes(damage(path.read_bytes()))
    state = torch.zeros(8)

    completed_intervals = checkpoint.restore("run", [state])

    assert completed_intervals == 0
    assert not state.any()
