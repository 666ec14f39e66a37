"""Finds the GPUs that stages may use, without importing torch into the flow's process."""

import os
import platform
import re
import shutil
import subprocess
import sys

from stillhouse.utils.errors import StillhouseError

DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?|mps)$"

type Environment = dict[str, str]


def validate_device(device: str) -> None:
    if not re.match(DEVICE_PATTERN, device):
        raise StillhouseError(
            f"No device named {device!r}. Use auto, cpu, cuda, cuda:N or mps.",
            reason="unknown_device",
        )


def may_use_gpu(device: str) -> bool:
    """Return False if `device` is certain to resolve to the CPU. It does not probe with torch."""
    return device != "cpu" and (_is_single_gpu(device) or bool(_list_visible_gpus()))


def list_gpu_environments(device: str) -> list[Environment]:
    """Return, for each usable GPU, the environment variables that assign it to a stage."""
    if device == "cpu":
        return []
    if _is_single_gpu(device):
        return [{}]
    return [{"CUDA_VISIBLE_DEVICES": name} for name in _filter_usable_gpus(_list_visible_gpus())]


def _is_single_gpu(device: str) -> bool:
    has_mps = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return device not in ("auto", "cuda") or has_mps


def _list_visible_gpus() -> list[str]:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        names = visible_devices.replace(" ", "").split(",")
        return [name for name in names if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    query = subprocess.run(command, capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def _filter_usable_gpus(names: list[str]) -> list[str]:
    """Probe with torch in a subprocess, which releases the GPUs' memory when it exits."""
    if not names:
        return []
    probe = subprocess.run(
        [sys.executable, "-Pm", "stillhouse.models.devices"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(names)},
        capture_output=True,
        text=True,
    )
    return [names[int(index)] for index in probe.stdout.split()]
