"""Shuffled training batches of views, with the matching labels and teacher outputs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from stillhouse.models.devices import DeviceContext
from stillhouse.models.frozen_encoder import EncodeFn
from stillhouse.training.augmentation import AugmentationParams
from stillhouse.training.image_source import ImageSource

MIN_EPOCH_IMAGES = 8192  # an epoch makes several passes over a smaller dataset
MIN_STEPS_PER_EPOCH = 64  # the batch size is reduced to reach it
VIEW_CACHE_BYTES = 1_200_000_000  # views beyond this are rendered again on each pass


class Batch(NamedTuple):
    inputs: Tensor  # uint8 images B×H×W×C, or the frozen layers' output for them
    targets: Tensor  # float32 1×classes×B; all zero for an unlabelled image
    teacher_logits: Tensor | None = None  # float32 1×classes×B
    teacher_features: Tensor | None = None  # float32 1×features×B


class OutputsByView(Protocol):
    """Maps a view index, from 0, to the teacher's N×classes logits or N×features features."""

    def __getitem__(self, view_index: int, /) -> np.ndarray: ...


def count_passes_per_epoch(image_count: int) -> int:
    return math.ceil(MIN_EPOCH_IMAGES / image_count)


def oversample_rare_classes(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Repeat `indices` into `labels` until each class has about half the mean class size."""
    _, class_indices, counts = np.unique(labels[indices], return_inverse=True, return_counts=True)
    repeats_by_class = np.maximum(1, np.rint(counts.mean() / 2 / counts)).astype(int)
    return indices.repeat(repeats_by_class[class_indices])


@dataclass(frozen=True)
class StepSchedule:
    step_count: int
    batch_size: int

    @classmethod
    def from_epochs(cls, epochs: int, batch_size: int, image_count: int) -> Self:
        """Apply `MIN_EPOCH_IMAGES` and `MIN_STEPS_PER_EPOCH` to the configured values."""
        images_per_epoch = image_count * count_passes_per_epoch(image_count)
        batch_size = min(batch_size, images_per_epoch // MIN_STEPS_PER_EPOCH, image_count)
        return cls(epochs * (images_per_epoch // batch_size), batch_size)

    def count_steps_per_pass(self, image_count: int) -> int:
        return max(1, image_count // self.batch_size)

    def count_passes(self, image_count: int) -> int:
        return math.ceil(self.step_count / self.count_steps_per_pass(image_count))


@dataclass(frozen=True, eq=False)
class BatchLoader:
    """Makes shuffled passes over N images, one view a pass, cycling from strong to mild views.

    Attributes:
        images: All stored images, uint8, in memory or on disk.
        indices: The N rows of `images` that all other attributes describe.
        labels: int64, N. Negative for an unlabelled image.
        max_view_index: The strongest view to use. 0 disables augmentation.
        sample_indices: The indices, from 0 to N, that one pass visits. Those of a rare class are
            repeated.
        teacher_outputs: Empty, the teacher's logits, or its logits and its features.
    """

    images: Any
    indices: np.ndarray
    labels: np.ndarray
    class_count: int
    augmentation: AugmentationParams
    max_view_index: int
    schedule: StepSchedule
    seed: int
    sample_indices: np.ndarray
    teacher_outputs: Sequence[OutputsByView] = ()

    @property
    def teacher_feature_count(self) -> int:
        """The width of `Batch.teacher_features`, or 0 if the batches have none."""
        if len(self.teacher_outputs) < 2:
            return 0
        return self.teacher_outputs[1][0].shape[1]

    def iter_batches(
        self,
        device_context: DeviceContext,
        input_shape: tuple[int, ...],
        encode: EncodeFn | None = None,
        start_step: int = 0,
    ) -> Iterator[Batch]:
        """Yield the batches from `start_step` on. A step's batch does not depend on `start_step`.

        Args:
            input_shape: The model's (height, width, ...).
            encode: The model's frozen layers, which are applied to the images.
        """
        renderer = _ViewRenderer(self, device_context, input_shape, encode)
        batch_size = self.schedule.batch_size
        steps_per_pass = self.schedule.count_steps_per_pass(len(self.sample_indices))
        pass_count = self.schedule.count_passes(len(self.sample_indices))

        view_bytes = renderer.measure_view_bytes()
        view_fits_in_memory = view_bytes <= VIEW_CACHE_BYTES // 2
        cache_bytes = min(pass_count * view_bytes, VIEW_CACHE_BYTES)
        has_device_memory = device_context.has_free_memory(cache_bytes // 2)
        cache_device = device_context.device if has_device_memory else torch.device("cpu")
        # Rendering a view costs more than a small student's pass over it.
        view_cache: dict[int, list[Tensor]] = {}

        for step in range(start_step, self.schedule.step_count):
            pass_index, batch_index = divmod(step, steps_per_pass)
            if batch_index == 0 or step == start_step:
                rng = np.random.default_rng([self.seed, pass_index])
                shuffled = rng.permutation(self.sample_indices)
                batch_indices = np.resize(shuffled, (steps_per_pass, batch_size))
                remaining_passes = pass_count - pass_index
                view_index = self._select_view(remaining_passes, pass_count)
                view: list[Tensor] = []  # frees the previous view before the next is rendered
                if view_fits_in_memory:
                    if view_index in view_cache:
                        view = view_cache[view_index]
                    else:
                        view = renderer.render_all(view_index, cache_device)
                    device_indices = torch.from_numpy(batch_indices).to(cache_device)
                    is_used_again = remaining_passes > self.max_view_index
                    if is_used_again and (len(view_cache) + 1) * view_bytes <= VIEW_CACHE_BYTES:
                        view_cache[view_index] = view

            if view_fits_in_memory:
                fields = [field.index_select(0, device_indices[batch_index]) for field in view]
            else:
                fields = renderer.render(view_index, batch_indices[batch_index])
            inputs, *outputs = map(device_context.to_device, fields)
            # The targets and the teacher's outputs go from B×columns to 1×columns×B.
            yield Batch(inputs, *(output.T.contiguous().float()[None] for output in outputs))

    def _select_view(self, remaining_passes: int, pass_count: int) -> int:
        """Return a pass's view index. The last pass (`remaining_passes` 1) gets a mild view."""
        if self.max_view_index == 0:
            return 0
        if pass_count <= self.max_view_index:
            return math.ceil(self.max_view_index * remaining_passes / pass_count)
        return 1 + (remaining_passes - 1) % self.max_view_index


class _ViewRenderer:
    """Computes the fields of `Batch` in order, each with the images along its first dimension."""

    def __init__(
        self,
        loader: BatchLoader,
        device_context: DeviceContext,
        input_shape: tuple[int, ...],
        encode: EncodeFn | None,
    ) -> None:
        self._loader = loader
        self._encode = encode
        self._labels = _OneHotLabels(loader.labels, loader.class_count)
        self._source = ImageSource(
            loader.images, loader.indices, input_shape, device_context, loader.augmentation
        )

    def render(self, view_index: int, indices: np.ndarray) -> list[Tensor]:
        inputs = self._source.render(view_index, indices)
        if self._encode:
            inputs = self._encode(inputs)
        cpu = DeviceContext(self._labels.device)
        targets = self._loader.augmentation.apply_mixup(view_index, self._labels, indices, cpu)
        teacher_outputs = [
            torch.from_numpy(outputs[view_index][indices])
            for outputs in self._loader.teacher_outputs
        ]
        return [inputs, targets, *teacher_outputs]

    def render_all(self, view_index: int, device: torch.device) -> list[Tensor]:
        chunks = (self.render(view_index, indices) for indices in self._source.split_indices())
        return _concatenate_chunks(chunks, len(self._source), device)

    def measure_view_bytes(self) -> int:
        """Return the size of the result of `render_all`."""
        first_image = self.render(0, np.arange(1))
        return len(self._source) * sum(field.nbytes for field in first_image)


class _OneHotLabels:
    """A `TensorLike` that encodes labels on demand: the full matrix could take gigabytes."""

    device = torch.device("cpu")

    def __init__(self, labels: np.ndarray, class_count: int) -> None:
        self._labels = labels
        self.shape = (len(labels), class_count)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, indices: Any) -> Tensor:
        return torch.from_numpy(self._labels[indices, None] == np.arange(self.shape[1]))


def _concatenate_chunks(
    chunks: Iterable[list[Tensor]], row_count: int, device: torch.device
) -> list[Tensor]:
    """Concatenate each field across `chunks`. Unlike torch.cat, it does not hold the data twice."""
    fields: list[Tensor] = []
    start = 0
    for chunk in chunks:
        if not fields:
            fields = [part.new_empty((row_count, *part.shape[1:]), device=device) for part in chunk]
        stop = start + len(chunk[0])
        for field, part in zip(fields, chunk, strict=True):
            field[start:stop] = part
        start = stop
    return fields
