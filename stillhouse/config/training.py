"""The `teacher`, `soft_labels` and `students` sections."""

from dataclasses import MISSING, dataclass, replace
from typing import Literal, Self

from stillhouse.config.base import (
    BaseConfig,
    InvalidFieldError,
    check_image_size,
    constrained_field,
)

# A built-in architecture, timm:NAME or MODULE:FUNCTION.
_ARCHITECTURE_PATTERN = r"^(mlp|cnn|timm:\w[\w.-]*|[A-Za-z_][\w.]*:[A-Za-z_]\w*)$"
_WEIGHTS_PATTERN = r"^(hub|none|custom/(teacher|students)/.+\.safetensors)$"
_PIN_PATTERN = r"^.+@([0-9a-f]{40}:)?[0-9a-f]{64}$"
_ONNX_FILE_PATTERN = r"^custom/teacher/([^./][^/]*/)*[^/]+$"
_MAX_SEED = 2**32 - 1


def parse_timm_name(architecture: str) -> str | None:
    """Return NAME for the architecture `timm:NAME`, and None for any other."""
    return architecture.removeprefix("timm:") if architecture.startswith("timm:") else None


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig(BaseConfig):
    """The upper limit of each random transformation.

    Attributes:
        rotate: In degrees.
        scale: The relative change in size. It also limits the aspect ratio change and the shear.
        shift: As a fraction of the image side.
        elastic: The elastic displacement, as a fraction of the image side.
        crop: The fraction of the area that is removed.
        mixup: The weight of the second image in a blend of two.
        flip: Whether to flip horizontally at random.
    """

    rotate: float = constrained_field(15.0, ge=0, le=180)
    scale: float = constrained_field(0.15, ge=0, le=1)
    shift: float = constrained_field(0.08, ge=0, le=0.5)
    elastic: float = constrained_field(0.0, ge=0, le=0.5)
    crop: float = constrained_field(0.0, ge=0, lt=1)
    mixup: float = constrained_field(0.0, ge=0, le=0.5)
    flip: bool = False

    def scale_limits(self, strength: float) -> Self:
        """Return a copy with every numeric limit multiplied by `strength`."""
        return replace(
            self,
            rotate=self.rotate * strength,
            scale=self.scale * strength,
            shift=self.shift * strength,
            elastic=self.elastic * strength,
            crop=self.crop * strength,
            mixup=self.mixup * strength,
        )

    def to_dict(self) -> dict[str, float | bool]:
        """Return the values under the keys that they have in the soft-label store."""
        return {
            "rotate": self.rotate,
            "scale": self.scale,
            "shift": self.shift,
            "elastic": self.elastic,
            "crop": self.crop,
            "mixup": self.mixup,
            "flip": self.flip,
        }


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(BaseConfig):
    """An architecture and its training hyperparameters.

    Attributes:
        size: The model's input size, if it differs from `data.size`.
        seeds: One model is trained for each seed.
        weights: For timm, the initial weights: `hub`, `none` or a safetensors file.
        pin: For timm, `NAME@[REVISION:]SHA-256`: the commit on the Hugging Face Hub, and the
            checksum of the weights file.
        frozen: For timm, the last layer that is frozen, or `all`.
        cut: For timm, the layer after which the network is truncated.
        taps: With `frozen: all`, the blocks whose features are the input of the head.
    """

    architecture: str = constrained_field("cnn", pattern=_ARCHITECTURE_PATTERN)
    size: int | tuple[int, int] | None = None
    widths: tuple[int, ...] = (16, 32, 32)
    strides: tuple[int, ...] = ()
    dropout: float = constrained_field(0.0, ge=0, lt=1)
    epochs: int = constrained_field(12, gt=0)
    batch_size: int = constrained_field(512, ge=2)
    learning_rate: float = constrained_field(0.04, gt=0)
    weight_decay: float = constrained_field(0.03, ge=0)
    label_smoothing: float = constrained_field(0.0, ge=0, lt=1)
    seeds: tuple[int, ...] = constrained_field((0,), min_length=1)

    weights: str = constrained_field("hub", pattern=_WEIGHTS_PATTERN)
    pin: str | None = constrained_field(None, pattern=_PIN_PATTERN)
    frozen: str | None = None
    cut: str | None = None
    taps: tuple[int, ...] = ()

    @property
    def timm_name(self) -> str | None:
        """The model's name in timm, or None if the architecture is not from timm."""
        return parse_timm_name(self.architecture)

    @property
    def is_pinned(self) -> bool:
        """False if the weights come from the Hub and `pin` is unset or names another model."""
        if not self.timm_name or self.weights != "hub":
            return True
        pinned_name = (self.pin or "").rpartition("@")[0]
        return pinned_name == self.timm_name

    def __post_init__(self) -> None:
        check_image_size(self.size)
        self._check_timm_options()
        _check_positive("widths", self.widths)
        _check_positive("strides", self.strides)
        if not all(0 <= seed <= _MAX_SEED for seed in self.seeds):
            raise InvalidFieldError("seeds", f"every seed must be from 0 to {_MAX_SEED}")
        _check_distinct("seeds", self.seeds)
        if self.strides and self.architecture == "cnn" and len(self.strides) != len(self.widths):
            raise ValueError(
                f"strides has {len(self.strides)} values and widths has {len(self.widths)}. Give "
                "one stride for each width, or set strides to [] for a stride of 2 in every layer"
            )

    def _check_timm_options(self) -> None:
        if not self.timm_name:
            for key, unset_value in (("frozen", "null"), ("cut", "null"), ("taps", "[]")):
                if getattr(self, key):
                    raise InvalidFieldError(
                        key, f"this applies only to timm architectures. Set it to {unset_value}"
                    )
        if self.frozen and self.weights == "none":
            raise InvalidFieldError(
                "frozen", "with weights: none, frozen layers would stay random. Set it to null"
            )
        if self.taps and self.frozen != "all":
            raise InvalidFieldError("taps", "this needs frozen: all. Set that, or set taps to []")


@dataclass(frozen=True, kw_only=True)
class OnnxConfig(BaseConfig):
    """A trained teacher in an ONNX file. Its input is `(pixel / divide - mean) / std`.

    Attributes:
        classes: The class of each output, in order.
        min_accuracy: A lower validation accuracy is taken to mean that these options are wrong.
    """

    file: str = constrained_field(MISSING, pattern=_ONNX_FILE_PATTERN)
    layout: Literal["NCHW", "NHWC", "flat"]
    divide: float = constrained_field(255.0, gt=0)
    mean: tuple[float, ...] = constrained_field((0.0,), min_length=1)
    std: tuple[float, ...] = constrained_field((1.0,), min_length=1)
    channels: Literal["RGB", "BGR"] = "RGB"
    output: Literal["logits", "probabilities"] = "logits"
    classes: tuple[str | int, ...]
    min_accuracy: float = constrained_field(0.7, ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(TrainingConfig):
    """The `teacher` section.

    Attributes:
        views: With `frozen: all`, the number of augmented views of each image.
        onnx: A trained model to import instead of training one.
    """

    augment: AugmentationConfig = AugmentationConfig()
    views: int = constrained_field(16, ge=0, le=1000)
    onnx: OnnxConfig | None = None


@dataclass(frozen=True, kw_only=True)
class SoftLabelsConfig(BaseConfig):
    """The `soft_labels` section.

    Attributes:
        views: The number of augmented views of each image that the teacher labels.
        features: The number of principal components of the teacher's features that are stored.
        temperatures: One NPZ file of probabilities is exported for each temperature.
    """

    views: int = constrained_field(16, ge=0, le=1000)
    augment: AugmentationConfig = AugmentationConfig()
    features: int = constrained_field(32, ge=0, le=4096)
    seed: int = constrained_field(0, ge=0)
    temperatures: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        _check_positive("temperatures", self.temperatures)
        _check_distinct("temperatures", self.temperatures)


@dataclass(frozen=True, kw_only=True)
class StudentConfig(TrainingConfig):
    """An entry of the `students` section.

    Attributes:
        hard_weight: The weight of the cross-entropy with the true labels.
        feature_weight: The weight of the loss on the teacher's features.
        control_learning_rate: The control's learning rate, if it differs from `learning_rate`.
        augment: Augmentation to use instead of the views in the soft-label store.
        view_strength: Only stored views of at most this augmentation strength are used.
        omit_classes: Classes whose images are excluded from training.
    """

    loss: Literal["kl", "dkd", "dist", "standardised"] = "kl"
    temperature: float = constrained_field(2.0, gt=0)
    hard_weight: float = constrained_field(0.1, ge=0)
    feature_weight: float = constrained_field(0.0, ge=0)
    control_learning_rate: float | None = constrained_field(None, gt=0)
    augment: AugmentationConfig | None = None
    view_strength: float = constrained_field(1.0, ge=0, le=1)
    omit_classes: tuple[str | int, ...] = ()


def _check_positive(key: str, values: tuple[float, ...]) -> None:
    if any(value <= 0 for value in values):
        raise InvalidFieldError(key, "every value must be greater than 0")


def _check_distinct(key: str, values: tuple[float, ...]) -> None:
    if len(set(values)) < len(values):
        raise InvalidFieldError(key, "a value is repeated. List each once")
