"""Distillation losses, as pure functions of tensors.

Every function in `LOSSES` takes:
    student_logits: K×classes×B, for K students.
    teacher_logits: 1×classes×B.
    targets: 1×classes×B. The label probabilities, all zero for an unlabelled image.
    temperature: K×1×1.

It returns K batch means, scaled by T² so that the gradient's magnitude does not depend on T.
"""

from collections.abc import Callable

import torch
from torch import Tensor

LossFn = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

CLASS_DIM = 1
BATCH_DIM = 2
DKD_NON_TARGET_WEIGHT = 2
_MASKED_LOG_PROBABILITY = -1e4  # finite, because -inf would give NaN in the KL divergence


def compute_cross_entropy(student_logits: Tensor, targets: Tensor) -> Tensor:
    """Return K batch means of the cross-entropy. An unlabelled image contributes 0."""
    return -(targets * student_logits.log_softmax(CLASS_DIM)).sum(CLASS_DIM).mean(1)


def compute_kl_loss(
    student_logits: Tensor, teacher_logits: Tensor, targets: Tensor, temperature: Tensor
) -> Tensor:
    """KL divergence of the softened probabilities (Hinton, Vinyals and Dean, 2015)."""
    teacher_log_probs = (teacher_logits / temperature).log_softmax(CLASS_DIM)
    student_log_probs = (student_logits / temperature).log_softmax(CLASS_DIM)
    divergence = _compute_kl_divergence(teacher_log_probs, student_log_probs)
    return divergence * temperature.flatten() ** 2


def compute_standardized_kl_loss(
    student_logits: Tensor, teacher_logits: Tensor, targets: Tensor, temperature: Tensor
) -> Tensor:
    """The KL loss on logits that are z-scored for each image (Sun et al., 2024)."""
    student_scores = _standardize(student_logits, CLASS_DIM)
    teacher_scores = _standardize(teacher_logits, CLASS_DIM)
    return compute_kl_loss(student_scores, teacher_scores, targets, temperature)


def compute_dkd_loss(
    student_logits: Tensor, teacher_logits: Tensor, targets: Tensor, temperature: Tensor
) -> Tensor:
    """Decoupled knowledge distillation (Zhao et al., 2022).

    The sum of the binary KL divergence (target class against the rest) and the weighted KL
    divergence among the non-target classes. An unlabelled image's target class is the teacher's
    prediction.
    """
    # Mixup with a labelled image gives an unlabelled one a label mass of at most 0.5.
    is_labelled = targets.sum(CLASS_DIM, keepdim=True) > 0.5
    target_class = torch.where(is_labelled, targets, teacher_logits).argmax(CLASS_DIM, keepdim=True)
    class_indices = torch.arange(teacher_logits.shape[CLASS_DIM], device=teacher_logits.device)
    is_target = class_indices[:, None] == target_class

    teacher_binary, teacher_non_target = _decouple(teacher_logits / temperature, is_target)
    student_binary, student_non_target = _decouple(student_logits / temperature, is_target)
    binary_divergence = _compute_kl_divergence(teacher_binary, student_binary)
    non_target_divergence = _compute_kl_divergence(teacher_non_target, student_non_target)
    divergence = binary_divergence + DKD_NON_TARGET_WEIGHT * non_target_divergence
    return divergence * temperature.flatten() ** 2


def compute_dist_loss(
    student_logits: Tensor, teacher_logits: Tensor, targets: Tensor, temperature: Tensor
) -> Tensor:
    """Pearson distance of the probabilities across classes and images (Huang et al., 2022)."""
    teacher_probs = (teacher_logits / temperature).softmax(CLASS_DIM)
    student_probs = (student_logits / temperature).softmax(CLASS_DIM)
    inter_class = _compute_mean_correlation(teacher_probs, student_probs, CLASS_DIM)
    intra_class = _compute_mean_correlation(teacher_probs, student_probs, BATCH_DIM)
    return (2 - inter_class - intra_class) * temperature.flatten() ** 2


def _decouple(logits: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of (target, rest), and those among the non-target classes."""
    log_probs = logits.log_softmax(CLASS_DIM)
    non_target_log_probs = log_probs.masked_fill(is_target, _MASKED_LOG_PROBABILITY)
    rest_log_prob = non_target_log_probs.logsumexp(CLASS_DIM, keepdim=True)
    target_log_prob = (log_probs * is_target).sum(CLASS_DIM, keepdim=True)
    binary_log_probs = torch.cat([target_log_prob, rest_log_prob], CLASS_DIM)
    return binary_log_probs, non_target_log_probs - rest_log_prob


def _compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(CLASS_DIM).mean(1)


def _compute_mean_correlation(first: Tensor, second: Tensor, dim: int) -> Tensor:
    products = _standardize(first, dim) * _standardize(second, dim)
    return products.mean((CLASS_DIM, BATCH_DIM))


def _standardize(values: Tensor, dim: int) -> Tensor:
    centered = values - values.mean(dim, keepdim=True)
    variance = centered.square().mean(dim, keepdim=True)
    return centered * (variance + 1e-12).rsqrt()


# The keys are the values of a student's `loss` in params.yaml.
LOSSES: dict[str, LossFn] = {
    "kl": compute_kl_loss,
    "standardised": compute_standardized_kl_loss,
    "dkd": compute_dkd_loss,
    "dist": compute_dist_loss,
}
