"""The hyperparameters and the training objective of each member of a stacked model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from stillhouse.training.losses import LOSSES, compute_cross_entropy


@dataclass(frozen=True, kw_only=True)
class MemberConfig:
    """The hyperparameters that may differ between networks that train on shared batches."""

    seed: int
    learning_rate: float
    weight_decay: float
    loss: str | None = None  # a key of LOSSES, or None to train on hard labels only
    temperature: float = 1.0
    hard_weight: float = 1.0
    label_smoothing: float = 0.0
    feature_weight: float = 0.0


def stack_hyperparameter(values: Iterable[float], device: torch.device) -> Tensor:
    """Return one value for each member as a K×1×1 float tensor."""
    return torch.tensor([float(value) for value in values], device=device).view(-1, 1, 1)


class DistillationLoss:
    """Each member's weighted hard-label loss, plus its distillation loss if it has one."""

    def __init__(self, members: Sequence[MemberConfig], device: torch.device) -> None:
        smoothing = stack_hyperparameter((member.label_smoothing for member in members), device)
        hard_weight = stack_hyperparameter((member.hard_weight for member in members), device)
        self._target_weight = hard_weight * (1 - smoothing)
        self._uniform_weight = hard_weight * smoothing

        # Consecutive members with the same loss form a group, which takes one call.
        self._groups: list[tuple[str | None, Tensor]] = []
        self._group_sizes: list[int] = []
        for loss_name, group in groupby(members, lambda member: member.loss):
            temperatures = stack_hyperparameter((member.temperature for member in group), device)
            self._groups.append((loss_name, temperatures))
            self._group_sizes.append(len(temperatures))

    def __call__(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor | None) -> Tensor:
        """Return K losses. `logits` is K×classes×B; the other two are 1×classes×B."""
        # The mean, in place of 1 / classes, keeps an unlabelled image's targets at zero.
        uniform_targets = targets.mean(1, keepdim=True)
        weighted_targets = self._target_weight * targets + self._uniform_weight * uniform_targets
        hard_losses = compute_cross_entropy(logits, weighted_targets)
        if teacher_logits is None:
            return hard_losses

        soft_losses = []
        grouped_logits = logits.split(self._group_sizes)
        for (loss_name, temperatures), group in zip(self._groups, grouped_logits, strict=True):
            if loss_name:
                soft_losses.append(LOSSES[loss_name](group, teacher_logits, targets, temperatures))
            else:
                soft_losses.append(group.new_zeros(len(group)))
        return hard_losses + torch.cat(soft_losses)


class FeatureLoss:
    """The mean squared error of a linear projection from each member's features to the teacher's.

    The projection is trained together with the member and then discarded.
    """

    def __init__(
        self,
        members: Sequence[MemberConfig],
        student_feature_count: int,
        teacher_feature_count: int,
        device: torch.device,
    ) -> None:
        loss_weights = stack_hyperparameter((member.feature_weight for member in members), device)
        self._loss_weights = loss_weights.flatten()
        shape = (len(members), teacher_feature_count)
        self._weight = torch.zeros(*shape, student_feature_count, device=device, requires_grad=True)
        self._bias = torch.zeros(*shape, 1, device=device, requires_grad=True)
        self.parameters = [self._weight, self._bias]

    def __call__(self, student_features: Tensor, teacher_features: Tensor) -> Tensor:
        """Return K losses, from features of shape (K or 1)×features×B and 1×features×B."""
        student_features = student_features.float().expand(len(self._weight), -1, -1)
        projected = torch.baddbmm(self._bias, self._weight, student_features)
        return (projected - teacher_features).square().mean((1, 2)) * self._loss_weights
