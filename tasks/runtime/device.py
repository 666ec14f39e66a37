"""The device and thread count of a torch stage. Both affect its floating-point results."""

import torch

from stillhouse.models.devices import DeviceContext, resolve_device
from stillhouse.utils.resources import get_thread_count


def configure_device(stage_name: str) -> DeviceContext:
    """Set torch's thread count for the stage, and return the device that it should use."""
    torch.set_num_threads(get_thread_count(stage_name))
    return resolve_device()
