"""Building networks that map normalized images (N, C, H, W) to logits."""

import math
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from stillhouse.config.training import parse_timm_name
from stillhouse.models.spec import ModelSpec
from stillhouse.models.timm_networks import build_timm_network
from stillhouse.utils.errors import StillhouseError


def build_network(
    model_spec: ModelSpec,
    seed: int = 0,
    weights_path: Path | None = None,
    *,
    allow_partial_patches: bool = False,
) -> nn.Module:
    """Build the network of `model_spec`, leaving torch's global random state unchanged.

    Args:
        seed: Seed of the parameter initialization.
        weights_path: Pretrained weights of a timm architecture. Nothing is downloaded, so a saved
            model can be rebuilt offline.
        allow_partial_patches: Accept an input size that a vision transformer crops to a multiple
            of its patch size. A saved model may have been trained at such a size.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if timm_name := parse_timm_name(model_spec.architecture):
            return build_timm_network(model_spec, timm_name, weights_path, allow_partial_patches)
        build = _BUILT_IN_BUILDERS.get(model_spec.architecture, _build_custom_network)
        return build(model_spec)


class ChannelsLastFlatten(nn.Module):
    """Flattens (N, C, H, W) in H, W, C order, which needs no copy of a channels-last tensor."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features.permute(0, 2, 3, 1).flatten(1)


def _build_mlp(model_spec: ModelSpec) -> nn.Module:
    layers: list[nn.Module] = [ChannelsLastFlatten()]
    in_features = math.prod(model_spec.input_shape)
    for width in model_spec.widths:
        layers += [nn.Linear(in_features, width), nn.ReLU(), *_build_dropout_layers(model_spec)]
        in_features = width
    head = nn.Linear(in_features, len(model_spec.classes))
    return nn.Sequential(*layers, head)


def _build_cnn(model_spec: ModelSpec) -> nn.Module:
    layers: list[nn.Module] = []
    height, width, in_channels = model_spec.input_shape
    strides = model_spec.strides or (2,) * len(model_spec.widths)
    for out_channels, stride in zip(model_spec.widths, strides, strict=True):
        # A large kernel is cheap in the first layer, which has few input channels.
        kernel_size = 3 if layers else 5
        convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
        )
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
        height = math.ceil(height / stride)
        width = math.ceil(width / stride)
        in_channels = out_channels
    head = nn.Linear(height * width * in_channels, len(model_spec.classes))
    return nn.Sequential(*layers, ChannelsLastFlatten(), *_build_dropout_layers(model_spec), head)


def _build_dropout_layers(model_spec: ModelSpec) -> list[nn.Module]:
    return [nn.Dropout(model_spec.dropout)] if model_spec.dropout else []


def _build_custom_network(model_spec: ModelSpec) -> nn.Module:
    """Call the user's `function((C, H, W), class_count)` and check the network's output shape."""
    module_name, _, function_name = model_spec.architecture.partition(":")
    module_path = Path(model_spec.custom_directory, *module_name.split(".")).with_suffix(".py")
    if not module_path.is_file():
        raise StillhouseError(
            f"The architecture {model_spec.architecture} needs {module_path}. Put the module "
            "there, where DVC tracks it.",
            reason="custom_module_not_found",
        )
    import_directory = str(Path(model_spec.custom_directory).resolve())
    if import_directory not in sys.path:
        sys.path.insert(0, import_directory)
    height, width, channels = model_spec.input_shape
    class_count = len(model_spec.classes)
    expected_shape = (2, class_count)
    try:
        build = getattr(import_module(module_name), function_name)
        network = build((channels, height, width), class_count)
        logits = network.eval()(torch.zeros(2, channels, height, width))
        if logits.shape != expected_shape:
            raise ValueError(
                f"a batch of 2 images gave logits of shape {tuple(logits.shape)}, "
                f"not {expected_shape}"
            )
    except Exception as error:
        raise StillhouseError(
            f"{module_path}: {function_name} failed with {type(error).__name__}: {error}. It must "
            "take (channels, height, width) and the class count, and return a torch module.",
            reason="invalid_architecture",
        ) from error
    return network.train()


_BUILT_IN_BUILDERS: dict[str, Callable[[ModelSpec], nn.Module]] = {
    "mlp": _build_mlp,
    "cnn": _build_cnn,
}
