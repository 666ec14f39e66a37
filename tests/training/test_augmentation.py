from dataclasses import replace

import numpy as np
import pytest
import torch
from support.scenes import make_scene
from support.synthetic import FULL_AUGMENTATION, make_striped_dataset

from stillhouse.config.training import AugmentationConfig
from stillhouse.training.augmentation import AugmentationParams

IDENTITY = AugmentationConfig(rotate=0, scale=0, shift=0)
CROP = replace(IDENTITY, crop=0.7, flip=True)
IMAGE_COUNT = 50
IMAGES = torch.from_numpy(make_striped_dataset().samples.images[:IMAGE_COUNT])
SCENE_HASHES = np.arange(6, dtype=np.uint64)


def sample_one_view(**limits):
    return AugmentationParams.sample(replace(IDENTITY, **limits), 1, IMAGE_COUNT, seed=0)


@pytest.fixture(scope="module")
def scenes():
    return torch.tensor(np.array([make_scene(seed) for seed in range(len(SCENE_HASHES))]))


def test_zero_limits_leave_the_images_unchanged(cpu_context):
    rendered = sample_one_view().render(1, IMAGES, cpu_context)

    assert rendered.equal(IMAGES)


def test_flip_mirrors_about_half_of_the_images(cpu_context):
    rendered = sample_one_view(flip=True).render(1, IMAGES, cpu_context)

    is_unchanged = (rendered == IMAGES).flatten(1).all(1)
    is_mirrored = (rendered == IMAGES.flip(2)).flatten(1).all(1)
    assert (is_unchanged ^ is_mirrored).all()
    assert 10 < is_mirrored.sum() < 40


def test_rotation_by_90_degrees_does_not_distort_a_non_square_image(cpu_context):
    augmentation = sample_one_view(rotate=90)
    augmentation.quantized_params[..., 0] = 127

    rendered = augmentation.render(1, IMAGES, cpu_context)

    assert rendered[:, 1:11].equal(IMAGES[:, 1:11].rot90(1, (1, 2)))


@pytest.mark.parametrize("transform", ["rotate", "scale", "shift", "elastic", "mixup"])
def test_each_transform_alone_changes_most_pixels(transform, cpu_context):
    augmentation = sample_one_view(**{transform: getattr(FULL_AUGMENTATION, transform)})

    rendered = augmentation.render(1, IMAGES, cpu_context)

    assert (rendered != IMAGES).float().mean() > 0.5


def test_mixup_blends_labels_and_pixels_with_the_same_weights(cpu_context):
    augmentation = sample_one_view(mixup=0.5)
    labels = torch.arange(IMAGE_COUNT) % 2
    images = (200 * labels).to(torch.uint8).view(-1, 1, 1, 1).repeat(1, 4, 4, 1)

    targets = augmentation.apply_mixup(1, torch.eye(2)[labels], slice(None), cpu_context)
    rendered = augmentation.render(1, images, cpu_context)

    assert (rendered[:, 0, 0, 0] - 200 * targets[:, 1]).abs().max() <= 0.51
    assert (targets[range(IMAGE_COUNT), labels] >= 0.5).all()
    assert (targets.max(1).values < 1).any()


def test_crop_changes_the_images(scenes, cpu_context):
    augmentation = AugmentationParams.from_image_hashes(CROP, 2, SCENE_HASHES, seed=0)

    rendered = augmentation.render(2, scenes, cpu_context)

    assert (rendered.float() - scenes).abs().mean() > 20


def test_crop_replays_at_any_output_size(scenes, cpu_context):
    augmentation = AugmentationParams.from_image_hashes(CROP, 2, SCENE_HASHES, seed=0)

    large = augmentation.render(2, scenes, cpu_context, size=(96, 96)).float()
    small = augmentation.render(2, scenes, cpu_context, size=(48, 48)).float()

    downscaled = large.view(len(scenes), 48, 2, 48, 2, 3).mean((2, 4))
    assert (downscaled - small).abs().mean() < 1.5


def test_hashed_params_do_not_depend_on_other_images_or_the_view_count():
    all_images = AugmentationParams.from_image_hashes(CROP, 2, SCENE_HASHES, seed=0)
    subset = AugmentationParams.from_image_hashes(CROP, 3, SCENE_HASHES[4:], seed=0)

    np.testing.assert_array_equal(subset.quantized_params[:2], all_images.quantized_params[:, 4:])
