"""Exported files, read as third-party loaders read them, without Stillhouse's own readers."""

import io
import pickle
import pickletools
import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.factories import (
    compute_masked_crc,
    encode_example,
    encode_idx,
    encode_image,
    make_dataset,
    make_random_images,
    write_file,
)

import stillhouse
from stillhouse import StillhouseError

INT64_LIST_FIELD = 3
PADDLEPADDLE_KEYS = {"train_x", "train_y", "test_x", "test_y"}


def test_ibm_federated_learning_reads_the_pickles(tmp_path):
    dataset = make_dataset()

    stillhouse.save(dataset, tmp_path, "pickle")

    for name, split in dataset.splits.items():
        images, labels = pickle.loads((tmp_path / f"{name}.pkl").read_bytes())
        np.testing.assert_array_equal(images, split.images[..., 0], strict=True)
        np.testing.assert_array_equal(labels, split.labels, strict=True)
        assert images.flags.writeable


def test_pickles_are_compatible_with_numpy_1_and_protocol_4(tmp_path):
    dataset = make_dataset()

    stillhouse.save(dataset, tmp_path, "pickle")

    for name in dataset.splits:
        operations = list(pickletools.genops((tmp_path / f"{name}.pkl").read_bytes()))
        global_names = {argument for opcode, argument, _ in operations if "GLOBAL" in opcode.name}
        assert global_names == {"numpy ndarray", "numpy dtype"}  # the same in numpy 1 and 2
        assert max(opcode.proto for opcode, _, _ in operations) <= 4


def read_like_torchvision(split_directory):
    """Return `{file stem: (label, pixels)}`, numbering the classes in string order."""
    samples = {}
    class_directories = sorted(split_directory.iterdir(), key=str)
    for label, class_directory in enumerate(class_directories):
        for path in class_directory.glob("*.png"):
            samples[path.stem] = (label, np.asarray(Image.open(path)).tolist())
    return samples


@pytest.mark.parametrize("classes", [12, ["zebra", "T-shirt/top", "ant"], ["ant", "bee"]])
def test_fate_and_torchvision_infer_the_same_label_order(tmp_path, classes):
    dataset = make_dataset(classes)

    stillhouse.save(dataset, tmp_path, "imagefolder")

    for name, split in dataset.splits.items():
        samples = read_like_torchvision(tmp_path / name)
        expected = {
            image_id: (label, image[..., 0].tolist())
            for image_id, label, image in zip(split.ids, split.labels, split.images, strict=True)
        }
        assert samples == expected


def test_dynet_reads_the_four_official_idx_files(tmp_path):
    dataset = make_dataset()

    stillhouse.save(dataset, tmp_path, "idx")

    for prefix, split in (("train", dataset["train"]), ("t10k", dataset["test"])):
        images = (tmp_path / f"{prefix}-images-idx3-ubyte").read_bytes()
        labels = (tmp_path / f"{prefix}-labels-idx1-ubyte").read_bytes()
        assert images == struct.pack(">4I", 2051, len(split), 28, 28) + split.images.tobytes()
        assert labels == encode_idx(split.labels.astype(np.uint8))


def assert_paddlepaddle_arrays(arrays, dataset, images_shape):
    for name, split in dataset.splits.items():
        expected_images = (split.images.astype(np.float32) / 255 * 2 - 1).reshape(images_shape)
        np.testing.assert_array_equal(arrays[f"{name}_x"], expected_images, strict=True)
        np.testing.assert_array_equal(arrays[f"{name}_y"], split.labels[:, None], strict=True)


def test_paddlepaddle_reads_flat_images_without_soft_labels(tmp_path):
    dataset = make_dataset()

    stillhouse.save(dataset, tmp_path / "mnist.npz", "npz")

    with np.load(tmp_path / "mnist.npz") as arrays:
        assert set(arrays) == PADDLEPADDLE_KEYS
        assert_paddlepaddle_arrays(arrays, dataset, (-1, 784))


def test_paddlepaddle_reads_channels_first_images_with_soft_labels(tmp_path):
    dataset = make_dataset()
    soft_labels = np.full((24, 10), 0.1, np.float32)
    dataset.splits["train"] = replace(dataset["train"], soft_labels=soft_labels)

    stillhouse.save(dataset, tmp_path / "mnist_soft_3.0.npz", "npz")

    with np.load(tmp_path / "mnist_soft_3.0.npz") as arrays:
        assert set(arrays) == PADDLEPADDLE_KEYS | {"train_y_soft"}
        np.testing.assert_array_equal(arrays["train_y_soft"], soft_labels, strict=True)
        assert_paddlepaddle_arrays(arrays, dataset, (-1, 1, 28, 28))


def read_varint(stream):
    value = 0
    shift = 0
    while True:
        [byte] = stream.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
        shift += 7


def iter_protobuf_fields(message):
    """Yield the number and the bytes of each field. All fields must be length-delimited."""
    stream = io.BytesIO(message)
    while tag := stream.read(1):
        yield tag[0] >> 3, stream.read(read_varint(stream))


def parse_example(record):
    """Return the features of a tf.train.Example. Each is bytes or an integer below 128."""
    features_message = dict(iter_protobuf_fields(record))[1]
    features = {}
    for _, entry in iter_protobuf_fields(features_message):
        entry_fields = dict(iter_protobuf_fields(entry))
        list_type, value_list = next(iter_protobuf_fields(entry_fields[2]))
        value = dict(iter_protobuf_fields(value_list))[1]
        features[entry_fields[1].decode()] = value[0] if list_type == INT64_LIST_FIELD else value
    return features


def iter_examples(path):
    stream = io.BytesIO(path.read_bytes())
    while length := stream.read(8):
        length_crc = stream.read(4)
        assert length_crc == compute_masked_crc(length)
        record = stream.read(int.from_bytes(length, "little"))
        record_crc = stream.read(4)
        assert record_crc == compute_masked_crc(record)
        yield parse_example(record)


@pytest.fixture
def exported_dataset(tmp_path):
    """A dataset with train and test splits, saved to `tmp_path` as TFRecord shards."""
    dataset = make_dataset(["ant", "bee", "cat"])
    stillhouse.save(dataset, tmp_path, "tfrecord")
    return dataset


@pytest.mark.parametrize(("glob", "split_name"), [("train-*", "train"), ("validation-*", "test")])
def test_inception_finds_shards_by_glob_with_one_based_labels(
    tmp_path, exported_dataset, glob, split_name
):
    split = exported_dataset[split_name]

    examples = [example for path in sorted(tmp_path.glob(glob)) for example in iter_examples(path)]

    records = zip(examples, split.images, split.labels, split.ids, strict=True)
    for example, image, label, image_id in records:
        assert np.array_equal(Image.open(io.BytesIO(example["image/encoded"])), image[..., 0])
        assert example["image/class/label"] == label + 1
        assert example["image/class/text"].decode() == exported_dataset.classes[label]
        assert example["image/filename"].decode() == image_id
        assert [example[f"image/{key}"] for key in ("height", "width", "channels")] == [28, 28, 1]
        assert example["image/format"] == b"PNG"
        assert example["image/colorspace"] == b"GRAY"


@pytest.mark.usefixtures("exported_dataset")
def test_test_split_in_validation_shards_loads_as_test_without_a_manifest(tmp_path):
    (tmp_path / "stillhouse.json").unlink()

    dataset = stillhouse.load(tmp_path)

    assert list(dataset.splits) == ["train", "test"]


@pytest.mark.usefixtures("exported_dataset")
def test_shards_reports_subsets_files_and_counts(tmp_path):
    shards = stillhouse.shards(tmp_path)

    assert shards.subsets == ["train", "validation"]
    assert shards.num_classes == 3
    assert [path.name for path in shards.files("train")] == ["train-00000-of-00001"]
    assert shards.examples_per_epoch("validation") == 12


def test_shards_streams_decoded_records(tmp_path, exported_dataset):
    expected = exported_dataset["train"]

    images, labels, ids = zip(*stillhouse.shards(tmp_path).records("train"), strict=True)

    assert np.array_equal(images, expected.images)
    assert list(labels) == list(expected.labels)
    assert list(ids) == list(expected.ids)


def test_missing_subset_error_names_the_convert_command(tmp_path):
    shards = stillhouse.shards(tmp_path / "missing")

    with pytest.raises(StillhouseError, match=r"no train shards.*stillhouse convert") as exc_info:
        shards.records("train")

    assert exc_info.value.reason == "missing_subset"


@pytest.mark.parametrize("label_offset", [0, 1])
def test_shards_and_load_agree_on_third_party_labels(tmp_path, label_offset):
    image = encode_image(make_random_images(4, 4))
    records = [
        encode_example({"image/encoded": image, "image/class/label": label + label_offset})
        for label in (1, 0)
    ]
    write_file(tmp_path / "train-00000-of-00001", b"".join(records))

    shards = stillhouse.shards(tmp_path)
    labels = [record.label for record in shards.records("train")]
    dataset = stillhouse.load(tmp_path)

    assert labels == [1, 0]
    assert shards.classes == ["0", "1"]
    assert dataset.classes == ["0", "1"]
