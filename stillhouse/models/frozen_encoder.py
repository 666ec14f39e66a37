"""Running a network's frozen layers on their own, so that their output can be reused."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from stillhouse.models.devices import DeviceContext
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.models.inference import CPU_BATCH_PIXELS, map_in_threads, run_inference
from stillhouse.models.spec import ModelSpec

EncodeFn = Callable[[Tensor], Tensor]

GPU_BACKBONE_BATCH_PIXELS = 2**21


def build_frozen_encoder(
    model_spec: ModelSpec,
    stem: nn.Module,
    device_context: DeviceContext,
    feature_cache: FeatureCache | None = None,
) -> EncodeFn:
    """Return a function from uint8 images (N, H, W, C) to the float16 output of `stem`.

    The output is on the images' device. `feature_cache` is used only for a whole backbone
    (`frozen: all`), whose output is small and expensive to compute.
    """
    device_context = device_context.adapt_to_model(stem)
    device_stem = deepcopy(stem).to(device_context.device, device_context.dtype)

    @torch.no_grad()
    def encode_batch(images: Tensor) -> Tensor:
        inputs = model_spec.normalize(device_context.to_device(images), device_context.dtype)
        return device_stem(inputs).half()

    def encode(images: Tensor) -> Tensor:
        outputs = run_inference(encode_batch, images, device_context, thread_safe=True)
        return outputs.to(images.device)

    def encode_in_fixed_size_batches(images: Tensor) -> Tensor:
        """Pad the last batch, so that an image's features do not depend on which are cached."""
        image_count, height, width, channels = images.shape
        is_cpu = device_context.device.type == "cpu"
        batch_pixels = CPU_BATCH_PIXELS if is_cpu else GPU_BACKBONE_BATCH_PIXELS
        batch_size = max(1, batch_pixels // (height * width))
        padding = images.new_zeros(-image_count % batch_size, height, width, channels)
        batches = torch.cat([images, padding]).split(batch_size)
        features = map_in_threads(encode_batch, batches, device_context, force=True)
        return torch.cat(features)[:image_count].to(images.device)

    if model_spec.frozen != "all":
        return encode
    if feature_cache is None:
        return encode_in_fixed_size_batches
    return feature_cache.wrap(
        encode_in_fixed_size_batches,
        stem,
        model_spec.taps,
        model_spec.mean,
        model_spec.std,
        device_context.name,
        device_context.precision,
    )
