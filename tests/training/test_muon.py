import pytest
import torch

from stillhouse.training.muon import NEWTON_SCHULZ_ITERATIONS, compute_momentum, orthogonalize


def orthogonalize_with_svd(matrices):
    """Apply the Newton-Schulz polynomial directly to the singular values."""
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / (values**4).sum(1, keepdim=True) ** 0.25
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values[:, None] @ right


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("shape", [(30, 784), (100, 800), (30, 30), (32, 25)])
@pytest.mark.parametrize("spectrum_decay", [0, 1, 2])
def test_orthogonalize_matches_the_svd_reference(shape, spectrum_decay, dtype, tolerance):
    noise = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    ranks = 1 + torch.arange(min(shape))
    matrices = (left / ranks**spectrum_decay @ right).to(dtype)
    expected = orthogonalize_with_svd(matrices)

    (actual,) = orthogonalize([matrices])

    assert (actual - expected).norm() < tolerance * expected.norm()


def test_zero_gradient_gives_a_zero_update():
    (update,) = orthogonalize([torch.zeros(2, 4, 9)])

    assert not update.any()


def test_batches_in_one_call_do_not_affect_each_other():
    torch.manual_seed(0)
    shapes = [(2, 8, 50), (3, 12, 20), (1, 30, 8), (4, 8, 8)]
    batches = [torch.randn(shape) * 10**exponent for exponent, shape in enumerate(shapes)]

    joint_results = orthogonalize(batches)
    separate_results = [orthogonalize([batch])[0] for batch in batches]

    torch.testing.assert_close(joint_results, separate_results, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("step_count", "expected"), [(1, 0.5), (96, 0.5), (192, 0.75), (480, 0.9), (10**6, 0.9)]
)
def test_momentum_is_lower_only_in_short_runs(step_count, expected):
    momentum = compute_momentum(step_count)

    assert momentum == expected


@pytest.mark.parametrize("scale", [1e-8, 1e-13, 1e-20, 0])
def test_vanishing_gradient_gives_a_bounded_update(scale):
    (update,) = orthogonalize([scale * torch.randn(2, 32, 64)])

    assert update.abs().max() < 2
