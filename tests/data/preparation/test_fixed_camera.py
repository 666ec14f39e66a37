"""Detection of a fixed camera."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from support.preparation import get_class_name, run_data_stages, write_source_image
from support.scenes import make_scene

pytestmark = pytest.mark.usefixtures("source_workspace")

IMAGE_SIZE = (80, 80)


def paste_object(background, index):
    """Return `background` with a distinct object near its centre, at a varying exposure."""
    rng = np.random.default_rng(index)
    image = background.copy()
    image.paste(make_scene(index, (36, 36)), rng.integers(16, 28, 2).tolist())
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.7, 1))


def prepare_caveat_kinds(images):
    for index, image in enumerate(images):
        write_source_image(image, f"{get_class_name(index)}/{index}.png")
    return [caveat.kind for caveat in run_data_stages(size=16).caveats]


def test_objects_on_one_background_are_a_caveat():
    background = make_scene(1000, IMAGE_SIZE)

    kinds = prepare_caveat_kinds(paste_object(background, index) for index in range(40))

    assert kinds == ["fixed_camera"]


def test_many_nearly_identical_images_among_others_are_a_caveat():
    scene = np.asarray(make_scene(1000, (24, 24)), int)
    noise = np.random.default_rng(0).integers(-2, 3, (60, *scene.shape))
    frames = [Image.fromarray(pixels) for pixels in (scene + noise).clip(0, 255).astype(np.uint8)]

    kinds = prepare_caveat_kinds([*frames, *(make_scene(index, (24, 24)) for index in range(90))])

    assert kinds == ["fixed_camera"]


def test_different_scenes_are_no_caveat():
    assert prepare_caveat_kinds(make_scene(index, IMAGE_SIZE) for index in range(40)) == []


@pytest.mark.parametrize("color", ["black", "white"])
def test_letterbox_padding_is_no_caveat(color):
    scenes = (make_scene(index, (80, 60)) for index in range(40))

    kinds = prepare_caveat_kinds(ImageOps.pad(scene, IMAGE_SIZE, color=color) for scene in scenes)

    assert kinds == []


def test_small_grayscale_images_with_one_outline_are_no_caveat():
    background = make_scene(1000, IMAGE_SIZE)
    images = (paste_object(background, index) for index in range(40))

    kinds = prepare_caveat_kinds(image.convert("L").resize((28, 28)) for image in images)

    assert kinds == []
