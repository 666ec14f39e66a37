"""The specification of a model: its architecture, preprocessing and provenance."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to rebuild a network and preprocess its input.

    Attributes:
        architecture: `mlp`, `cnn`, `timm:NAME` or a user's `module:function`.
        widths: Output features or channels of each hidden layer.
        strides: Stride of each convolution of the built-in CNN; empty means 2 throughout.
        dropout: Dropout probability.
        input_shape: Height, width and channels of the network's input.
        fit: How an image of any size is brought to `dataset_image_size` (`data.fit`).
        classes: Class names, in the order of the logits.
        mean: Pixel mean on the 0-255 scale: of the training images, or timm's per RGB channel.
        std: Pixel standard deviation, in the same form as `mean`.
        custom_directory: The directory that holds `module:function` architectures.
        dataset_image_size: Height and width of the prepared images (`data.size`), which are
            resized to `input_shape`.
        frozen: The last layer of a timm network that is not trained, or `all`.
        cut: The last layer of a timm network that is kept.
        taps: With `frozen="all"`, the indices of the blocks whose features the head reads.
        bit_depth: Significant bits of image files that store 16 bits or more per channel.
        weights_source: Source and licence of the pretrained weights, if any.
        dataset_fingerprint: Fingerprint of the prepared dataset that the model was trained on.
        temperature: Divisor that calibrates the logits. Soft labels are generated without it.
        input_statistics_range: Bounds for `calibration.is_in_distribution`.
    """

    architecture: str
    widths: tuple[int, ...]
    strides: tuple[int, ...]
    dropout: float
    input_shape: tuple[int, int, int]
    fit: str
    classes: list[str]
    mean: float | tuple[float, ...]
    std: float | tuple[float, ...]
    custom_directory: str
    dataset_image_size: tuple[int, int] | None = None
    frozen: str | None = None
    cut: str | None = None
    taps: tuple[int, ...] = ()
    bit_depth: int | None = None
    weights_source: str = ""
    dataset_fingerprint: str = ""
    temperature: float = 1.0
    input_statistics_range: tuple[float, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return self.architecture in ("mlp", "cnn")

    def normalize(self, images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Convert uint8 images (N, H, W, C) to standardized inputs (N, C, H, W) of `dtype`.

        The result is channels-last in memory, except for a user's architecture.
        """
        if isinstance(self.mean, tuple):
            # Broadcasting repeats a grayscale channel for an RGB network.
            mean = torch.tensor(self.mean, device=images.device)
            std = torch.tensor(self.std, device=images.device)
            return ((images.float() - mean) / std).to(dtype).permute(0, 3, 1, 2)
        assert not isinstance(self.std, tuple)
        inputs = images.to(dtype).sub_(self.mean).mul_(1 / self.std).permute(0, 3, 1, 2)
        if self.is_built_in:
            return inputs
        # A user's network may call Tensor.view, which needs contiguous memory.
        return inputs.clone(memory_format=torch.contiguous_format)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that model files store. Its keys are part of the file format."""
        return {
            "architecture": self.architecture,
            "widths": self.widths,
            "strides": self.strides,
            "dropout": self.dropout,
            "shape": self.input_shape,
            "fit": self.fit,
            "classes": self.classes,
            "mean": self.mean,
            "std": self.std,
            "custom": self.custom_directory,
            "stored": self.dataset_image_size,
            "frozen": self.frozen,
            "cut": self.cut,
            "taps": self.taps,
            "depth": self.bit_depth,
            "origin": self.weights_source,
            "data": self.dataset_fingerprint,
            "temperature": self.temperature,
            "familiar": self.input_statistics_range,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ModelSpec":
        """Invert `to_dict`. Keys that format version 1 lacks take their defaults."""
        return cls(
            architecture=stored["architecture"],
            widths=tuple(stored["widths"]),
            strides=tuple(stored["strides"]),
            dropout=stored["dropout"],
            input_shape=tuple(stored["shape"]),
            fit=stored["fit"],
            classes=stored["classes"],
            mean=_convert_list_to_tuple(stored["mean"]),
            std=_convert_list_to_tuple(stored["std"]),
            custom_directory=stored["custom"],
            dataset_image_size=_convert_list_to_tuple(stored.get("stored")),
            frozen=stored.get("frozen"),
            cut=stored.get("cut"),
            taps=tuple(stored.get("taps", ())),
            bit_depth=stored.get("depth"),
            weights_source=stored.get("origin", ""),
            dataset_fingerprint=stored.get("data", ""),
            temperature=stored.get("temperature", 1.0),
            input_statistics_range=tuple(stored.get("familiar", ())),
        )


def _convert_list_to_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
