"""Extracting a network's features, which are the input of its last linear layer."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def find_last_linear(network: nn.Module) -> nn.Linear | None:
    """Return the linear layer that `network` registered last, if it has one."""
    linear_layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    return linear_layers[-1] if linear_layers else None


@contextmanager
def capture_features(network: nn.Module, enabled: bool = True) -> Iterator[list[Tensor]]:
    """Yield a list to which each forward pass of `network` appends its features (N, D).

    The list stays empty if `enabled` is false or the network has no linear layer.
    """
    captured: list[Tensor] = []
    layer = find_last_linear(network) if enabled else None
    if layer is None:
        yield captured
        return

    def record_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0]
        if features.ndim != 2:  # average over tokens or spatial positions
            features = features.flatten(1, -2).mean(1)
        captured.append(features)

    with layer.register_forward_pre_hook(record_input):
        yield captured


def forward_with_features(network: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the logits and the features, which are None if `network` has no linear layer."""
    if type(network) is nn.Sequential and isinstance(network[-1], nn.Linear):
        # This path registers no hook, so threads can share the network.
        features = network[:-1](inputs)
        return network[-1](features), features
    with capture_features(network) as captured:
        logits = network(inputs)
    return logits, captured[-1] if captured else None
