"""Building timm's architectures, optionally truncated or with their first layers frozen."""

import inspect
import math
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from stillhouse.models.spec import ModelSpec
from stillhouse.models.weights import get_pretrained_config
from stillhouse.utils.errors import StillhouseError

AVX2_FLOAT_COUNT = 8  # float32 values in a vector register

# The submodule attributes of the classes below are state-dict keys in saved models.


class PartiallyFrozenModel(nn.Module):
    """A frozen `stem` followed by a trainable `body`. The stem's output can be cached."""

    def __init__(self, stem: nn.Module, body: nn.Module) -> None:
        super().__init__()
        self.stem = stem.requires_grad_(False).eval()
        self.body = body

    def forward(self, inputs: Tensor) -> Tensor:
        return self.body(self.stem(inputs))


class IntermediateFeatureExtractor(nn.Module):
    """Concatenates the class token, if any, and the spatial mean of each block in `taps`."""

    def __init__(self, backbone: Any, taps: tuple[int, ...]) -> None:
        super().__init__()
        self.backbone = backbone
        self.block_indices = list(taps) or 1  # to timm, the integer n means the last n blocks
        parameters = inspect.signature(backbone.forward_intermediates).parameters
        self.has_class_token = (
            "return_prefix_tokens" in parameters and backbone.num_prefix_tokens > 0
        )

    def forward(self, inputs: Tensor) -> Tensor:
        options = {"return_prefix_tokens": True} if self.has_class_token else {}
        block_outputs = self.backbone.forward_intermediates(
            inputs,
            self.block_indices,
            norm=True,
            stop_early=True,
            intermediates_only=True,
            **options,
        )
        features = []
        for block_output in block_outputs:
            if self.has_class_token:
                feature_map, prefix_tokens = block_output
                features.append(prefix_tokens[:, 0])
            else:
                feature_map = block_output
            features.append(feature_map.mean((2, 3)))
        return torch.cat(features, dim=1)


class TimmHead(nn.Module):
    """A copy of the part of a timm network that follows `forward_features`."""

    def __init__(self, network: Any, feature_layer_names: list[str]) -> None:
        super().__init__()
        self.network = deepcopy(network)
        for child_name in {name.partition(".")[0] for name in feature_layer_names}:
            setattr(self.network, child_name, nn.Identity())

    def forward(self, features: Tensor) -> Tensor:
        return self.network.forward_head(features)


def get_trainable_module(network: nn.Module) -> nn.Module:
    """Return the body of a partially frozen network, and any other network unchanged."""
    return network.body if isinstance(network, PartiallyFrozenModel) else network


def build_timm_network(
    model_spec: ModelSpec, timm_name: str, weights_path: Path | None, allow_partial_patches: bool
) -> nn.Module:
    """Build `timm_name` with the `frozen`, `cut` and `taps` of `model_spec`.

    Raises:
        StillhouseError: If the size, layer names or weights do not fit the architecture.
    """
    height, width = model_spec.input_shape[:2]
    example_inputs = torch.zeros(2, 3, height, width)
    try:
        network = _create_model(model_spec, timm_name, weights_path).eval()
        if not allow_partial_patches:
            _check_patch_size(model_spec, network)
        with torch.no_grad():
            if model_spec.frozen == "all":
                return _attach_mlp_head(model_spec, network, example_inputs)
            if model_spec.frozen or model_spec.cut:
                return _split_network(model_spec, network, example_inputs)
            network(example_inputs)  # raises if the network does not support the size
        return network.train()
    except (AssertionError, AttributeError, IndexError, RuntimeError, SafetensorError) as error:
        raise StillhouseError(
            f"params.yaml: {model_spec.architecture} cannot be built at the size {height}×{width}: "
            f"{str(error)[:300]}. Check its size, taps and weights.",
            reason="invalid_architecture",
        ) from None


def _create_model(model_spec: ModelSpec, timm_name: str, weights_path: Path | None) -> Any:
    import timm

    is_fully_frozen = model_spec.frozen == "all"
    options: dict[str, Any] = {"drop_rate": 0.0 if is_fully_frozen else model_spec.dropout}
    if get_pretrained_config(timm_name).fixed_input_size:
        options["img_size"] = model_spec.input_shape[:2]
    if weights_path:
        # timm's own loader resamples position embeddings to the input size.
        options["pretrained"] = True
        options["pretrained_cfg_overlay"] = {
            "state_dict": load_file(weights_path),
            "custom_load": False,
        }
    network: Any = timm.create_model(timm_name, num_classes=0, **options)
    if not is_fully_frozen:
        network.reset_classifier(len(model_spec.classes))
    for module in network.modules():
        if _has_unsafe_channels_last_backward(module):
            module.register_forward_pre_hook(_make_training_input_contiguous)
    return network


def _check_patch_size(model_spec: ModelSpec, network: nn.Module) -> None:
    """Reject a size at which the patch embedding would drop the last rows or columns."""
    from timm.layers import PatchEmbed

    embedding = next((layer for layer in network.modules() if isinstance(layer, PatchEmbed)), None)
    if embedding is None or embedding.dynamic_img_pad or embedding.proj.in_channels != 3:
        return
    height, width = model_spec.input_shape[:2]
    patch_height, patch_width = embedding.patch_size
    valid_height = math.ceil(height / patch_height) * patch_height
    valid_width = math.ceil(width / patch_width) * patch_width
    if (valid_height, valid_width) != (height, width):
        valid_size = valid_height if valid_height == valid_width else [valid_height, valid_width]
        raise StillhouseError(
            f"params.yaml: {model_spec.architecture} would crop its {height}×{width} input, which "
            f"is not a multiple of its {patch_height}×{patch_width} patch size. Set this model's "
            f"size to a multiple, such as `size: {valid_size}`.",
            reason="size_not_multiple_of_patch",
        )


def _has_unsafe_channels_last_backward(module: nn.Module) -> bool:
    """Return whether `module` is a strided 1×1 convolution on 2 to 7 channels.

    On an AVX2 CPU, torch 2.16 corrupts the heap in its backward pass if the input is
    channels-last. The stems of FastViT, MobileOne and RepVGG have such a layer.
    """
    return (
        isinstance(module, nn.Conv2d)
        and module.kernel_size == (1, 1)
        and module.stride != (1, 1)
        and 1 < module.in_channels // module.groups < AVX2_FLOAT_COUNT
    )


def _make_training_input_contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    return inputs[0].contiguous() if inputs[0].is_cpu and torch.is_grad_enabled() else None


def _attach_mlp_head(model_spec: ModelSpec, backbone: Any, example_inputs: Tensor) -> nn.Module:
    """Freeze the whole backbone, and add a trainable MLP on its pooled features."""
    if model_spec.taps and hasattr(backbone, "prune_intermediate_layers"):
        backbone.prune_intermediate_layers(list(model_spec.taps))
    stem = IntermediateFeatureExtractor(backbone, model_spec.taps)
    for parameter in stem.parameters():
        parameter.copy_(parameter.half())  # the backbone is saved in float16
    in_features = stem(example_inputs).shape[1]
    layers: list[nn.Module] = [nn.BatchNorm1d(in_features), nn.Dropout(model_spec.dropout / 2)]
    for width in model_spec.widths:
        layers += [nn.Linear(in_features, width), nn.ReLU(), nn.Dropout(model_spec.dropout)]
        in_features = width
    layers.append(nn.Linear(in_features, len(model_spec.classes)))
    return PartiallyFrozenModel(stem, nn.Sequential(*layers))


def _split_network(model_spec: ModelSpec, network: Any, example_inputs: Tensor) -> nn.Module:
    """Freeze the layers up to `frozen`, and replace those after `cut` with a new head."""
    named_layers = _get_sequential_layers(model_spec, network)
    layer_names = list(named_layers)
    layers = list(named_layers.values())
    for name in (model_spec.frozen, model_spec.cut):
        if name and name not in layer_names:
            if layer_names:
                hint = f"Its layers are: {', '.join(layer_names)}."
            else:
                hint = "Its layers are not sequential, so use frozen: all."
            raise StillhouseError(
                f"params.yaml: {model_spec.architecture} cannot be split after {name}. {hint}",
                reason="invalid_architecture",
            )
    kept_count = layer_names.index(model_spec.cut) + 1 if model_spec.cut else len(layers)
    frozen_count = layer_names.index(model_spec.frozen) + 1 if model_spec.frozen else 0
    frozen_count = min(frozen_count, kept_count)
    if model_spec.cut:
        feature_map = nn.Sequential(*layers[:kept_count])(example_inputs)
        head_layers = _build_pooling_head(model_spec, in_channels=feature_map.shape[1])
    else:
        head_layers = [TimmHead(network, layer_names)]
    body = nn.Sequential(*layers[frozen_count:kept_count], *head_layers).train()
    return PartiallyFrozenModel(nn.Sequential(*layers[:frozen_count]), body)


def _get_sequential_layers(model_spec: ModelSpec, network: Any) -> dict[str, nn.Module]:
    """Return the named layers that reproduce `forward_features` in sequence, or {} if none do."""
    candidates: dict[str, nn.Module] = {}
    for child_name, child in network.named_children():
        if type(child) is nn.Sequential:
            for layer_name, layer in child.named_children():
                candidates[f"{child_name}.{layer_name}"] = layer
        else:
            candidates[child_name] = child

    generator = torch.Generator().manual_seed(0)
    activations = torch.rand(1, 3, *model_spec.input_shape[:2], generator=generator)
    expected = network.forward_features(activations)
    layers = {}
    with suppress(RuntimeError, TypeError, ValueError):
        for name, layer in candidates.items():
            layers[name] = layer
            activations = layer(activations)
            if activations.shape == expected.shape and activations.allclose(expected, atol=1e-5):
                return layers
    return {}


def _build_pooling_head(model_spec: ModelSpec, in_channels: int) -> list[nn.Module]:
    """Return a 1×1 convolution for each of `widths`, global average pooling and a classifier."""
    layers: list[nn.Module] = []
    for width in model_spec.widths:
        convolution = nn.Conv2d(in_channels, width, kernel_size=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.Hardswish()]
        in_channels = width
    return [
        *layers,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(model_spec.dropout),
        nn.Linear(in_channels, len(model_spec.classes)),
    ]
