"""Compares each loss with its paper's formula, computed with scipy."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy, pearsonr, zscore
from torch.nn.functional import cross_entropy

from stillhouse.training.losses import LOSSES
from stillhouse.training.objective import DistillationLoss, MemberConfig

STUDENT_LOGITS, TEACHER_LOGITS = np.random.default_rng(0).normal(0, 3, (2, 7, 5))  # images×classes
LABELS = np.array([0, 1, 2, 3, 4, 0, 1])
TARGETS = np.eye(5)[LABELS]


def to_batch(array):
    """Convert images×classes to the losses' layout, 1×classes×images."""
    return torch.tensor(array.T[None])


def compute_loss(name, temperature, student_logits=STUDENT_LOGITS, targets=TARGETS):
    batches = map(to_batch, (student_logits, TEACHER_LOGITS, targets))
    return LOSSES[name](*batches, torch.tensor([[[temperature]]])).item()


def compute_reference_kl(temperature, student_logits=STUDENT_LOGITS, teacher_logits=TEACHER_LOGITS):
    teacher_probs = softmax(teacher_logits / temperature, 1)
    student_probs = softmax(student_logits / temperature, 1)
    return temperature**2 * entropy(teacher_probs, student_probs, axis=1).mean()


def compute_reference_dkd(temperature, labels=LABELS):
    teacher_probs = softmax(TEACHER_LOGITS / temperature, 1)
    student_probs = softmax(STUDENT_LOGITS / temperature, 1)
    terms = []
    for p, q, label in zip(teacher_probs, student_probs, labels, strict=True):
        binary_divergence = entropy([p[label], 1 - p[label]], [q[label], 1 - q[label]])
        non_target_divergence = entropy(np.delete(p, label), np.delete(q, label))
        terms.append(binary_divergence + 2 * non_target_divergence)
    return temperature**2 * np.mean(terms)


def compute_reference_dist(temperature):
    teacher_probs = softmax(TEACHER_LOGITS / temperature, 1)
    student_probs = softmax(STUDENT_LOGITS / temperature, 1)
    correlations = [pearsonr(teacher_probs, student_probs, axis=axis).statistic for axis in (0, 1)]
    return temperature**2 * sum(1 - correlation.mean() for correlation in correlations)


def compute_reference_standardized_kl(temperature):
    return compute_reference_kl(temperature, zscore(STUDENT_LOGITS, 1), zscore(TEACHER_LOGITS, 1))


def compute_reference_cross_entropy(label_smoothing):
    logits = torch.tensor(STUDENT_LOGITS)
    return cross_entropy(logits, torch.tensor(LABELS), label_smoothing=label_smoothing).item()


REFERENCE_LOSSES = {
    "kl": compute_reference_kl,
    "dkd": compute_reference_dkd,
    "dist": compute_reference_dist,
    "standardised": compute_reference_standardized_kl,
}


@pytest.mark.parametrize("temperature", [1.0, 4.0])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_matches_the_reference_formula(name, temperature):
    loss = compute_loss(name, temperature)

    assert loss == pytest.approx(REFERENCE_LOSSES[name](temperature), rel=1e-6)


def test_dkd_uses_the_teacher_prediction_for_unlabelled_images():
    loss = compute_loss("dkd", 2.0, targets=np.zeros_like(TARGETS))

    assert loss == pytest.approx(compute_reference_dkd(2.0, TEACHER_LOGITS.argmax(1)))


@pytest.mark.parametrize("name", LOSSES)
def test_loss_is_zero_when_the_student_equals_the_teacher(name):
    loss = compute_loss(name, 2.0, student_logits=TEACHER_LOGITS)

    assert loss == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("scale", [0, 1000])
def test_gradient_is_finite_for_constant_and_extreme_logits(name, scale):
    student_logits = to_batch(STUDENT_LOGITS * scale).float().requires_grad_()
    teacher_logits = to_batch(TEACHER_LOGITS * scale).float()
    targets = to_batch(TARGETS).float()

    LOSSES[name](student_logits, teacher_logits, targets, torch.ones(1, 1, 1)).backward()

    assert student_logits.grad.isfinite().all()


def test_each_member_has_its_own_soft_and_hard_loss_settings():
    shared = {"seed": 0, "learning_rate": 1, "weight_decay": 0}
    members = [
        MemberConfig(loss="kl", temperature=4, hard_weight=0, **shared),
        MemberConfig(loss="kl", temperature=2, hard_weight=0.5, **shared),
        MemberConfig(label_smoothing=0.1, **shared),
    ]
    loss_fn = DistillationLoss(members, torch.device("cpu"))
    logits = to_batch(STUDENT_LOGITS).expand(3, -1, -1)

    losses = loss_fn(logits, to_batch(TARGETS), to_batch(TEACHER_LOGITS))

    expected = [
        compute_reference_kl(4),
        compute_reference_kl(2) + 0.5 * compute_reference_cross_entropy(0),
        compute_reference_cross_entropy(0.1),
    ]
    assert losses.tolist() == pytest.approx(expected, rel=1e-6)
