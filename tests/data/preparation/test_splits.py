"""Split assignment. An image is identified by its digest, which is also its 8 pixels."""

import numpy as np
import pytest

from stillhouse import Dataset, Split, StillhouseError
from stillhouse.artifacts.prepared import NO_LABEL, load_prepared_dataset, save_prepared_dataset
from stillhouse.config.data import DataConfig
from stillhouse.data.preparation.prepare import assemble_dataset

CLASS_NAMES = ["a", "b", "c"]
IMAGES_PER_SUBJECT = 10
IMBALANCED_LABELS = [0] * 1000 + [1] * 995 + [2] * 5


def make_split(digests, labels=None):
    """Return a split with ids sSUBJECT_INDEX. Labels cycle through the classes by default."""
    digests = np.array(digests, np.uint64)
    images = digests.view(np.uint8).reshape(-1, 2, 4, 1)
    labels = (digests % 3).astype(np.int64) if labels is None else np.array(labels)
    ids = [f"s{digest // IMAGES_PER_SUBJECT}_{index}" for index, digest in enumerate(digests)]
    thumbnails = np.array(
        [np.random.default_rng(digest).integers(0, 256, (24, 24), np.uint8) for digest in digests]
    )
    return Split(images, labels, np.array(ids, object), digests=digests, thumbnails=thumbnails)


def prepare_splits(source_splits, unlabelled_digests=(), **options):
    unlabelled_splits = {"train": make_split(unlabelled_digests)} if unlabelled_digests else {}
    config = DataConfig(source="s", unlabelled="u", **options)
    return assemble_dataset(
        Dataset(CLASS_NAMES, source_splits), Dataset([], unlabelled_splits), config, notes=[]
    )


def get_digests(dataset, split_name):
    return set(dataset[split_name].images.reshape(-1).view(np.uint64).tolist())


def get_subjects(dataset, split_name):
    return {digest // IMAGES_PER_SUBJECT for digest in get_digests(dataset, split_name)}


@pytest.fixture(scope="module")
def large_source():
    return {"train": make_split(range(20_000))}


@pytest.fixture(scope="module")
def large_dataset(large_source):
    return prepare_splits(large_source, test=0.2, validation=0.1)


@pytest.fixture(scope="module")
def source_with_duplicates():
    return {"train": make_split([*range(500), *range(500)]), "test": make_split(range(490, 600))}


@pytest.fixture(scope="module")
def dataset_with_duplicates(source_with_duplicates):
    return prepare_splits(source_with_duplicates, unlabelled_digests=range(700))


@pytest.fixture(scope="module")
def few_label_dataset(tmp_path_factory):
    """A saved and reloaded dataset that keeps 50 of its 2,000 training labels."""
    source_splits = {
        "train": make_split(range(2000), IMBALANCED_LABELS),
        "test": make_split(range(2000, 2100)),
    }
    directory = tmp_path_factory.mktemp("few_labels") / "prepared"
    save_prepared_dataset(prepare_splits(source_splits, labels=50, validation=0.2), directory)
    return load_prepared_dataset(directory)


@pytest.mark.parametrize("group", [None, r"s(\d+)_"])
def test_images_keep_their_split_when_images_are_added(group):
    original = prepare_splits({"train": make_split(range(0, 2000, 2))}, group=group)

    extended = prepare_splits({"train": make_split(range(3000)[::-1])}, group=group)

    for split_name in ("train", "validation", "test"):
        assert get_digests(original, split_name) < get_digests(extended, split_name)


def test_split_sizes_follow_the_configured_fractions(large_dataset):
    assert len(large_dataset["test"]) == pytest.approx(4000, rel=0.05)
    assert len(large_dataset["validation"]) == pytest.approx(1600, rel=0.08)


def test_another_seed_draws_an_independent_test_split(large_source, large_dataset):
    reseeded = prepare_splits(large_source, test=0.2, seed=1)

    overlap = get_digests(large_dataset, "test") & get_digests(reseeded, "test")
    assert len(overlap) == pytest.approx(800, rel=0.15)


def test_duplicates_never_span_labelled_splits(dataset_with_duplicates):
    train = get_digests(dataset_with_duplicates, "train")
    validation = get_digests(dataset_with_duplicates, "validation")
    test = get_digests(dataset_with_duplicates, "test")

    assert test == set(range(490, 600))
    assert not train & validation
    assert not (train | validation) & test
    assert "duplicates of held-out images" in dataset_with_duplicates.notes[0]


def test_unlabelled_split_excludes_every_held_out_image(dataset_with_duplicates):
    dataset = dataset_with_duplicates
    held_out = get_digests(dataset, "validation") | get_digests(dataset, "test")
    held_out |= set(dataset.samples.digests[dataset.unlabelled_holdout_indices].tolist())

    assert get_digests(dataset, "unlabelled") == set(range(700)) - held_out


def test_labels_of_the_unlabelled_source_are_ignored(dataset_with_duplicates):
    assert (dataset_with_duplicates["unlabelled"].labels == NO_LABEL).all()


def test_exports_keep_the_excluded_duplicates(source_with_duplicates, dataset_with_duplicates):
    exported = dataset_with_duplicates.to_source_dataset()

    assert list(exported.splits) == ["train", "test"]
    assert np.array_equal(exported["train"].images, source_with_duplicates["train"].images)


def test_each_group_is_in_one_split():
    dataset = prepare_splits(
        {"train": make_split(range(0, 2000, 2))},
        unlabelled_digests=range(1, 2000, 2),
        group=r"^(s\d+)_",
    )

    subject_counts = [len(get_subjects(dataset, name)) for name in ("train", "validation", "test")]
    assert sum(subject_counts) == 200
    assert get_subjects(dataset, "unlabelled") == get_subjects(dataset, "train")


@pytest.fixture(scope="module")
def source_with_shared_subjects():
    """Every subject has images in the training, the validation and the test split."""
    return {
        "train": make_split(range(0, 1500, 3), np.arange(500) % 3),
        "validation": make_split(range(1, 1500, 3), np.arange(500) % 3),
        "test": make_split(range(2, 1500, 3), np.arange(500) % 3),
    }


def test_group_that_empties_training_is_rejected_with_the_remedy(source_with_shared_subjects):
    with pytest.raises(StillhouseError, match=r"data\.group.*data\.splits: redraw") as raised:
        prepare_splits(source_with_shared_subjects, group=r"s\d+")

    assert raised.value.reason == "training_images_excluded"


def test_group_that_empties_validation_is_rejected_with_the_remedy(source_with_shared_subjects):
    source_splits = source_with_shared_subjects | {"train": make_split(range(2000, 2100))}

    with pytest.raises(StillhouseError, match=r"data\.splits: redraw") as raised:
        prepare_splits(source_splits, group=r"s\d+")

    assert raised.value.reason == "validation_images_excluded"


def test_redraw_uses_every_image_and_keeps_groups_together(source_with_shared_subjects):
    dataset = prepare_splits(source_with_shared_subjects, group=r"s\d+", splits="redraw")

    split_names = ("train", "validation", "test")
    assert sum(len(dataset[name]) for name in split_names) == 1500
    assert sum(len(get_subjects(dataset, name)) for name in split_names) == 150


def test_redraw_gives_the_splits_of_a_source_without_any():
    source_splits = {"train": make_split(range(300)), "test": make_split(range(300, 500))}
    expected = prepare_splits({"train": make_split(range(500))})

    dataset = prepare_splits(source_splits, splits="redraw")

    assert np.array_equal(dataset.split_ids, expected.split_ids)


def test_exports_keep_the_source_splits_after_a_redraw(source_with_shared_subjects):
    dataset = prepare_splits(source_with_shared_subjects, splits="redraw")

    exported = dataset.to_source_dataset()

    assert np.array_equal(exported["test"].images, source_with_shared_subjects["test"].images)


def test_class_that_loses_its_training_images_is_reported_with_the_cause():
    source_splits = {
        "train": make_split(range(301), [0, 1] * 150 + [2]),
        "validation": make_split(range(400, 430)),
        "test": make_split(range(300, 330)),
    }

    dataset = prepare_splits(source_splits)

    assert any("(c)" in note and "data.splits: redraw" in note for note in dataset.notes)


def test_label_budget_is_divided_between_train_and_validation(few_label_dataset):
    assert len(few_label_dataset["train"]) == 40
    assert len(few_label_dataset["validation"]) == 10
    assert (few_label_dataset.samples.labels != NO_LABEL).sum() == 50 + 100  # and the test split


def test_label_budget_keeps_a_rare_class_in_training(few_label_dataset):
    assert set(few_label_dataset["train"].labels) == {0, 1, 2}


def test_images_with_hidden_labels_are_unlabelled_or_held_out(few_label_dataset):
    holdout_count = len(few_label_dataset.unlabelled_holdout_indices)

    assert len(few_label_dataset["unlabelled"]) == 1950 - holdout_count
    assert holdout_count == pytest.approx(0.2 * 1950, rel=0.2)


def test_exports_keep_the_hidden_labels(few_label_dataset):
    exported = few_label_dataset.to_source_dataset()

    assert exported["train"].labels.tolist() == IMBALANCED_LABELS


def test_class_missing_from_a_split_is_reported():
    dataset = prepare_splits({"train": make_split(range(600)), "test": make_split([900, 901])})

    assert dataset.notes == ["Classes with no test image: c."]


@pytest.mark.parametrize(
    ("image_count", "labels", "options", "expected_reason", "expected_pattern"),
    [
        (2, None, {}, "training_images_held_out", "so few distinct images"),
        (300, None, {"test": 1e-9}, "empty_split", "too few distinct images"),
        (300, None, {"group": "s"}, "empty_split", "too few groups"),
        (300, None, {"group": "s", "test": 0.999}, "training_images_held_out", "so few groups"),
        (300, None, {"group": "capture_time"}, "no_capture_times", "EXIF"),
        (300, None, {"group": "patient"}, "group_pattern_unmatched", "patient.*s0_0"),
        (300, None, {"labels": 3}, "too_few_labels", "at least 4"),
        (300, [1] * 300, {}, "single_class", "one class"),
    ],
)
def test_unusable_source_is_rejected(
    image_count, labels, options, expected_reason, expected_pattern
):
    source_splits = {"train": make_split(range(image_count), labels)}

    with pytest.raises(StillhouseError, match=expected_pattern) as raised:
        prepare_splits(source_splits, **options)

    assert raised.value.reason == expected_reason


@pytest.mark.parametrize("seed", range(5))
def test_rare_classes_get_validation_images_and_keep_training_images(seed):
    labels = [0] * 500 + [1] * 12 + [2] * 3
    source_splits = {"train": make_split(range(515), labels), "test": make_split(range(600, 630))}

    dataset = prepare_splits(source_splits, seed=seed)

    validation_counts = np.bincount(dataset.get_labels("validation"), minlength=3)
    train_counts = np.bincount(dataset.get_labels("train"), minlength=3)
    assert validation_counts[1] >= 3
    assert train_counts[1] >= 6
    assert train_counts[2] >= 1
