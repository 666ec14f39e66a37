"""Each binary format, as other tools write it."""

import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.factories import (
    encode_example,
    encode_idx,
    encode_image,
    get_label_names,
    get_load_error,
    make_random_images,
    write_file,
)

import stillhouse

IMAGES = make_random_images(3, 4, 4)
IMAGES[0, 0, :2] = 0, 255
FLAT_IMAGES = IMAGES.reshape(3, 16)
LABELS = np.array([2, 0, 1], np.uint8)


def assert_has_samples(dataset, *split_names):
    """Assert that each split, by default only train, holds IMAGES and LABELS."""
    assert list(dataset.splits) == list(split_names or ["train"])
    for name, split in dataset.splits.items():
        np.testing.assert_array_equal(split.images, IMAGES[..., None], strict=True)
        if name == "unlabelled":
            assert split.labels is None
        else:
            assert split.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("type_code", "dtype"), [(8, "u1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")]
)
def test_idx_of_each_dtype_loads_from_its_directory_or_its_file(tmp_path, type_code, dtype):
    content = gzip.compress(encode_idx(IMAGES.astype(dtype), type_code))
    images_path = write_file(tmp_path / "t10k-images-idx3-ubyte.gz", content)
    write_file(tmp_path / "t10k-labels-idx1-ubyte", encode_idx(LABELS.astype("i1"), 9))
    for source in (tmp_path, images_path):
        dataset = stillhouse.load(source)
        assert_has_samples(dataset, "test")


def test_idx_beside_its_compressed_copy_is_read_once(tmp_path):
    for name, array in (("train-images-idx3-ubyte", IMAGES), ("train-labels-idx1-ubyte", LABELS)):
        write_file(tmp_path / "MNIST/raw" / name, encode_idx(array))
        write_file(tmp_path / "MNIST/raw" / f"{name}.gz", gzip.compress(encode_idx(array)))
    dataset = stillhouse.load(tmp_path)
    assert_has_samples(dataset)


def test_qmnist_has_the_class_in_column_0(tmp_path):
    write_file(tmp_path / "qmnist-test-images-idx3-ubyte", encode_idx(IMAGES))
    labels = np.column_stack([LABELS, np.full((3, 7), 2578)]).astype("i4")
    write_file(tmp_path / "qmnist-test-labels-idx2-int", encode_idx(labels, 12))
    dataset = stillhouse.load(tmp_path)
    assert_has_samples(dataset, "test")


@pytest.mark.parametrize(
    ("arrays", "split_names"),
    [
        (
            {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS},
            ["train", "test"],
        ),
        ({"val_images": IMAGES, "val_labels": LABELS[:, None]}, ["validation"]),
        ({"x": FLAT_IMAGES, "y": LABELS}, ["train"]),
        ({"X": np.asfortranarray(IMAGES / 255), "Y": np.eye(3)[LABELS]}, ["train"]),
        ({"train_x": IMAGES[:, None] / 127.5 - 1, "train_y": LABELS[:, None]}, ["train"]),
        ({"x": IMAGES}, ["unlabelled"]),
    ],
)
def test_npz_keys_determine_the_splits(tmp_path, arrays, split_names):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    dataset = stillhouse.load(tmp_path / "a.npz")
    assert_has_samples(dataset, *split_names)


def test_multi_label_npz_is_refused(tmp_path):
    labels = np.eye(14, dtype="u1")[LABELS]
    np.savez(tmp_path / "chest.npz", train_images=IMAGES, train_labels=labels)
    error = get_load_error(tmp_path / "chest.npz")
    assert error.reason == "multi_label"


def test_labels_under_an_unknown_npz_key_are_not_dropped(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES, answers=LABELS)
    error = get_load_error(tmp_path / "a.npz")
    assert error.reason == "unknown_array_keys"
    assert "answers" in str(error)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(("divisor", "shift"), [(255, 0), (256, 0), (127.5, 1), (128, 1), (1, 0)])
def test_float_pixels_are_restored_exactly(tmp_path, dtype, divisor, shift):
    pixels = np.arange(256).reshape(1, 16, 16)
    np.savez(tmp_path / "a.npz", x=(pixels / divisor - shift).astype(dtype), y=[0])
    dataset = stillhouse.load(tmp_path / "a.npz")
    assert dataset["train"].images.ravel().tolist() == list(range(256))


def test_splits_share_one_pixel_scale(tmp_path):
    images = {"x_train": IMAGES / 127.5 - 1, "x_test": np.full(IMAGES.shape, 0.2)}
    np.savez(tmp_path / "a.npz", **images, y_train=LABELS, y_test=LABELS)
    dataset = stillhouse.load(tmp_path / "a.npz")
    assert (dataset["test"].images == 153).all()


@pytest.mark.parametrize(
    ("images", "expected_range"),
    [
        ((IMAGES / 255 - 0.1307) / 0.3081, "-0.4242 to 2.821"),
        (IMAGES / 255 - 0.5, "-0.5 to 0.5"),
        (IMAGES * np.nan, "nan"),
    ],
)
def test_standardized_floats_are_refused_with_their_range(tmp_path, images, expected_range):
    np.savez(tmp_path / "a.npz", x=images, y=LABELS)
    error = get_load_error(tmp_path / "a.npz")
    assert error.reason == "ambiguous_pixel_range"
    assert expected_range in str(error)


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_pair_loads(tmp_path, protocol):
    path = write_file(tmp_path / "a.pkl", pickle.dumps((IMAGES, list(LABELS)), protocol))
    dataset = stillhouse.load(path)
    assert_has_samples(dataset)


@pytest.mark.parametrize("protocol", range(6))
def test_three_pickled_pairs_are_three_splits(tmp_path, protocol):
    content = pickle.dumps([(FLAT_IMAGES / np.float32(256), LABELS)] * 3, protocol)
    dataset = stillhouse.load(write_file(tmp_path / "mnist.pkl.gz", gzip.compress(content)))
    assert_has_samples(dataset, "train", "validation", "test")


@pytest.mark.parametrize("make_key", [str, str.encode])
def test_cifar_batches_load_in_order_with_their_class_names(tmp_path, make_key):
    images = make_random_images(2, 32, 32, 3)
    rows = images.transpose(0, 3, 1, 2).reshape(2, 3072)
    labels_by_file = {"data_batch_2": [0, 1], "data_batch_10": [2, 2], "test_batch": [1, 1]}
    for name, labels in labels_by_file.items():
        batch = {make_key("data"): rows, make_key("labels"): labels}
        write_file(tmp_path / name, pickle.dumps(batch))
    metadata = {make_key("label_names"): list(map(make_key, "xyz"))}
    write_file(tmp_path / "batches.meta", pickle.dumps(metadata))
    write_file(tmp_path / "readme.html", "<html>")
    dataset = stillhouse.load(tmp_path)
    assert get_label_names(dataset) == list("xyzz")
    assert get_label_names(dataset, "test") == list("yy")
    assert np.array_equal(dataset["test"].images, images)


@pytest.fixture
def tfds_directory(tmp_path):
    records = [
        encode_example({"label": int(label), "image": encode_image(image)})
        for image, label in zip(IMAGES, LABELS, strict=True)
    ]
    write_file(tmp_path / "toys-test.tfrecord-00000-of-00001", b"".join(records))
    write_file(tmp_path / "label.labels.txt", "x\ny\nz\n")
    return tmp_path


def test_tfds_records_load_with_their_class_names(tfds_directory):
    dataset = stillhouse.load(tfds_directory)
    assert_has_samples(dataset, "test")
    assert dataset.classes == list("xyz")


def test_tfds_record_count_is_checked_against_dataset_info(tfds_directory):
    info = {"splits": [{"name": "test", "shardLengths": ["4"]}]}
    write_file(tfds_directory / "dataset_info.json", json.dumps(info))
    error = get_load_error(tfds_directory)
    assert error.reason == "image_count_mismatch"
    assert "3 images, but dataset_info.json says 4" in str(error)


def test_raw_records_of_the_old_mnist_script_load(tmp_path):
    shape = {"height": 4, "width": 4, "depth": 1}
    records = [
        encode_example({"image_raw": image.tobytes(), "label": int(label), **shape})
        for image, label in zip(IMAGES, LABELS, strict=True)
    ]
    dataset = stillhouse.load(write_file(tmp_path / "train.tfrecords", b"".join(records)))
    assert_has_samples(dataset)


def test_inception_records_load_despite_a_wrong_channel_count(tmp_path):
    records = [
        encode_example(
            {
                "image/channels": 3,
                "image/class/text": b"xyz"[label : label + 1],
                "image/class/label": label + 1,
                "image/encoded": encode_image(image),
                "image/filename": b"same.png",
            }
        )
        for image, label in zip(IMAGES, LABELS.tolist(), strict=True)
    ]
    write_file(tmp_path / "validation-00000-of-00001", b"".join(records))
    dataset = stillhouse.load(tmp_path)
    assert_has_samples(dataset, "validation")
    assert dataset.classes == list("xyz")
    assert len(set(dataset["validation"].ids)) == 3


@pytest.mark.parametrize("class_names", [None, ["z", "y", "x", "unused"]])
def test_hugging_face_parquet_loads_with_label_minus_1_as_unlabelled(tmp_path, class_names):
    images = [{"bytes": encode_image(image), "path": None} for image in IMAGES]
    info = {"features": {"label": {"names": class_names, "_type": "ClassLabel"}}}
    metadata = {"huggingface": json.dumps({"info": info})} if class_names else None
    for name, labels in (("train", LABELS), ("test", [-1] * 3)):
        table = pa.table({"image": images, "label": labels}, metadata=metadata)
        pq.write_table(table, tmp_path / f"{name}-00000-of-00001.parquet")
    dataset = stillhouse.load(tmp_path)
    assert_has_samples(dataset, "train", "unlabelled")
    assert dataset.classes == (class_names or list("012"))


@pytest.mark.parametrize(
    "columns",
    [
        {f"pixel{i}": FLAT_IMAGES[:, i].astype(int) for i in sorted(range(16), key=str)},
        {f"{i // 4 + 1}x{i % 4 + 1}": FLAT_IMAGES[:, i] / 255 for i in range(16)},
        {"pixels": FLAT_IMAGES.tolist()},
        {"image": IMAGES.tolist()},
    ],
)
def test_parquet_table_of_pixels_loads(tmp_path, columns):
    pq.write_table(pa.table({**columns, "label": LABELS}), tmp_path / "a.parquet")
    dataset = stillhouse.load(tmp_path / "a.parquet")
    assert_has_samples(dataset)


def test_parquet_string_labels_are_names_and_only_null_is_missing(tmp_path):
    table = pa.table({"image": IMAGES.tolist(), "label": ["-1", "20", None]})
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = stillhouse.load(tmp_path / "a.parquet")
    assert get_label_names(dataset) == ["-1", "20"]
    assert len(dataset["unlabelled"]) == 1
