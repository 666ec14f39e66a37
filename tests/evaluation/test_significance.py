import numpy as np
import pytest

from stillhouse.evaluation.significance import compute_paired_difference


def make_errors(*error_counts):
    """Return (seeds, 1000) error flags in which each seed misclassifies its first images."""
    return np.array([np.arange(1000) < error_count for error_count in error_counts])


def test_mean_is_the_difference_in_error_counts():
    difference = compute_paired_difference(make_errors(60), make_errors(20), 0.95)

    assert difference.mean == 40


@pytest.mark.parametrize(
    ("control_error_count", "distilled_error_count", "expected"),
    [
        (60, 20, "helped"),
        (20, 60, "hurt"),
        (20, 20, "unclear"),
        (24, 20, "unclear"),  # a sign test gives p = 0.125
    ],
)
def test_outcome_depends_on_whether_the_interval_excludes_zero(
    control_error_count, distilled_error_count, expected
):
    difference = compute_paired_difference(
        make_errors(control_error_count), make_errors(distilled_error_count), 0.95
    )

    assert difference.outcome == expected


def test_single_group_gives_the_widest_interval():
    difference = compute_paired_difference(np.array([[50]]), np.array([[10]]), 0.95)

    clipped = difference.clip_interval(200)

    assert (clipped.low, clipped.mean, clipped.high) == (-200, 40, 200)
    assert clipped.outcome == "unclear"


@pytest.mark.parametrize(
    ("distilled_error_counts", "expected"), [((70, 70, 70), "helped"), ((10, 100, 100), "unclear")]
)
def test_variance_between_seeds_widens_the_interval(distilled_error_counts, expected):
    difference = compute_paired_difference(
        make_errors(100, 100, 100), make_errors(*distilled_error_counts), 0.95
    )

    assert difference.outcome == expected


@pytest.mark.parametrize(("seed_count", "seed_std"), [(1, 0), (3, 0), (5, 0.15)])
def test_interval_has_its_nominal_coverage(seed_count, seed_std):
    rng = np.random.default_rng(0)
    relative_error_rates = np.array([1, 0.8])[:, None, None]  # control, distilled
    true_difference = 20  # 2,000 images × a mean error rate of 0.05 × 0.2

    is_covered = []
    for _ in range(400):
        image_error_rates = rng.beta(0.2, 3.8, (2, 1, 2000))
        seed_factors = 1 + seed_std * rng.normal(size=(2, seed_count, 1))
        error_rates = image_error_rates * seed_factors * relative_error_rates
        control_errors, distilled_errors = rng.random((2, seed_count, 2000)) < error_rates
        difference = compute_paired_difference(control_errors, distilled_errors, 0.95)
        is_covered.append(difference.low <= true_difference <= difference.high)

    assert 0.92 <= np.mean(is_covered) <= 0.99


@pytest.mark.parametrize("seed_count", [1, 3])
def test_interval_exceeds_four_points_without_discordant_pairs_in_68_images(seed_count):
    errors = np.zeros((seed_count, 68))

    difference = compute_paired_difference(errors, errors, 0.95)

    assert difference.low == -difference.high
    assert 0.04 < difference.high / 68 < 0.06


@pytest.mark.parametrize("seed_count", [1, 3])
@pytest.mark.parametrize(
    ("image_count", "fixed_rate", "broken_rate"),
    [(68, 0.02, 0), (68, 0.04, 0), (68, 0.06, 0), (68, 0.05, 0.02), (20, 0.2, 0), (431, 0, 0.01)],
)
def test_interval_covers_the_true_gain_with_few_discordant_pairs(
    seed_count, image_count, fixed_rate, broken_rate
):
    """Distillation fixes and breaks images at the given rates, the same ones with every seed."""
    rng = np.random.default_rng(0)
    true_difference = image_count * (fixed_rate - broken_rate)

    is_covered = []
    for _ in range(500):
        draws = np.tile(rng.random(image_count), (seed_count, 1))
        difference = compute_paired_difference(draws < fixed_rate, draws > 1 - broken_rate, 0.95)
        is_covered.append(difference.low <= true_difference <= difference.high)

    assert np.mean(is_covered) >= 0.94
