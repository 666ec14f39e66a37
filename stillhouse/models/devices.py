"""Selecting the compute device and its floating-point precision.

Run as a module, it prints the indices of the usable GPUs, for callers that do not import torch.
"""

import ctypes
import logging
import os
import platform
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from stillhouse.utils.errors import StillhouseError

logger = logging.getLogger(__name__)

MIN_BFLOAT16_MACS = 1_500_000  # in a smaller matrix product, the casts cost more than bf16 saves
MEMORY_HEADROOM_FACTOR = 4  # leaves GPU memory for an augmented copy and a training step

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class DeviceContext:
    """A torch device and the dtype to compute in."""

    device: torch.device
    dtype: torch.dtype = torch.float32

    @property
    def name(self) -> str:
        """The device type and GPU model. The index is omitted, since it varies between runs."""
        if self.device.type == "cuda":
            return f"cuda ({torch.cuda.get_device_name(self.device)})"
        return self.device.type

    @property
    def precision(self) -> str:
        """`float32` or `bfloat16`."""
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        """Return a bfloat16 autocast context, which is disabled if `dtype` is float32."""
        device_type = "cpu" if self.dtype == torch.float32 else self.device.type
        return torch.autocast(device_type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def select_dtype(self, mac_count: int) -> torch.dtype:
        """Return the faster dtype for a matrix product of `mac_count` multiply-accumulates."""
        return self.dtype if mac_count > MIN_BFLOAT16_MACS else torch.float32

    def adapt_to_model(self, network: nn.Module) -> "DeviceContext":
        """Switch to float32 for depthwise convolutions on a CPU, where bfloat16 is slower."""
        has_grouped_convolution = any(
            isinstance(module, nn.Conv2d) and module.groups > 1 for module in network.modules()
        )
        if has_grouped_convolution and self.device.type == "cpu":
            return DeviceContext(self.device)
        return self

    def has_free_memory(self, byte_count: int) -> bool:
        """Return whether `byte_count` bytes can stay on the device during training."""
        if self.device.type != "cuda":
            return True
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return MEMORY_HEADROOM_FACTOR * byte_count < free_bytes

    def cache_on_device(self, array: np.ndarray, reserved_bytes: int = 0) -> torch.Tensor:
        """Return `array` on the device if it fits with `reserved_bytes` more, else on the host."""
        tensor = torch.from_numpy(array)
        if self.has_free_memory(array.nbytes + reserved_bytes):
            return tensor.to(self.device)
        return tensor

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move `tensor` to the device; from the host to a GPU, asynchronously."""
        if self.device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


def resolve_device(name: str | None = None) -> DeviceContext:
    """Select the device `name` at its fastest precision, and configure this process for it.

    Args:
        name: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`. Defaults to STILLHOUSE_DEVICE, then `auto`.

    Raises:
        StillhouseError: If the device is unavailable, or STILLHOUSE_PRECISION is invalid.
    """
    device = _find_usable_device(name or os.environ.get("STILLHOUSE_DEVICE") or "auto")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False  # keep full float32 precision
    _retain_freed_memory()
    return DeviceContext(device, torch.bfloat16 if _should_use_bfloat16(device) else torch.float32)


def probe_gpu(index: int) -> str | None:
    """Run a kernel on GPU `index`, and return the error message, or None on success.

    torch also counts GPUs whose driver or compute capability is too old for it.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=f"cuda:{index}").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0]
    return None


def _find_usable_device(name: str) -> torch.device:
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    mps_names = ["mps"] if torch.backends.mps.is_available() else []
    detected_names = [*gpu_names, *mps_names, "cpu"]
    if name == "auto":
        candidates = detected_names
    elif name == "cuda":
        candidates = gpu_names
    else:
        candidates = [name] if name in detected_names else []

    failures = []
    for candidate in candidates:
        error_message = probe_gpu(gpu_names.index(candidate)) if candidate in gpu_names else None
        if error_message:
            failures.append(f"torch {torch.__version__} cannot use {candidate}: {error_message}")
            continue
        for failure in failures:
            logger.warning("Using %s, since %s", candidate, failure)
        return torch.device(candidate)

    if failures:
        cause = failures[0]
    else:
        cause = f"torch {torch.__version__} finds {', '.join(detected_names)}"
    raise StillhouseError(
        f"The device {name!r} is not available: {cause}. "
        "Set --device or STILLHOUSE_DEVICE to another device, or to auto.",
        reason="device_unavailable",
    )


def _retain_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the OS and page-faulting them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_MAX, 0)


def _should_use_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is allowed and native. Emulated, it is slower than float32."""
    precision = os.environ.get("STILLHOUSE_PRECISION") or "auto"
    if precision not in ("auto", "float32"):
        raise StillhouseError(
            f"STILLHOUSE_PRECISION is {precision!r}. Set it to auto or float32.",
            reason="invalid_precision",
        )
    if precision == "float32":
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


if __name__ == "__main__":
    usable_indices = [index for index in range(torch.cuda.device_count()) if not probe_gpu(index)]
    sys.stdout.write(" ".join(map(str, usable_indices)) + "\n")
