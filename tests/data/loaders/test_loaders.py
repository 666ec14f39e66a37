"""Arrays, batches, torch datasets and image grids."""

import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from stillhouse import (
    Batches,
    Dataset,
    Split,
    StillhouseError,
    TorchDataset,
    make_grid,
    save_image,
    to_arrays,
)

# Each image is its own class, so a label identifies its image.
IMAGE_COUNT = 13
IMAGES = np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, 5, 6, 3), np.uint8)
LABELS = list(range(IMAGE_COUNT))
IDS = np.array([f"i{index}" for index in range(IMAGE_COUNT)])
DATASET = Dataset(
    list("abcdefghijklm"),
    {
        "train": Split(IMAGES, np.array(LABELS), IDS, np.eye(IMAGE_COUNT, dtype=np.float32)),
        "unlabelled": Split(IMAGES, None, IDS),
    },
)


def collect_labels(batches):
    return np.concatenate([batch.labels for batch in batches]).tolist()


def test_to_arrays_defaults_to_float32_in_the_unit_interval():
    images, _ = to_arrays(DATASET)

    assert images.dtype == np.float32
    assert np.array_equal(images, IMAGES.astype(np.float32) / 255)


def test_to_arrays_applies_limit_layout_scale_and_one_hot():
    images, labels = to_arrays(
        DATASET, limit=2, layout="channels_first", scale=(-1, 1), one_hot=True
    )

    assert np.allclose(images, IMAGES[:2].transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)
    assert np.array_equal(labels, np.eye(IMAGE_COUNT)[:2])


def test_to_arrays_flattens_zero_unlabelled_images():
    images, labels = to_arrays(DATASET, "unlabelled", limit=0, layout="flat")

    assert images.shape == (0, 90)
    assert labels is None


def test_batches_count_their_length_and_completed_epochs():
    batches = Batches(DATASET, batch_size=5, epochs=2)

    batch_list = list(batches)

    assert len(batch_list) == len(batches) == 6
    assert batches.epochs_completed == 2


def test_each_epoch_is_a_new_permutation_of_all_images():
    batch_list = list(Batches(DATASET, batch_size=5, epochs=2))

    first_epoch = collect_labels(batch_list[:3])
    second_epoch = collect_labels(batch_list[3:])
    assert first_epoch != second_epoch
    assert sorted(first_epoch) == sorted(second_epoch) == LABELS


def test_shuffled_images_keep_their_labels_and_soft_labels():
    batches = Batches(DATASET, batch_size=5, epochs=2, scale=(0, 255))

    for images, labels, soft_labels in batches:
        assert np.array_equal(images.round(), IMAGES[labels])
        assert np.array_equal(soft_labels.argmax(1), labels)


def test_seed_determines_the_batch_order():
    first_order = collect_labels(Batches(DATASET, seed=1))
    repeated_order = collect_labels(Batches(DATASET, seed=1))
    default_order = collect_labels(Batches(DATASET))

    assert first_order == repeated_order
    assert first_order != default_order


def test_batches_do_not_use_the_global_random_state():
    expected_state = np.random.get_state()[1].copy()

    list(Batches(DATASET, seed=1))

    assert np.array_equal(np.random.get_state()[1], expected_state)


def test_infinite_unshuffled_batches_repeat_the_split_in_order():
    batches = Batches(DATASET, shuffle=False, epochs=None)

    labels = collect_labels(islice(batches, 3))

    assert labels == LABELS * 3


def test_torch_dataset_applies_the_crop_and_dtypes():
    dataset = TorchDataset(
        DATASET, center_crop=(3, 2), dtype=torch.float64, label_dtype=torch.float32
    )

    images, labels = next(iter(torch.utils.data.DataLoader(dataset, batch_size=20)))

    assert np.array_equal(images, IMAGES[:, 1:4, 2:4].transpose(0, 3, 1, 2) / 255)
    assert labels.dtype == torch.float32
    assert labels.tolist() == LABELS


def test_torch_dataset_exposes_ids_and_classes():
    dataset = TorchDataset(DATASET)

    assert dataset.ids == list(IDS)
    assert dataset.classes == DATASET.classes


@pytest.mark.parametrize("options", [{"split": "unlabelled"}, {"labels": False}])
def test_torch_dataset_without_labels_yields_only_images(options):
    item = TorchDataset(DATASET, **options)[0]

    assert item.shape == (3, 5, 6)


def test_grid_positions_images_and_pads_empty_cells():
    grid = make_grid(IMAGES[:3], per_row=2, padding=1, pad_value=9)

    assert grid.shape == (13, 15, 3)
    assert np.array_equal(grid[7:12, 1:7], IMAGES[2])
    assert (grid[7:, 7:] == 9).all()


def test_grid_of_a_float_batch_equals_that_of_a_uint8_list():
    float_grid = make_grid(IMAGES / 255)
    uint8_grid = make_grid(list(IMAGES))

    assert np.array_equal(float_grid, uint8_grid)


def test_grid_reads_a_3d_array_as_a_grayscale_batch():
    grid = make_grid(IMAGES[..., 0], per_row=IMAGE_COUNT, padding=0)

    assert grid.shape == (5, 78, 1)


def test_grid_combines_images_of_different_sizes_and_channels():
    small_grayscale = IMAGES[1, :2, :2, 0]

    grid = make_grid([IMAGES[0], small_grayscale], padding=0)

    assert np.array_equal(grid[:2, 6:8, 2], small_grayscale)


@pytest.mark.parametrize("image", [IMAGES[0], IMAGES[0, ..., 0]], ids=["rgb", "grayscale"])
def test_single_image_is_saved_without_padding(tmp_path, image):
    save_image(image, tmp_path / "x.png")

    assert np.array_equal(Image.open(tmp_path / "x.png"), image)


@pytest.mark.parametrize(
    ("invalid_call", "expected_reason", "expected_pattern"),
    [
        (lambda: to_arrays(DATASET, "test"), "unknown_split", "train, unlabelled"),
        (lambda: to_arrays(DATASET, layout="nchw"), "invalid_argument", "channels_first"),
        (lambda: to_arrays(DATASET, limit=-1), "invalid_argument", "limit"),
        (lambda: Batches(DATASET, batch_size=0), "invalid_argument", "batch_size=0"),
        (lambda: TorchDataset(DATASET, center_crop=6), "invalid_argument", "5×6.*center_crop=6"),
        (lambda: make_grid(IMAGES / 127.5 - 1), "invalid_argument", r"floats in \[0, 1\]"),
        (lambda: make_grid(IMAGES.transpose(0, 3, 1, 2)), "invalid_argument", "H×W×C"),
        (lambda: make_grid([]), "invalid_argument", "at least one"),
        (lambda: save_image(IMAGES, "x.unknown"), "write_failed", r"\.png"),
    ],
)
def test_invalid_argument_is_reported(
    tmp_path, monkeypatch, invalid_call, expected_reason, expected_pattern
):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(StillhouseError, match=expected_pattern) as raised:
        invalid_call()

    assert raised.value.reason == expected_reason


def test_numpy_api_imports_neither_torch_nor_prefect_nor_dvc():
    code = (
        "import sys; from stillhouse import Batches, load, make_grid, save, to_arrays;"
        "print(*sys.modules)"
    )

    output = subprocess.check_output([sys.executable, "-c", code], text=True)

    assert not set(output.split()) & {"torch", "prefect", "dvc"}
