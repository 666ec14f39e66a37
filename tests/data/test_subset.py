import numpy as np

from stillhouse import Dataset, Split
from stillhouse.data.subset import sample_stratified


def make_split(labels):
    image_count = len(labels)
    images = np.zeros((image_count, 1, 1, 1), np.uint8)
    return Split(images, np.array(labels), ids=np.arange(image_count).astype(str))


def test_subset_keeps_the_first_images_of_every_class_in_every_split():
    train = make_split([0] * 500 + [1] * 499 + [2])
    test = make_split([0, 1, 2] * 10)
    dataset = Dataset(["a", "b", "c"], {"train": train, "test": test})

    subset = sample_stratified(dataset, limit=100)

    assert np.bincount(subset["train"].labels).tolist() == [49, 48, 1]
    assert subset["test"].ids.tolist() == ["0", "1", "2"]
