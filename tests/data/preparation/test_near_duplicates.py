"""Near-duplicate detection and image storage, through the fetch and prepare stages."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from support.preparation import get_class_name, run_data_stages, write_source_image
from support.scenes import make_scene

from stillhouse import StillhouseError
from stillhouse.artifacts import prepared
from stillhouse.utils.paths import PREPARED_DIRECTORY

pytestmark = pytest.mark.usefixtures("source_workspace")


def count_splits_per_subject(dataset):
    """Return the distinct numbers of splits that subjects span. Files are named SUBJECT_*."""
    split_ids_by_subject = defaultdict(set)
    for image_name, split_id in zip(dataset.image_names, dataset.split_ids, strict=True):
        subject = Path(image_name).name.partition("_")[0]
        split_ids_by_subject[subject].add(split_id)
    return {len(split_ids) for split_ids in split_ids_by_subject.values()}


def write_shifted_bars():
    """Write 64 grayscale 28×28 images of one bar at different offsets."""
    pixels = np.zeros((28, 28), np.uint8)
    pixels[8:18, 12:14] = 255
    for index in range(64):
        shifted = np.roll(pixels, shift=divmod(index, 8), axis=(0, 1))
        write_source_image(Image.fromarray(shifted), f"{index % 2}/{index}.png")


def write_small_scenes(image_count):
    for index in range(image_count):
        write_source_image(make_scene(index, (16, 16)), f"{get_class_name(index)}/{index}.png")


def test_cropped_resized_and_reencoded_copies_share_a_split():
    for subject in range(60):
        original = make_scene(subject)
        cropped = original.crop((3, 2, 158, 119)).resize(original.size)
        darkened = ImageEnhance.Brightness(original.resize((320, 240))).enhance(0.85)
        prefix = f"{get_class_name(subject)}/{subject}_"
        write_source_image(original, f"{prefix}0.png")
        write_source_image(cropped, f"{prefix}1.jpg")
        write_source_image(darkened, f"{prefix}2.jpg")
        write_source_image(original.convert("L"), f"{prefix}3.png")

    dataset = run_data_stages(size=16)

    assert count_splits_per_subject(dataset) == {1}
    assert len(set(dataset.duplicate_group_ids)) == 60


def test_roboflow_variants_share_a_split_regardless_of_their_pixels():
    for index in range(120):
        subject = index // 3
        relative_path = f"{get_class_name(subject)}/{subject}_jpg.rf.{index:032x}.jpg"
        write_source_image(make_scene(index), relative_path)

    dataset = run_data_stages(size=16)

    assert count_splits_per_subject(dataset) == {1}


def write_scenes(split_name, indices, suffix):
    for index in indices:
        relative_path = f"{split_name}/{get_class_name(index)}/{index}{suffix}"
        write_source_image(make_scene(index), relative_path)


def get_scene_indices(dataset, split_name):
    return {int(Path(name).stem) for name in dataset[split_name].files}


@pytest.mark.parametrize("split_name", ["validation", "test"])
def test_near_duplicates_of_a_held_out_source_split_leave_training(split_name):
    write_scenes("train", range(40), ".png")
    write_scenes(split_name, range(37, 47), ".jpg")

    dataset = run_data_stages(size=16)

    assert get_scene_indices(dataset, split_name) == set(range(37, 47))
    assert not get_scene_indices(dataset, "train") & set(range(37, 47))
    assert any("near-duplicates of held-out images" in note for note in dataset.notes)


def test_unlabelled_near_duplicates_of_test_images_leave_training():
    write_scenes("train", range(20), ".png")
    write_scenes("test", range(20, 30), ".png")
    Path("more").mkdir()
    for index in range(20, 40):
        make_scene(index).save(f"more/{index}.jpg")

    dataset = run_data_stages(size=16, unlabelled="more")

    assert get_scene_indices(dataset, "unlabelled") <= set(range(30, 40))
    assert len(dataset["unlabelled"]) > 0


def test_training_split_of_only_near_duplicates_is_rejected_with_the_remedy():
    write_scenes("train", range(20), ".png")
    write_scenes("test", range(20), ".jpg")

    with pytest.raises(StillhouseError, match=r"data\.splits: redraw") as raised:
        run_data_stages(size=16)

    assert raised.value.reason == "training_images_excluded"


def test_shifted_small_images_are_distinct_even_beside_a_colour_image():
    write_shifted_bars()
    write_source_image(make_scene(0, (29, 29)), "0/outlier.png")

    dataset = run_data_stages()

    assert len(set(dataset.duplicate_group_ids)) == 65


def test_shape_outlier_is_reported_and_does_not_change_the_stored_shape():
    write_shifted_bars()
    write_source_image(make_scene(0, (29, 29)), "0/outlier.png")

    dataset = run_data_stages()

    assert dataset.image_shape == (28, 28, 1)
    assert any("0/outlier.png (29×29×3)" in note for note in dataset.notes)


def test_images_above_the_memory_budget_are_read_from_disk(monkeypatch):
    monkeypatch.setattr(prepared, "TARGET_SHARD_BYTES", 10 * 16 * 16 * 3)
    monkeypatch.setattr(prepared, "MAX_IN_MEMORY_BYTES", 0)
    write_small_scenes(60)

    dataset = run_data_stages()

    expected_pixels = np.asarray(Image.open(f"images/{dataset.image_names[7]}"))
    assert not isinstance(dataset.samples.images, np.ndarray)
    assert (dataset.samples.images[[7]] == expected_pixels).all()


def test_adding_an_image_rewrites_at_most_two_shards(monkeypatch):
    monkeypatch.setattr(prepared, "TARGET_SHARD_BYTES", 10 * 16 * 16 * 3)
    write_small_scenes(300)
    run_data_stages()
    original_shards = set(PREPARED_DIRECTORY.glob("pixels/*"))
    write_source_image(make_scene(300, (16, 16)), "a/150a.png")

    run_data_stages()

    new_shards = set(PREPARED_DIRECTORY.glob("pixels/*")) - original_shards
    assert len(original_shards) > 16
    assert len(new_shards) <= 2
