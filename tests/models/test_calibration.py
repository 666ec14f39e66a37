import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from support.scenes import make_scene

from stillhouse.models import calibration


@pytest.fixture(scope="module")
def scenes():
    return np.array([make_scene(seed) for seed in range(300)])


def test_temperature_corrects_overconfident_logits():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 6))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # samples from softmax(logits)

    temperature = calibration.fit_temperature(3 * logits, labels)

    assert temperature == pytest.approx(3, rel=0.06)


def test_small_perfect_validation_set_does_not_yield_full_confidence():
    labels = np.arange(12) % 3
    logits = 20 * np.eye(3)[labels]

    temperature = calibration.fit_temperature(logits, labels)

    assert 0.9 < softmax(logits / temperature, axis=1).max() < 0.96


@pytest.mark.parametrize(
    ("label_logit", "expected"),
    [
        (1e-3, calibration.MIN_TEMPERATURE),
        (np.nan, calibration.MIN_TEMPERATURE),
        (-5.0, calibration.MAX_TEMPERATURE),
    ],
)
def test_temperature_without_a_root_is_clipped(label_logit, expected):
    labels = np.arange(12) % 3

    temperature = calibration.fit_temperature(label_logit * np.eye(3)[labels], labels)

    assert temperature == expected


def test_new_scenes_are_in_distribution(scenes):
    statistics_range = calibration.compute_statistics_range(scenes[:100])

    mask = calibration.is_in_distribution(scenes, statistics_range)

    assert mask.all()


def test_noise_and_blank_images_are_out_of_distribution(scenes):
    statistics_range = calibration.compute_statistics_range(scenes[:100])
    noise = np.random.default_rng(0).integers(0, 256, scenes[:5].shape, np.uint8)
    images = np.concatenate([noise, np.full_like(noise, 128)])

    mask = calibration.is_in_distribution(images, statistics_range)

    assert not mask.any()


def test_distribution_check_allocates_less_memory_than_its_input():
    images = np.random.default_rng(0).integers(0, 256, (20_000, 28, 28, 1), np.uint8)
    images[-1] = 0
    statistics_range = calibration.compute_statistics_range(images[:1000])

    tracemalloc.start()
    mask = calibration.is_in_distribution(images, statistics_range)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < images.nbytes
    assert np.flatnonzero(~mask).tolist() == [len(images) - 1]
