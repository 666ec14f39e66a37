import csv
import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax

import stillhouse
from stillhouse.artifacts.predictions import get_predictions_path, load_predictions
from stillhouse.config.data import ReadOptions
from stillhouse.data.load import load_source
from stillhouse.data.preprocessing import DecodeOptions
from stillhouse.inference.predictor import load_predictor
from stillhouse.utils.errors import StillhouseError

MODEL = "models/flat.onnx"
EXAMPLE_SCRIPT = Path(__file__).parents[2] / "examples" / "classify.py"


@pytest.fixture
def photo_classes(prepared_dataset):
    """Write four test images of different sizes to photos/, and return their class names."""
    Path("photos").mkdir()
    for index, image in enumerate(prepared_dataset["test"].images[:4]):
        Image.fromarray(image).resize((50 + 3 * index, 60)).save(f"photos/{index}.jpg", quality=95)
    return [prepared_dataset.classes[label] for label in prepared_dataset.get_labels("test")[:4]]


@pytest.fixture
def truncated_photo(photo_classes):
    Path("photos/truncated.jpg").write_bytes(b"\xff\xd8\xff")


def run_predict_command(*arguments, check=True):
    command = [Path(sys.executable).with_name("stillhouse"), "predict", MODEL, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=check)


def parse_csv_output(process):
    return list(csv.DictReader(process.stdout.splitlines()))


def list_confidences(predictions):
    return [prediction.confidence for prediction in predictions]


def test_every_export_has_the_documented_signature(prepared_dataset):
    sessions = [onnxruntime.InferenceSession(path) for path in Path("models").glob("*.onnx")]

    assert len(sessions) == 9
    for session in sessions:
        (images,) = session.get_inputs()
        (logits,) = session.get_outputs()
        metadata = session.get_modelmeta().custom_metadata_map
        assert (images.name, images.type) == ("images", "tensor(uint8)")
        assert images.shape == ["N", 12, 10, 3]
        assert logits.name == "logits"
        assert json.loads(metadata["classes"]) == prepared_dataset.classes


@pytest.mark.parametrize("filename", ["conv.onnx", "conv.safetensors"])
def test_predictions_match_those_of_the_training_stage(prepared_dataset, filename):
    classes = prepared_dataset.classes
    test_split = prepared_dataset["test"]
    stillhouse.save(stillhouse.Dataset(classes, {"test": test_split}), "source", "parquet")
    test_logits = load_predictions(get_predictions_path("conv"))[0].test_logits

    predictions = stillhouse.predict(f"models/{filename}", "source")

    ids, labels, _ = zip(*predictions, strict=True)
    assert list(labels) == [classes[label] for label in test_logits.argmax(1)]
    assert list(ids) == list(test_split.ids)


def test_memory_use_is_below_the_size_of_the_decoded_source(prepared_dataset):
    image = prepared_dataset["test"].images[0]
    predictor = load_predictor(Path(MODEL))
    large_predictor = replace(
        predictor,
        dataset_image_size=(512, 512),
        input_statistics_range=(),
        compute_logits=lambda images: np.zeros((len(images), 4), np.float32),
    )
    image_count = 600
    Path("photos").mkdir()
    for index in range(image_count):
        Image.fromarray(image).save(f"photos/{index}.png")

    tracemalloc.start()
    try:
        large_predictor.predict_source(
            "photos", ReadOptions(), unreadable="fail", read_labels=False
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < image_count * 512 * 512 * 3 / 2


def test_onnx_runtime_writes_no_telemetry(photo_classes, tmp_path):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    code = f"import stillhouse; stillhouse.predict('{MODEL}', 'photos')"

    subprocess.run([sys.executable, "-c", code], env={"HOME": str(home_directory)}, check=True)

    assert not list(home_directory.rglob("*"))


def test_command_classifies_files_and_directories(photo_classes):
    rows = parse_csv_output(run_predict_command("photos/0.jpg", "photos"))

    indices = [0, 0, 1, 2, 3]
    assert [row["id"] for row in rows] == [f"photos/{index}.jpg" for index in indices]
    assert [row["class"] for row in rows] == [
        photo_classes[index].replace("=", "'=") for index in indices
    ]


def test_example_script_classifies_a_file(photo_classes):
    command = [sys.executable, EXAMPLE_SCRIPT, MODEL, "photos/3.jpg"]

    output = subprocess.check_output(command, encoding="utf-8")

    assert output.strip() == photo_classes[3]


def test_command_fails_on_an_unreadable_image_and_names_the_option(truncated_photo):
    process = run_predict_command("photos", check=False)

    assert process.returncode != 0
    assert "--unreadable skip" in process.stderr


def test_command_reports_a_skipped_image_on_stderr(truncated_photo):
    process = run_predict_command("photos", "--unreadable", "skip")

    assert len(process.stdout.splitlines()) == 5
    assert process.stderr.startswith("Skipped truncated.jpg")


@pytest.mark.parametrize(
    ("model", "expected_reason"),
    [
        ("models/none.onnx", "model_not_found"),
        ("photos/0.jpg", "invalid_model_file"),
        ("data/soft_labels.safetensors", "wrong_artifact_kind"),
    ],
)
def test_invalid_model_file_is_rejected_by_name(photo_classes, model, expected_reason):
    with pytest.raises(StillhouseError, match=model) as error:
        stillhouse.predict(model, "photos")

    assert error.value.reason == expected_reason


def test_placeholder_file_is_rejected_with_its_own_reason(tmp_path):
    path = tmp_path / "small.onnx"
    path.write_text("In int8 this model loses too much accuracy. Use the file without -int8.\n")

    with pytest.raises(StillhouseError, match=r"small\.onnx") as error:
        load_predictor(path)

    assert error.value.reason == "int8_not_available"


def test_float_array_is_rejected(prepared_dataset):
    with pytest.raises(StillhouseError, match=r"float64.*uint8") as error:
        stillhouse.predict(MODEL, np.zeros((2, 12, 10, 3)))

    assert error.value.reason == "invalid_image_array"


def test_ids_keep_the_file_extension(photo_classes):
    Path("photos/0.jpeg").write_bytes(Path("photos/0.jpg").read_bytes())

    predictions = stillhouse.predict(MODEL, "photos")

    ids = [prediction.id for prediction in predictions]
    assert ids == ["0.jpeg", "0.jpg", "1.jpg", "2.jpg", "3.jpg"]


def test_predictions_below_min_confidence_have_no_label(photo_classes):
    predictions = stillhouse.predict(MODEL, "photos/1.jpg", top=4, min_confidence=0.4)

    assert [prediction.label for prediction in predictions] == [photo_classes[1], None, None, None]
    assert sum(list_confidences(predictions)) == pytest.approx(1)


def test_command_leaves_classes_below_min_confidence_empty(photo_classes):
    rows = parse_csv_output(run_predict_command("photos", "--top=2", "--min-confidence=0.4"))

    assert len(rows) == 4
    assert all(row["class"] for row in rows)
    assert not any(row["class_2"] for row in rows)


def test_top_above_the_class_count_is_rejected(photo_classes):
    with pytest.raises(StillhouseError, match="1 to 4") as error:
        stillhouse.predict(MODEL, "photos", top=5)

    assert error.value.reason == "invalid_argument"


def test_onnx_and_safetensors_files_have_the_same_calibration(prepared_dataset):
    images = prepared_dataset["test"].images

    onnx_predictions = stillhouse.predict("models/conv.onnx", images)
    torch_predictions = stillhouse.predict("models/conv.safetensors", images)

    assert load_predictions(get_predictions_path("conv"))[0].temperature != 1
    assert list_confidences(onnx_predictions) == pytest.approx(
        list_confidences(torch_predictions), abs=1e-3
    )


@pytest.fixture
def mixed_images(prepared_dataset):
    """Three blank frames, binary noise, and then 20 test images."""
    blank_images = [np.full((12, 10, 3), value, np.uint8) for value in (0, 90, 255)]
    noise = 255 * np.random.default_rng(0).integers(0, 2, (12, 10, 3), np.uint8)
    return np.stack([*blank_images, noise, *prepared_dataset["test"].images[:20]])


def test_predictions_equal_the_deployed_files_on_any_input(prepared_dataset, mixed_images):
    (logits,) = onnxruntime.InferenceSession(MODEL).run(None, {"images": mixed_images})

    _, labels, confidences = zip(*stillhouse.predict(MODEL, mixed_images), strict=True)

    assert list(labels) == [prepared_dataset.classes[label] for label in logits.argmax(1)]
    assert confidences == pytest.approx(softmax(logits, axis=1).max(1), abs=1e-6)


def test_only_out_of_distribution_images_are_flagged(mixed_images):
    predictions = stillhouse.predict(MODEL, mixed_images)

    flags = [prediction.is_out_of_distribution for prediction in predictions]
    assert flags == [True] * 4 + [False] * 20


def test_any_min_confidence_rejects_out_of_distribution_images(mixed_images):
    predictions = stillhouse.predict(MODEL, mixed_images, min_confidence=0.01)

    assert [prediction.label is None for prediction in predictions] == [True] * 4 + [False] * 20


def test_command_flags_a_black_frame_in_a_column_and_on_stderr(prepared_dataset):
    Image.new("RGB", (10, 12)).save("black.png")
    Image.fromarray(prepared_dataset["test"].images[0]).save("band.png")

    process = run_predict_command("black.png", "band.png", "--flag-out-of-distribution")

    assert [row["out_of_distribution"] for row in parse_csv_output(process)] == ["true", "false"]
    assert "1 of 2 images (black.png)" in process.stderr


@pytest.fixture
def large_jpeg_split(prepared_dataset):
    """Write large.jpg, and return it as the prepare stage decodes it."""
    Image.fromarray(prepared_dataset["test"].images[0]).resize((1100, 900)).save("large.jpg")
    decode_options = DecodeOptions((12, 10), "crop", 3, compute_digests=True, use_jpeg_draft=True)
    (split,) = load_source("large.jpg", decode_options, ReadOptions()).dataset.splits.values()
    return split


def test_jpeg_draft_does_not_change_the_digest_that_assigns_a_split(large_jpeg_split):
    (full_split,) = stillhouse.load("large.jpg", size=(12, 10), digests=True).splits.values()

    assert large_jpeg_split.digests == full_split.digests


def test_large_jpeg_is_decoded_as_in_training(large_jpeg_split):
    expected = load_predictor(Path(MODEL)).predict_top_k(large_jpeg_split.images, top_k=1)

    (prediction,) = stillhouse.predict(MODEL, "large.jpg")

    assert prediction.confidence == expected.confidences.item()
