"""Small datasets and configs that train in a second. They need only numpy."""

import numpy as np

from stillhouse.artifacts.dataset import SPLIT_NAMES, Split
from stillhouse.artifacts.prepared import NO_LABEL, PreparedDataset
from stillhouse.config.training import (
    AugmentationConfig,
    SoftLabelsConfig,
    StudentConfig,
    TeacherConfig,
)

FULL_AUGMENTATION = AugmentationConfig(elastic=0.1, mixup=0.3, flip=True)
TEACHER_CONFIG = TeacherConfig(widths=(8, 16), epochs=1, learning_rate=0.05)
STUDENT_CONFIG = StudentConfig(architecture="mlp", widths=(16,), epochs=1, learning_rate=0.05)
SOFT_LABELS_CONFIG = SoftLabelsConfig(views=1)


def make_striped_dataset(
    split_sizes=(600, 200, 200, 0), image_shape=(12, 10, 3), class_count=4, seed=0
):
    """Return noisy images with a bright horizontal band whose position gives the class.

    `split_sizes` are those of the train, validation, test and unlabelled splits.
    """
    rng = np.random.default_rng(seed)
    split_ids = rng.permutation(np.repeat(np.arange(len(SPLIT_NAMES), dtype=np.int8), split_sizes))
    image_count = len(split_ids)
    labels = rng.integers(0, class_count, image_count)
    height = image_shape[0]
    class_by_row = np.arange(height) * class_count // height
    is_band_row = class_by_row == labels[:, None]
    noise = rng.integers(0, 150, (image_count, *image_shape))
    images = noise + 60 * is_band_row[..., None, None]
    labels[split_ids == SPLIT_NAMES.index("unlabelled")] = NO_LABEL
    image_ids = np.array([f"image-{index}" for index in range(image_count)], dtype=object)
    return PreparedDataset(
        classes=[f"band {index}" for index in range(class_count)],
        samples=Split(images.astype(np.uint8), labels, image_ids),
        split_ids=split_ids,
        source_split_sizes={"train": image_count},
        fit="crop",
        notes=[],
        unreadable={},
        fingerprint=f"stripes {seed}",
    )


def compute_accuracy(logits, dataset, split="test"):
    return (logits.argmax(1) == dataset.get_labels(split)).mean()
