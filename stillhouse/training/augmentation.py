"""Replayable augmentation: a few stored bytes for each image reproduce a view exactly."""

import hashlib
import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from stillhouse.config.training import AugmentationConfig
from stillhouse.models.devices import DeviceContext
from stillhouse.models.inference import map_in_threads

# One image's parameters in one view are the base parameters, then the elastic ones and the crop
# ones if those are enabled.
BASE_PARAM_COUNT = 8  # rotation, zoom, aspect ratio, shear, x shift, y shift, flip and mixup
MIXUP_PARAM_INDEX = 7
ELASTIC_FREQUENCY_COUNT = 4  # an elastic field is a sum of cosines, this many along each axis
ELASTIC_PARAM_COUNT = 2 * (ELASTIC_FREQUENCY_COUNT**2 - 1)
CROP_PARAM_COUNT = 4  # area, aspect ratio, x offset and y offset
QUANTIZATION_SCALE = 127  # the int8 value that stands for a parameter's configured limit
MAX_CROP_ASPECT_RATIO = 4 / 3  # relative to the image's aspect ratio

CPU_BATCH_PIXELS = 2**19  # one thread's batch stays in the CPU cache
GPU_BATCH_PIXELS = 2**25


class TensorLike(Protocol):
    """A tensor, or an object that computes the requested rows of one on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def device(self) -> torch.device: ...

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Any, /) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class AugmentationParams:
    """The random parameters of V views of N images.

    View 0 is the unaugmented images and has no parameters, so view `i` is row `i - 1`.

    Attributes:
        config: The limit of each transform.
        strengths: float32, V. A non-decreasing multiplier, up to 1, on each view's limits.
        quantized_params: int8, V×N×parameters. Each is a fraction of its limit, times 127.
        mixup_indices: int32, V×N with mixup and V×0 without. The image that is blended in.
    """

    config: AugmentationConfig
    strengths: np.ndarray
    quantized_params: np.ndarray
    mixup_indices: np.ndarray

    @classmethod
    def sample(
        cls,
        config: AugmentationConfig,
        view_count: int,
        image_count: int,
        seed: int,
        stream: int = 0,
    ) -> Self:
        """Sample views of increasing strength. Different streams of one seed are independent."""
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[stream]))
        shape = (view_count, image_count, _count_params(config))
        quantized_params = rng.integers(
            -QUANTIZATION_SCALE, QUANTIZATION_SCALE + 1, shape, dtype=np.int8
        )
        mixup_shape = (view_count, image_count if config.mixup else 0)
        mixup_indices = rng.integers(0, image_count, mixup_shape, dtype=np.int32)
        strengths = (np.arange(1, view_count + 1, dtype=np.float32) / max(view_count, 1)) ** 0.5
        return cls(config, strengths, quantized_params, mixup_indices)

    @classmethod
    def from_image_hashes(
        cls, config: AugmentationConfig, view_count: int, image_hashes: np.ndarray, seed: int
    ) -> Self:
        """Derive each image's parameters from its hash, so that cached features stay valid.

        An image's views do not depend on the other images, except through mixup. All have
        strength 1, so they do not depend on `view_count` either.
        """
        image_count = len(image_hashes)
        param_count = _count_params(config)
        random_bytes = b"".join(
            hashlib.shake_128(f"{seed} {image_hash}".encode()).digest(view_count * param_count)
            for image_hash in image_hashes.tolist()
        )
        by_image = np.frombuffer(random_bytes, np.int8).reshape(
            image_count, view_count, param_count
        )
        quantized_params = by_image.swapaxes(0, 1).clip(-QUANTIZATION_SCALE)
        mixup_indices = cls.sample(config, view_count, image_count, seed).mixup_indices
        return cls(config, np.ones(view_count, np.float32), quantized_params, mixup_indices)

    def render(
        self,
        view_index: int,
        images: TensorLike,
        device_context: DeviceContext,
        indices: np.ndarray | None = None,
        size: tuple[int, int] | None = None,
    ) -> Tensor:
        """Render a view of `images[indices]`, as uint8 N×H×W×C on the device of `images`.

        Args:
            view_index: From 1 to V.
            images: uint8 N×H×W×C.
            device_context: Where the computation runs.
            indices: Defaults to all images.
            size: The output's (height, width). Defaults to the input's.
        """
        if indices is None:
            indices = np.arange(len(images))
        _, input_height, input_width, channel_count = images.shape
        height, width = size or (input_height, input_width)
        output_shape = (len(indices), height, width, channel_count)
        output = torch.empty(output_shape, dtype=torch.uint8, device=images.device)
        strength = float(self.strengths[view_index - 1])
        batch_pixels = CPU_BATCH_PIXELS if device_context.device.type == "cpu" else GPU_BATCH_PIXELS
        batch_size = max(1, batch_pixels // (height * width * channel_count))

        def render_batch(start: int) -> None:
            batch_indices = indices[start : start + batch_size]
            batch = self.apply_mixup(view_index, images, batch_indices, device_context)
            quantized = torch.from_numpy(self.quantized_params[view_index - 1, batch_indices])
            params = device_context.to_device(quantized) / QUANTIZATION_SCALE
            weights = self._compute_field_weights(params, strength, input_height, input_width)
            fields = _build_basis_fields(height, width, params.device)[: weights.shape[1]]
            grid = (weights @ fields).view(-1, height, width, 2)
            warped = grid_sample(
                batch.permute(0, 3, 1, 2),
                grid,
                mode="bilinear",
                padding_mode="border",
                align_corners=False,
            )
            # torch vectorizes the cast to int16; a direct cast to uint8 takes five times as long.
            output[start : start + batch_size] = warped.round_().short().permute(0, 2, 3, 1)

        map_in_threads(render_batch, range(0, len(indices), batch_size), device_context)
        return output

    def apply_mixup(
        self,
        view_index: int,
        values: TensorLike,
        indices: slice | np.ndarray,
        device_context: DeviceContext,
    ) -> Tensor:
        """Return `values[indices]` in float32, blended with the view's mixup partners.

        `values` has a row for each image: its pixels, one-hot label or teacher output.
        """
        selected = device_context.to_device(values[indices]).float()
        if view_index == 0 or not self.config.mixup:
            return selected
        quantized = self.quantized_params[view_index - 1, indices, MIXUP_PARAM_INDEX]
        fractions = np.abs(quantized) / np.float32(QUANTIZATION_SCALE)
        fractions *= self.config.mixup * self.strengths[view_index - 1]
        weights = device_context.to_device(torch.from_numpy(fractions))
        weights = weights.view(-1, *[1] * (selected.ndim - 1))
        partner_indices = self.mixup_indices[view_index - 1, indices]
        partners = device_context.to_device(values[partner_indices]).float()
        return selected.lerp(partners, weights)

    def _compute_field_weights(
        self, params: Tensor, strength: float, height: int, width: int
    ) -> Tensor:
        """Return each image's weights for the fields of `_build_basis_fields`, B×(6 or 36).

        `params` is B×parameters, in [-1, 1]. `height` and `width` are the input's.
        """
        config = self.config
        scaled_params = params * strength
        base_params = scaled_params[:, :BASE_PARAM_COUNT]
        rotation, zoom, aspect, shear, shift_x, shift_y, flip, _ = base_params.T
        angle = rotation * math.radians(config.rotate)
        cos = angle.cos()
        sin = angle.sin()
        shear = shear * config.scale
        scale_x = ((zoom + aspect / 2) * config.scale).exp()
        scale_y = ((zoom - aspect / 2) * config.scale).exp()
        if config.flip:
            scale_x = scale_x.copysign(flip)

        # The two rows of the affine matrix, in grid_sample's coordinates from -1 to 1.
        x_row = [
            scale_x * cos,
            scale_y * (shear * cos - sin) * height / width,
            shift_x * 2 * config.shift,
        ]
        y_row = [
            scale_x * sin * width / height,
            scale_y * (shear * sin + cos),
            shift_y * 2 * config.shift,
        ]
        if config.crop:
            crop_params = params[:, -CROP_PARAM_COUNT:]
            area = 1 - (crop_params[:, :1] + 1) / 2 * config.crop * strength
            aspect_ratio = MAX_CROP_ASPECT_RATIO ** (crop_params[:, 1:2] * strength)
            squared_sides = torch.cat([area * aspect_ratio, area / aspect_ratio], 1)
            crop_width, crop_height = squared_sides.sqrt().clamp(max=1).T
            offset_x, offset_y = crop_params[:, 2:].T
            x_row = _crop_affine_row(x_row, crop_width, offset_x)
            y_row = _crop_affine_row(y_row, crop_height, offset_y)

        affine_weights = torch.stack(x_row + y_row, 1)
        if not config.elastic:
            return affine_weights
        elastic_params = scaled_params[:, BASE_PARAM_COUNT : BASE_PARAM_COUNT + ELASTIC_PARAM_COUNT]
        return torch.cat([affine_weights, elastic_params * config.elastic], 1)


def _crop_affine_row(row: list[Tensor], side_fraction: Tensor, offset: Tensor) -> list[Tensor]:
    """Restrict one axis to `side_fraction` of the image. An `offset` of ±1 is at an edge."""
    x_weight, y_weight, translation = row
    return [
        x_weight * side_fraction,
        y_weight * side_fraction,
        translation * side_fraction + offset * (1 - side_fraction),
    ]


def _count_params(config: AugmentationConfig) -> int:
    count = BASE_PARAM_COUNT
    if config.elastic:
        count += ELASTIC_PARAM_COUNT
    if config.crop:
        count += CROP_PARAM_COUNT
    return count


@cache
def _build_basis_fields(height: int, width: int, device: torch.device) -> Tensor:
    """Return the vector fields whose weighted sum is a sampling grid, 36×(H·W·2).

    The first 6 are affine and the other 30 elastic.
    """
    row_centers = (torch.arange(height) + 0.5) / height
    column_centers = (torch.arange(width) + 0.5) / width
    y, x = torch.meshgrid(row_centers, column_centers, indexing="ij")
    affine_basis = torch.stack([2 * x - 1, 2 * y - 1, torch.ones_like(x)])
    cosines = [
        (math.pi * x_frequency * x).cos() * (math.pi * y_frequency * y).cos()
        for x_frequency in range(ELASTIC_FREQUENCY_COUNT)
        for y_frequency in range(ELASTIC_FREQUENCY_COUNT)
        if x_frequency or y_frequency
    ]
    elastic_basis = torch.stack(cosines) / 2  # a pixel then moves by about a third of `elastic`
    fields = [
        basis[..., None] * unit_vector
        for basis in (affine_basis, elastic_basis)
        for unit_vector in torch.eye(2)
    ]
    return torch.cat(fields).flatten(1).to(device)
