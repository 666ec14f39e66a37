import pytest
import torch

from stillhouse.models.devices import resolve_device
from stillhouse.utils.errors import StillhouseError


@pytest.fixture
def unusable_gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a usable GPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_auto_falls_back_to_the_cpu_if_the_gpu_is_unusable(unusable_gpu, caplog):
    device_context = resolve_device("auto")

    assert device_context.name == "cpu"
    assert "cannot use cuda:0: " in caplog.text


def test_requesting_an_unusable_gpu_raises(unusable_gpu):
    with pytest.raises(StillhouseError, match="cannot use cuda:0") as raised:
        resolve_device("cuda")

    assert raised.value.reason == "device_unavailable"
