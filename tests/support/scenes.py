"""Synthetic images with the low-frequency content of photographs."""

import numpy as np
from PIL import Image, ImageDraw

SHAPE_IMAGE_SIZE = (96, 80)  # width, height


def make_scene(seed, size=(160, 120)):
    """Return a smooth random RGB image of `size`, which is (width, height)."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse_pixels).resize(size, Image.Resampling.BICUBIC)


def write_shape_images(directory, class_counts, first_index=0):
    """Write JPEG files of black shapes on low-contrast scenes, and return `directory`.

    Args:
        class_counts: The number of images for the class directories "disc" and "cross".
        first_index: The index of each class's first image, which is its file name and its seed.
    """
    for class_name, count in class_counts.items():
        class_directory = directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in range(first_index, first_index + count):
            image = _make_shape_image(class_name, seed=[index, len(class_name)])
            image.save(class_directory / f"{index}.jpg")
    return directory


def _make_shape_image(class_name, seed):
    white = Image.new("RGB", SHAPE_IMAGE_SIZE, "white")
    image = Image.blend(make_scene(seed, SHAPE_IMAGE_SIZE), white, 0.6)
    x, y, radius = np.random.default_rng(seed).integers((30, 25, 14), (66, 55, 24)).tolist()
    draw = ImageDraw.Draw(image)
    if class_name == "disc":
        draw.circle((x, y), radius, "black")
    else:
        draw.line((x - radius, y - radius, x + radius, y + radius), "black", 4)
        draw.line((x - radius, y + radius, x + radius, y - radius), "black", 4)
    return image
