"""Several networks of one architecture that train together on the same batches."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state
from torch.nn.functional import batch_norm, conv2d

from stillhouse.config.training import parse_timm_name
from stillhouse.models.architectures import ChannelsLastFlatten, build_network
from stillhouse.models.devices import DeviceContext
from stillhouse.models.features import capture_features
from stillhouse.models.spec import ModelSpec
from stillhouse.models.timm_networks import PartiallyFrozenModel, get_trainable_module


class StackedModel:
    """The trainable layers of K networks, the members, with one seed each.

    Attributes:
        stem: The frozen layers, which the members share, or None. The caller applies them.
        template: A module with the members' structure. Its training mode applies to all of them.
        parameters: Each parameter by name, as one tensor with a leading dimension of K.
        state: `parameters`, and the buffers in the same form.
    """

    def __init__(
        self,
        model_spec: ModelSpec,
        seeds: Sequence[int],
        device_context: DeviceContext,
        weights_path: Path | None = None,
    ) -> None:
        self.model_spec = model_spec
        self.member_count = len(seeds)
        networks = {
            seed: build_network(model_spec, seed, weights_path) for seed in dict.fromkeys(seeds)
        }
        self._full_network = deepcopy(networks[seeds[0]])
        self.stem = None
        if isinstance(self._full_network, PartiallyFrozenModel):
            self.stem = self._full_network.stem

        device = device_context.device
        members = [get_trainable_module(networks[seed]).to(device) for seed in seeds]
        self.template = members[0]
        if model_spec.frozen == "all":
            self.device_context = DeviceContext(device)  # a head is too small to gain from bfloat16
        else:
            self.device_context = device_context.adapt_to_model(self.template)
        self.parameters, buffers = stack_module_state(members)
        self.state: dict[str, Tensor] = self.parameters | buffers

    @property
    def hidden_weight_names(self) -> list[str]:
        """The weights that mix channels, except for the last, which computes the logits."""
        names = [
            f"{name}.weight"
            for name, layer in self.template.named_modules()
            if _mixes_channels(layer)
        ]
        return [name for name in names if name in self.parameters][:-1]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the logits of `forward_with_features`."""
        logits, _ = self.forward_with_features(inputs, return_features=False)
        return logits

    def forward_with_features(
        self, inputs: Tensor, return_features: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """Run all members on uint8 images B×H×W×C or, if there is a `stem`, on its output.

        Returns:
            float32 logits K×classes×B, and the last linear layer's input, (K or 1)×features×B.
            The features may be None if `return_features` is false.
        """
        dtype = self.device_context.dtype
        inputs = self.model_spec.normalize(inputs, dtype) if self.stem is None else inputs.to(dtype)
        features: Tensor | None
        if self.model_spec.is_built_in:
            logits, features = self._forward_fused(inputs)
        else:
            logits, features = self._forward_sequentially(inputs, return_features)
        return logits.float(), features

    def extract_member(self, index: int) -> nn.Module:
        """Return one member with its frozen layers as a standalone CPU network, in eval mode."""
        network = deepcopy(self._full_network)
        # strict=False, because `state` has only one name for a layer that is registered twice.
        get_trainable_module(network).load_state_dict(
            {name: tensor[index] for name, tensor in self.state.items()}, strict=False
        )
        return network.eval()

    def _forward_sequentially(
        self, inputs: Tensor, return_features: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Run a timm or custom architecture, one member at a time."""
        if inputs.ndim == 4 and parse_timm_name(self.model_spec.architecture):
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        tensors_by_member = zip(*(tensor.unbind() for tensor in self.state.values()), strict=True)
        states = (dict(zip(self.state, tensors, strict=True)) for tensors in tensors_by_member)
        with (
            self.device_context.autocast(),
            capture_features(self.template, return_features) as captured,
        ):
            member_logits = [functional_call(self.template, state, inputs).T for state in states]
            logits = torch.stack(member_logits)
        features = torch.stack(captured).mT if captured else None
        return logits, features

    def _forward_fused(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Run a built-in architecture with one operation a layer for all members.

        The activations are B×(groups·C)×H×W up to the flatten layer, and groups×features×B after
        it. `groups` is 1 while the members share their input, and K from then on.
        """
        hidden = inputs
        groups = 1
        for name, layer in self.template.named_children():
            if isinstance(layer, nn.Conv2d):
                weight = self.state[f"{name}.weight"].flatten(0, 1).to(hidden.dtype)
                hidden = conv2d(hidden, weight, None, layer.stride, layer.padding, groups=groups)
                groups = self.member_count
            elif isinstance(layer, nn.BatchNorm2d):
                keys = ("running_mean", "running_var", "weight", "bias")
                mean, variance, weight, bias = (self.state[f"{name}.{k}"].flatten() for k in keys)
                hidden = batch_norm(hidden, mean, variance, weight, bias, layer.training)
            elif isinstance(layer, ChannelsLastFlatten):
                grouped = hidden.permute(0, 2, 3, 1).unflatten(3, (groups, -1))  # B×H×W×groups×C
                hidden = grouped.movedim(3, 0).flatten(2).mT
            elif isinstance(layer, nn.Linear):
                weight = self.state[f"{name}.weight"]
                bias = self.state[f"{name}.bias"]
                dtype = self.device_context.select_dtype(weight.numel() * len(inputs))
                features = hidden
                hidden = _apply_stacked_linear(weight.to(dtype), bias.to(dtype), hidden.to(dtype))
            else:
                hidden = layer(hidden)
        return hidden, features


def _mixes_channels(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        is_depthwise = layer.groups > 1 and layer.groups == layer.weight.shape[0]
        return not is_depthwise
    return isinstance(layer, nn.Linear)


def _apply_stacked_linear(weight: Tensor, bias: Tensor, inputs: Tensor) -> Tensor:
    """Return K×outputs×B, from `weight` K×outputs×features and `inputs` (K or 1)×features×B."""
    if len(inputs) > 1:
        return torch.baddbmm(bias[..., None], weight, inputs)
    # Members that share their input need only one wide matrix product.
    outputs = torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), inputs.squeeze(0))
    return outputs.view(*bias.shape, -1)
