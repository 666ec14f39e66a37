import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import stillhouse
from stillhouse.config.data import ReadOptions
from stillhouse.data.load import load_source
from stillhouse.data.preparation.near_duplicates import compute_perceptual_hashes
from stillhouse.data.preprocessing import DecodeOptions
from stillhouse.data.training_manifest import save_training_manifest
from stillhouse.utils.errors import StillhouseError

MODEL = "models/flat.onnx"
EVALUATE_COMMAND = [Path(sys.executable).with_name("stillhouse"), "evaluate", MODEL]
IDENTIFY_OPTIONS = DecodeOptions(compute_digests=True, compute_thumbnails=True)


def save_source(classes, **splits):
    stillhouse.save(stillhouse.Dataset(classes, splits), "source", "parquet")
    return "source"


@pytest.fixture
def reversed_source(prepared_dataset):
    """A source with the class order reversed, and five of the model's class 0 mislabelled."""
    test_split = prepared_dataset["test"]
    labels = 3 - test_split.labels
    mislabelled_indices = (test_split.labels == 0).nonzero()[0][:5]
    labels[mislabelled_indices] = 0
    return save_source(
        prepared_dataset.classes[::-1],
        train=prepared_dataset["train"],
        test=replace(test_split, labels=labels),
    )


@pytest.fixture
def source_with_unknown_class(prepared_dataset):
    return save_source([*prepared_dataset.classes[:3], "lynx"], test=prepared_dataset["test"])


@pytest.mark.parametrize(
    ("split", "expected_splits", "expected_image_count"),
    [(None, ["test"], 200), ("all", ["train", "test"], 800)],
)
def test_split_option_selects_the_images(
    reversed_source, split, expected_splits, expected_image_count
):
    evaluation = stillhouse.evaluate(MODEL, reversed_source, split=split, include_training=True)

    assert evaluation.splits == expected_splits
    assert evaluation.images == expected_image_count


def test_classes_are_matched_by_name(prepared_dataset, reversed_source):
    predicted_class, *_, labelled_class = prepared_dataset.classes

    evaluation = stillhouse.evaluate(MODEL, reversed_source)

    assert evaluation.confusions[0] == (labelled_class, predicted_class, 5)
    assert evaluation.classes[labelled_class].recall < 0.95
    assert evaluation.classes[predicted_class].precision < 0.95


def test_accuracy_matches_the_confusions_and_lies_in_its_interval(reversed_source):
    evaluation = stillhouse.evaluate(MODEL, reversed_source)

    error_count = sum(count for _, _, count in evaluation.confusions)
    low, high = evaluation.interval
    assert evaluation.accuracy == 1 - error_count / 200
    assert low < evaluation.accuracy < high


def test_command_notes_a_class_that_the_model_lacks(source_with_unknown_class):
    command = [*EVALUATE_COMMAND, source_with_unknown_class]

    output = subprocess.check_output(command, encoding="utf-8")

    assert "The model has no output for lynx" in output


def test_command_prints_json(source_with_unknown_class):
    output = subprocess.check_output([*EVALUATE_COMMAND, source_with_unknown_class, "--json"])

    evaluation = json.loads(output)
    assert list(evaluation) == [
        "splits",
        "images",
        "accuracy",
        "interval",
        "balanced_accuracy",
        "classes",
        "confusions",
        "notes",
        "training_images",
        "include_training",
    ]
    lynx_score = evaluation["classes"]["lynx"]
    assert list(lynx_score) == ["images", "precision", "recall"]
    assert (lynx_score["recall"], lynx_score["precision"]) == (0, None)


def test_source_without_a_shared_class_is_rejected(prepared_dataset):
    source = save_source(list("abcd"), test=prepared_dataset["test"])

    with pytest.raises(StillhouseError, match="a, b, c") as error:
        stillhouse.evaluate(MODEL, source)

    assert error.value.reason == "class_mismatch"


def test_missing_split_is_rejected(source_with_unknown_class):
    with pytest.raises(StillhouseError, match="validation") as error:
        stillhouse.evaluate(MODEL, source_with_unknown_class, split="validation")

    assert error.value.reason == "no_labelled_images"


@pytest.fixture
def recorded_dataset(prepared_dataset):
    """Give the prepared dataset a training manifest, as the prepare stage would compute it."""
    stillhouse.save(prepared_dataset.to_source_dataset(), "all-images", "parquet")
    samples = load_source("all-images", IDENTIFY_OPTIONS, ReadOptions()).dataset["train"]
    save_training_manifest(
        replace(
            prepared_dataset,
            samples=replace(prepared_dataset.samples, digests=samples.digests),
            perceptual_hashes=compute_perceptual_hashes(samples.thumbnails),
            duplicate_group_ids=np.arange(len(samples)),
        )
    )
    return prepared_dataset


def test_training_images_are_left_out_and_counted(recorded_dataset):
    evaluation = stillhouse.evaluate(MODEL, "all-images")

    assert (evaluation.images, evaluation.training_images) == (400, 600)


def test_include_training_evaluates_and_counts_them(recorded_dataset):
    evaluation = stillhouse.evaluate(MODEL, "all-images", include_training=True)

    assert (evaluation.images, evaluation.training_images) == (1000, 600)


def test_source_of_edited_training_images_is_rejected(recorded_dataset):
    train_split = recorded_dataset["train"]
    brightened_split = replace(train_split, images=train_split.images + 3, digests=None)
    source = save_source(recorded_dataset.classes, train=brightened_split)

    with pytest.raises(StillhouseError, match="--include-training") as error:
        stillhouse.evaluate(MODEL, source)

    assert error.value.reason == "only_training_images"


def test_command_says_how_many_training_images_it_left_out(recorded_dataset):
    output = subprocess.check_output([*EVALUATE_COMMAND, "all-images"], encoding="utf-8")

    assert "of 400 images" in output
    assert "Left out: 600 training images" in output


def test_command_warns_beside_the_accuracy_without_a_training_record(
    recorded_dataset, tmp_path, monkeypatch
):
    source = Path("all-images").resolve()
    shutil.copy(MODEL, tmp_path / "copy.onnx")
    monkeypatch.chdir(tmp_path)

    output = subprocess.check_output([*EVALUATE_COMMAND[:2], "copy.onnx", source], encoding="utf-8")

    accuracy_line, next_line, *_ = output[output.index("Accuracy:") :].splitlines()
    assert "of 1,000 images" in accuracy_line
    assert "without a training record" in next_line
