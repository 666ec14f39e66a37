"""Counting a network's multiply-accumulate operations (MACs)."""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count_macs(network: nn.Module, inputs: Tensor) -> int:
    """Return the MACs of the convolutions, linear layers and attention in `network(inputs)`."""
    # The counter's module hooks fail under no_grad if a submodule receives a view of a trainable
    # parameter, such as an expanded class token.
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        # The fused CPU attention kernel has no FLOP formula.
        with (
            torch.no_grad(),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            network(inputs)
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
    return counter.get_total_flops() // 2
