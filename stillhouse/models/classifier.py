"""A trained model with its preprocessing: uint8 images in, logits out."""

import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from stillhouse.artifacts.tensors import load_tensors, save_tensors
from stillhouse.models import flops
from stillhouse.models.architectures import build_network
from stillhouse.models.devices import DeviceContext
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.models.features import forward_with_features
from stillhouse.models.frozen_encoder import build_frozen_encoder
from stillhouse.models.inference import run_inference
from stillhouse.models.spec import ModelSpec
from stillhouse.models.timm_networks import PartiallyFrozenModel, get_trainable_module

# State-dict keys of the stems of all ensemble members but the first.
_DUPLICATE_STEM_KEY = re.compile(r"[1-9]\d*\.stem\.")


class Classifier(nn.Module):
    """One network, or an ensemble whose logits are averaged, in eval mode."""

    def __init__(self, model_spec: ModelSpec, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.model_spec = model_spec
        self.networks = nn.ModuleList(networks)
        if self.stem is not None:
            for network in networks[1:]:
                network.stem = self.stem
        self.eval()

    @property
    def stem(self) -> nn.Module | None:
        """The frozen layers that all ensemble members share, if there are any."""
        first_network = self.networks[0]
        return first_network.stem if isinstance(first_network, PartiallyFrozenModel) else None

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 images (N, H, W, C) to calibrated logits. Export traces this method."""
        inputs = self.model_spec.normalize(images, torch.float32)
        if self.stem is not None:
            inputs = self.stem(inputs)
        member_logits = [get_trainable_module(network)(inputs).float() for network in self.networks]
        return _average_logits(member_logits) / self.model_spec.temperature

    def build_predictor(
        self,
        device_context: DeviceContext,
        *,
        return_features: bool = False,
        feature_cache: FeatureCache | None = None,
    ) -> Callable[[Tensor], np.ndarray]:
        """Return a batched inference function that is optimized for `device_context`.

        The function maps any number of uint8 images (N, H, W, C) to uncalibrated float32 logits
        (N, classes). With `return_features`, every member's features follow as further columns.
        """
        model_spec = self.model_spec
        encode = None
        if self.stem is not None:
            encode = build_frozen_encoder(model_spec, self.stem, device_context, feature_cache)
        if model_spec.frozen == "all":  # only a small head remains, which runs in float32
            body_context = DeviceContext(device_context.device)
        else:
            body_context = device_context.adapt_to_model(self)
        bodies = [
            deepcopy(get_trainable_module(network)).to(body_context.device)
            for network in self.networks
        ]
        if model_spec.architecture == "cnn":
            bodies = [_fuse_batch_norms(body).to(body_context.dtype) for body in bodies]

        def predict_batch(batch: Tensor) -> Tensor:
            if encode:
                inputs = batch.to(body_context.dtype)
            else:
                inputs = model_spec.normalize(batch, body_context.dtype)
            with body_context.autocast():
                outputs = [
                    forward_with_features(body, inputs) if return_features else (body(inputs), None)
                    for body in bodies
                ]
            mean_logits = _average_logits([logits.float() for logits, _ in outputs])
            member_features = [features.float() for _, features in outputs if features is not None]
            return torch.cat([mean_logits, *member_features], dim=1)

        def predict(images: Tensor) -> np.ndarray:
            outputs = run_inference(
                predict_batch,
                encode(images) if encode else images,
                body_context,
                thread_safe=model_spec.is_built_in,
                image_shape=model_spec.input_shape,
            )
            return outputs.numpy()

        return predict

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def count_macs(self) -> int:
        """Return the multiply-accumulate operations for one image."""
        image = torch.zeros(1, *self.model_spec.input_shape, dtype=torch.uint8)
        return flops.count_macs(self, image)

    def save(self, path: Path) -> None:
        """Write the weights and the spec to a safetensors file. A shared stem is stored once."""
        arrays = {name: tensor.numpy() for name, tensor in self.networks.state_dict().items()}
        if self.stem is not None:
            arrays = {
                name: array for name, array in arrays.items() if not _DUPLICATE_STEM_KEY.match(name)
            }
            if self.model_spec.frozen == "all":
                # Lossless: the backbone was rounded to float16 when it was built.
                for name, _ in self.stem.named_parameters("0.stem"):
                    arrays[name] = arrays[name].astype(np.float16)
        metadata = {"blueprint": self.model_spec.to_dict(), "members": len(self.networks)}
        save_tensors(path, "model", arrays, metadata)

    @classmethod
    def load(cls, path: Path) -> "Classifier":
        """Read a file that `save` wrote."""
        arrays, metadata = load_tensors(path, "model")
        model_spec = ModelSpec.from_dict(metadata["blueprint"])
        networks = [
            build_network(model_spec, allow_partial_patches=True)
            for _ in range(metadata["members"])
        ]
        model = cls(model_spec, networks)
        state_dict = {name: torch.from_numpy(array) for name, array in arrays.items()}
        for name in model.networks.state_dict().keys() - state_dict.keys():
            # The shared stem is stored under member 0 only.
            _, _, name_in_member = name.partition(".")
            state_dict[name] = state_dict[f"0.{name_in_member}"]
        model.networks.load_state_dict(state_dict)
        return model


def _average_logits(member_logits: list[Tensor]) -> Tensor:
    if len(member_logits) == 1:
        return member_logits[0]
    return sum(member_logits[1:], member_logits[0]) / len(member_logits)


def _fuse_batch_norms(network: nn.Module) -> nn.Module:
    """Return the built-in CNN with each batch norm folded into the preceding convolution."""
    layers: list = []
    for layer in network.children():
        if isinstance(layer, nn.BatchNorm2d):
            layers[-1] = fuse_conv_bn_eval(layers[-1], layer)
        else:
            layers.append(layer)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)
