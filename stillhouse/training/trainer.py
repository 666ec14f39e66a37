"""The one training loop, for teachers, students, controls and sweep trials."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stillhouse.artifacts.prepared import PreparedDataset
from stillhouse.models.devices import DeviceContext
from stillhouse.models.feature_cache import FeatureCache
from stillhouse.models.features import find_last_linear
from stillhouse.models.frozen_encoder import EncodeFn, build_frozen_encoder
from stillhouse.models.inference import run_inference
from stillhouse.models.spec import ModelSpec
from stillhouse.training.batches import Batch, BatchLoader
from stillhouse.training.checkpoints import Checkpoint
from stillhouse.training.image_source import iter_unaugmented
from stillhouse.training.muon import StackedMuon
from stillhouse.training.objective import (
    DistillationLoss,
    FeatureLoss,
    MemberConfig,
    stack_hyperparameter,
)
from stillhouse.training.stacked_model import StackedModel
from stillhouse.utils.errors import StillhouseError
from stillhouse.utils.progress import ProgressCallback, track_progress

EVAL_INTERVAL_COUNT = 10  # each ends with a learning-curve point, and a checkpoint if one is due
WARMUP_FRACTION = 0.05
MAX_VALIDATION_BYTES = 2**24  # of the validation pixels that the learning curve uses


@dataclass(frozen=True, eq=False)
class TrainingResult:
    model: StackedModel
    losses: np.ndarray  # K×intervals: the mean training loss; not finite after divergence
    validation_error_rates: np.ndarray  # K×intervals; zero without a validation dataset


class Trainer:
    """A stacked model with its losses and its optimizer."""

    def __init__(
        self,
        model: StackedModel,
        members: Sequence[MemberConfig],
        step_count: int,
        teacher_feature_count: int = 0,
    ) -> None:
        """A `teacher_feature_count` of 0 disables the feature loss."""
        device = model.device_context.device
        self._model = model
        self._distillation_loss = DistillationLoss(members, device)
        self._feature_loss = None
        projection_parameters = []
        if teacher_feature_count:
            self._feature_loss = _build_feature_loss(model, members, teacher_feature_count)
            projection_parameters = self._feature_loss.parameters

        trainable = {name: p for name, p in model.parameters.items() if p.requires_grad}
        muon_names = [name for name in model.hidden_weight_names if name in trainable]
        muon_parameters = [trainable.pop(name) for name in muon_names]
        adam_parameters = [*trainable.values(), *projection_parameters]
        self._optimizer = StackedMuon(
            muon_parameters,
            adam_parameters,
            stack_hyperparameter((member.learning_rate for member in members), device),
            stack_hyperparameter((member.weight_decay for member in members), device),
            model.device_context,
            step_count,
        )
        # Checkpoints store these tensors by position.
        self.state = [*model.state.values(), *projection_parameters, *self._optimizer.state]

    def step(self, batch: Batch, step_number: int, lr_multiplier: float) -> Tensor:
        """Take one optimizer step, and return the K losses before it. `step_number` starts at 1.

        No value is read back to the host, so a step never synchronizes with a GPU.
        """
        logits, features = self._model.forward_with_features(
            batch.inputs, return_features=self._feature_loss is not None
        )
        losses = self._distillation_loss(logits, batch.targets, batch.teacher_logits)
        if self._feature_loss is not None:
            assert features is not None and batch.teacher_features is not None
            losses = losses + self._feature_loss(features, batch.teacher_features)
        self._optimizer.step(losses.sum(), step_number, lr_multiplier)
        return losses.detach()


def train_models(
    model_spec: ModelSpec,
    members: Sequence[MemberConfig],
    loader: BatchLoader,
    device_context: DeviceContext,
    *,
    weights_path: Path | None = None,
    feature_cache: FeatureCache | None = None,
    name: str | None = None,
    validation_dataset: PreparedDataset | None = None,
    checkpoint: Checkpoint | None = None,
    allow_divergence: bool = False,
    on_progress: ProgressCallback | None = None,
) -> TrainingResult:
    """Train one network for each of `members`, all on the batches of `loader`.

    Args:
        weights_path: Pretrained weights to start from.
        name: Names the run in the progress bar, the checkpoint and errors. None shows no bar.
        validation_dataset: Its validation split gives the learning curves.
        allow_divergence: Return non-finite losses in place of an error.
        on_progress: Replaces the progress bar. It receives the number of completed steps.

    Raises:
        StillhouseError: If a loss is not finite and `allow_divergence` is false.
    """
    step_count = loader.schedule.step_count
    seeds = [member.seed for member in members]
    model = StackedModel(model_spec, seeds, device_context, weights_path)
    encode = None
    if model.stem is not None:
        encode = build_frozen_encoder(model_spec, model.stem, device_context, feature_cache)
    trainer = Trainer(model, members, step_count, loader.teacher_feature_count)
    validator = None
    if validation_dataset is not None:
        validator = _Validator(model, validation_dataset, encode)

    interval_count = min(EVAL_INTERVAL_COUNT, step_count)
    step_boundaries = np.linspace(0, step_count, interval_count + 1, dtype=int).tolist()
    losses = torch.zeros(len(members), interval_count, device=device_context.device)
    error_rates = torch.zeros_like(losses)
    state = [*trainer.state, losses, error_rates]
    first_interval = checkpoint.restore(str(name), state) if checkpoint else 0
    start_step = step_boundaries[first_interval]
    batches = loader.iter_batches(device_context, model_spec.input_shape, encode, start_step)

    with _open_progress(name, step_count, on_progress) as report_progress:
        for interval_index in range(first_interval, interval_count):
            start, stop = step_boundaries[interval_index : interval_index + 2]
            # Seeding each interval gives the same dropout masks after a resume.
            torch.manual_seed(loader.seed * EVAL_INTERVAL_COUNT + interval_index)
            for step, batch in enumerate(islice(batches, stop - start), start):
                lr_multiplier = compute_lr_multiplier((step + 0.5) / step_count)
                step_losses = trainer.step(batch, step + 1, lr_multiplier)
                losses[:, interval_index].add_(step_losses, alpha=1 / (stop - start))
                report_progress(step + 1)

            if not allow_divergence and not losses.isfinite().all():
                raise StillhouseError(
                    f"{name}: training diverged (the loss is NaN or infinite) by step {stop} of "
                    f"{step_count}. Lower its learning_rate in params.yaml.",
                    reason="training_diverged",
                )
            if not losses[:, interval_index].isfinite().any():  # every member has diverged
                break
            if validator:
                error_rates[:, interval_index] = validator.compute_error_rates()
            if checkpoint:
                checkpoint.save(str(name), state, interval_index + 1)
    return TrainingResult(model, losses.cpu().numpy(), error_rates.cpu().numpy())


def compute_lr_multiplier(progress: float) -> float:
    """Return the learning-rate multiplier for linear warmup followed by linear decay.

    Args:
        progress: Fraction of the training steps completed, in [0, 1].
    """
    warmup = progress / WARMUP_FRACTION
    decay = (1 - progress) / (1 - WARMUP_FRACTION)
    return min(warmup, decay)


def _build_feature_loss(
    model: StackedModel, members: Sequence[MemberConfig], teacher_feature_count: int
) -> FeatureLoss:
    last_linear = find_last_linear(model.template)
    if last_linear is None:
        raise StillhouseError(
            f"params.yaml: architecture {model.model_spec.architecture} has no nn.Linear layer "
            "whose input can be matched to the teacher's features. Set its feature_weight to 0.",
            reason="no_feature_layer",
        )
    device = model.device_context.device
    return FeatureLoss(members, last_linear.in_features, teacher_feature_count, device)


def _open_progress(
    name: str | None, step_count: int, on_progress: ProgressCallback | None
) -> AbstractContextManager[ProgressCallback]:
    if on_progress:
        return nullcontext(on_progress)
    if name:
        return track_progress(name, step_count)
    return nullcontext(lambda completed: None)


class _Validator:
    """Measures the learning curve on at most about `MAX_VALIDATION_BYTES` of validation images."""

    def __init__(
        self, model: StackedModel, dataset: PreparedDataset, encode: EncodeFn | None
    ) -> None:
        self._model = model
        input_shape = model.model_spec.input_shape
        indices = dataset.get_indices("validation")
        stride = math.ceil(len(indices) * math.prod(input_shape) / MAX_VALIDATION_BYTES)
        chunks = iter_unaugmented(
            dataset.samples.images, indices[::stride], input_shape, model.device_context
        )
        self._inputs = torch.cat([encode(chunk) if encode else chunk for chunk in chunks])
        self._labels = torch.tensor(dataset.get_labels("validation")[::stride])

    def compute_error_rates(self) -> Tensor:
        """Return the fraction of the images that each of the K members misclassifies."""
        model = self._model
        model.template.eval()
        predictions = run_inference(
            lambda batch: model(batch).argmax(1).T,  # B×K
            self._inputs,
            model.device_context,
            thread_safe=model.model_spec.is_built_in,
            image_shape=model.model_spec.input_shape,
        )
        model.template.train()
        return (predictions != self._labels[:, None]).float().mean(0)
