"""A dataset and config so small that the real stages take little longer than their imports."""

import hashlib

import numpy as np
from PIL import Image

from stillhouse.config.editing import load_yaml, merge_into_yaml

TINY_PARAMS_YAML = """
data: {name: bars, source: images}
convert: {pickle: null, tfrecord: null, idx: null, imagefolder: null}
teacher: {widths: [8, 8], strides: [2, 2], epochs: 1}
soft_labels: {views: 1}
students:
  tiny-cnn: null
  tiny-mlp: {widths: [8], epochs: 1}
  wide-mlp: {widths: [16], epochs: 1}
"""


def write_bar_images(directory, images_per_class=60, seed=0):
    """Write 12×12 noise images with a bright horizontal bar, whose position is the class."""
    rng = np.random.default_rng(seed)
    for class_index, class_name in enumerate(("top", "middle", "bottom")):
        class_directory = directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        bar_row = 4 * class_index + 1
        for image_index in range(images_per_class):
            pixels = rng.integers(0, 170, (12, 12), dtype=np.uint8)
            pixels[bar_row : bar_row + 2] += 60
            Image.fromarray(pixels).save(class_directory / f"{seed}-{image_index}.png")


def configure_tiny_pipeline(root):
    """Give the workspace at `root` the bar images and `TINY_PARAMS_YAML`."""
    write_bar_images(root / "images")
    params_file = root / "params.yaml"
    params_file.write_text(merge_into_yaml(params_file.read_text(), [load_yaml(TINY_PARAMS_YAML)]))


def hash_outputs(root):
    """Return the SHA-256 of each file that a run writes, by path relative to `root`."""
    files = [root / "dvc.lock"]
    for directory_name in ("data", "models", "reports", "release"):
        files += (root / directory_name).rglob("*")
    return {
        str(file.relative_to(root)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
        if file.is_file() and file.name != "history.csv"  # it contains timestamps
    }
