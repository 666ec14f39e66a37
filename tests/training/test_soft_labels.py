import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import FULL_AUGMENTATION, STUDENT_CONFIG, make_striped_dataset

from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.training import AugmentationConfig, SoftLabelsConfig
from stillhouse.training.soft_labels import generate_soft_labels, get_stored_augmentation
from stillhouse.training.students import build_transfer_loader
from stillhouse.utils.errors import StillhouseError

LARGE_IMAGE_COUNT = 8192


def sample_pixels(images):
    """A stub teacher whose logits identify the pixels that it received."""
    return (images.flatten(1)[:, [5, 100, 200, 333]] / 8).numpy()


@pytest.fixture(scope="module")
def large_dataset():
    return make_striped_dataset((LARGE_IMAGE_COUNT, 10, 10, 0), (28, 28, 1), class_count=10)


@pytest.fixture(scope="module")
def large_store_path(large_dataset, cpu_context, tmp_path_factory):
    config = SoftLabelsConfig(views=2, augment=FULL_AUGMENTATION)
    store = generate_soft_labels(
        lambda images: np.zeros((len(images), 10)), "abc", large_dataset, config, cpu_context
    )
    path = tmp_path_factory.mktemp("soft_labels") / "store"
    store.save(path)
    return path


@pytest.mark.parametrize("view_cache_bytes", [0, 10**9])
def test_student_batches_replay_the_pixels_that_the_teacher_labelled(
    view_cache_bytes, cpu_context, tmp_path, monkeypatch
):
    monkeypatch.setattr("stillhouse.training.batches.VIEW_CACHE_BYTES", view_cache_bytes)
    dataset = make_striped_dataset((500, 50, 50, 300))
    config = SoftLabelsConfig(views=1, augment=FULL_AUGMENTATION)
    path = tmp_path / "store"
    generate_soft_labels(sample_pixels, "teacher", dataset, config, cpu_context).save(path)
    store = load_soft_labels(path, dataset)
    loader = build_transfer_loader(replace(STUDENT_CONFIG, epochs=2), dataset, store)

    batches = list(loader.iter_batches(cpu_context, dataset.image_shape))

    assert len(batches) == loader.schedule.step_count
    for batch in batches:
        np.testing.assert_array_equal(batch.teacher_logits[0].T, sample_pixels(batch.inputs))


def build_loader_with_own_views(stored_limits, teacher_fn, dataset, device_context):
    """Return a store, and the loader of a student that has its own `augment`."""
    config = SoftLabelsConfig(views=1, augment=stored_limits)
    store = generate_soft_labels(teacher_fn, "teacher", dataset, config, device_context)
    student_config = replace(STUDENT_CONFIG, augment=AugmentationConfig(), feature_weight=1)
    return store, build_transfer_loader(student_config, dataset, store)


def test_targets_of_own_views_exclude_stored_mixup_views(teacher_fn, striped_dataset, cpu_context):
    limits = AugmentationConfig(mixup=0.5)

    store, loader = build_loader_with_own_views(limits, teacher_fn, striped_dataset, cpu_context)

    logits, features = loader.teacher_outputs
    np.testing.assert_array_equal(logits[1], store.arrays["plain"][loader.indices])
    np.testing.assert_array_equal(features[1], store.arrays["features"][0])


def test_targets_of_own_views_average_stored_views_without_mixup(
    teacher_fn, striped_dataset, cpu_context
):
    limits = AugmentationConfig()

    store, loader = build_loader_with_own_views(limits, teacher_fn, striped_dataset, cpu_context)

    logits, features = loader.teacher_outputs
    stored_logits = [store.arrays["plain"][loader.indices], *store.arrays["logits"]]
    np.testing.assert_array_equal(logits[1], np.mean(stored_logits, 0, np.float32))
    np.testing.assert_array_equal(features[1], store.arrays["features"].mean(0, np.float32))


def test_oversized_store_is_rejected_with_the_view_count_that_fits(cpu_context):
    dataset = make_striped_dataset(class_count=10_000)
    config = SoftLabelsConfig(views=100)

    with pytest.raises(StillhouseError, match=r"soft_labels\.views to 47 ") as error:
        generate_soft_labels(sample_pixels, "teacher", dataset, config, cpu_context)

    assert error.value.reason == "soft_labels_too_large"


def test_store_takes_at_most_64_bytes_per_image_and_view(large_store_path):
    unaugmented_logit_bytes = 20

    file_bytes = large_store_path.stat().st_size

    assert file_bytes <= LARGE_IMAGE_COUNT * (2 * 64 + unaugmented_logit_bytes)


def test_store_metadata_identifies_its_origin(large_store_path, large_dataset):
    metadata = load_soft_labels(large_store_path, large_dataset).metadata

    origin = [metadata[key] for key in ("teacher", "data", "device", "precision")]
    assert origin == ["abc", large_dataset.fingerprint, "cpu", "float32"]


def test_store_of_another_dataset_is_rejected(large_store_path):
    with pytest.raises(StillhouseError, match=large_store_path.name) as error:
        load_soft_labels(large_store_path, make_striped_dataset(seed=1))

    assert error.value.reason == "dataset_mismatch"


def test_store_stored_keys(soft_label_store):
    array_names = {"plain", "logits", "strengths", "codes", "partners", "features"}
    metadata_keys = {"teacher", "data", "device", "precision", "augment", "seed"}
    augment_keys = {"rotate", "scale", "shift", "elastic", "crop", "mixup", "flip"}

    assert set(soft_label_store.arrays) == array_names
    assert set(soft_label_store.metadata) == metadata_keys
    assert set(soft_label_store.metadata["augment"]) == augment_keys


def test_augmentation_config_round_trips_through_the_store(striped_dataset, cpu_context):
    limits = replace(FULL_AUGMENTATION, rotate=3, scale=0.2, shift=0.05, crop=0.4)
    config = SoftLabelsConfig(views=0, augment=limits)
    store = generate_soft_labels(sample_pixels, "teacher", striped_dataset, config, cpu_context)

    augmentation = get_stored_augmentation(store)

    assert augmentation.config == limits


def test_peak_memory_is_below_the_features_of_one_split(cpu_context):
    split_size = 30_000
    output_width = 512
    dataset = make_striped_dataset((split_size, split_size, 200, 0))
    config = SoftLabelsConfig(views=0, features=0)

    def compute_wide_outputs(images):
        return np.ones((len(images), output_width), np.float32)

    tracemalloc.start()
    generate_soft_labels(compute_wide_outputs, "teacher", dataset, config, cpu_context)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < split_size * output_width * 4
