"""Times another library's writer and reader for one format, used as its documentation shows.

    python formats.py FORMAT ARRAYS.npz EXPORT_DIRECTORY OUTPUT_DIRECTORY REPEAT_COUNT

It runs without Stillhouse, and prints the median seconds as one line of JSON. A writer takes uint8
images N×28×28 and int64 labels. A reader returns them, with the images in any shape.
"""

import json
import pickle
import shutil
import statistics
import struct
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

ImagesAndLabels = tuple[np.ndarray, np.ndarray]

IDX_UINT8_MAGIC = 0x0800  # the number of dimensions is added to it


def write_idx(images: np.ndarray, labels: np.ndarray, directory: Path) -> None:
    for filename, array in (("images", images), ("labels", labels.astype(np.uint8))):
        header = struct.pack(f">{1 + array.ndim}I", IDX_UINT8_MAGIC + array.ndim, *array.shape)
        with (directory / filename).open("wb") as file:
            file.write(header)
            array.tofile(file)


def read_idx(directory: Path) -> ImagesAndLabels:
    images = np.fromfile(directory / "train-images-idx3-ubyte", np.uint8, offset=16)
    labels = np.fromfile(directory / "train-labels-idx1-ubyte", np.uint8, offset=8)
    return images, labels.astype(np.int64)


def write_npz(images: np.ndarray, labels: np.ndarray, directory: Path) -> None:
    scaled_images = images.reshape(len(images), -1).astype(np.float32) / 127.5 - 1
    np.savez(directory / "data.npz", train_x=scaled_images, train_y=labels[:, None])


def read_npz(directory: Path) -> ImagesAndLabels:
    with np.load(directory / "data.npz") as arrays:
        images = np.rint((arrays["train_x"] + 1) * 127.5).astype(np.uint8)
        return images, arrays["train_y"][:, 0]


def write_pickle(images: np.ndarray, labels: np.ndarray, directory: Path) -> None:
    with (directory / "train.pkl").open("wb") as file:
        pickle.dump((images, labels), file)


def read_pickle(directory: Path) -> ImagesAndLabels:
    with (directory / "train.pkl").open("rb") as file:
        return pickle.load(file)


def write_imagefolder(images: np.ndarray, labels: np.ndarray, directory: Path) -> None:
    import torch
    from torchvision.io import write_png

    for label in set(labels.tolist()):
        (directory / str(label)).mkdir()
    for index, (image, label) in enumerate(zip(torch.from_numpy(images), labels, strict=True)):
        write_png(image[None], f"{directory}/{label}/{index}.png")


def read_imagefolder(directory: Path) -> ImagesAndLabels:
    import torch
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image

    dataset = ImageFolder(directory / "train", loader=decode_image)
    # With the default start method, forkserver, each worker would import torch again.
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=1024, num_workers=2, multiprocessing_context="fork"
    )
    image_batches, label_batches = zip(*loader, strict=True)
    return torch.cat(image_batches).numpy(), torch.cat(label_batches).numpy()


def write_tfrecord(images: np.ndarray, labels: np.ndarray, directory: Path) -> None:
    import tensorflow as tf

    protos = tf.train
    pngs = tf.io.encode_png(images[..., None]).numpy()  # the whole batch in one call
    with tf.io.TFRecordWriter(str(directory / "train-00000-of-00001")) as writer:
        for png, label in zip(pngs, labels.tolist(), strict=True):
            features = {
                "image/encoded": protos.Feature(bytes_list=protos.BytesList(value=[png])),
                "image/class/label": protos.Feature(int64_list=protos.Int64List(value=[label + 1])),
            }
            example = protos.Example(features=protos.Features(feature=features))
            writer.write(example.SerializeToString())


def read_tfrecord(directory: Path) -> ImagesAndLabels:
    import tensorflow as tf

    feature_spec = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse_record(record: Any) -> Any:
        example = tf.io.parse_single_example(record, feature_spec)
        return tf.io.decode_png(example["image/encoded"]), example["image/class/label"] - 1

    records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(f"{directory}/train-*")))
    batches = records.map(parse_record, tf.data.AUTOTUNE).batch(1024).prefetch(tf.data.AUTOTUNE)
    image_batches, label_batches = zip(*batches.as_numpy_iterator(), strict=True)
    return np.concatenate(image_batches), np.concatenate(label_batches)


def write_csv(images: np.ndarray, labels: np.ndarray, directory: Path) -> None:
    import pandas

    table = pandas.DataFrame(images.reshape(len(images), -1)).add_prefix("pixel")
    table.insert(0, "label", labels)
    table.to_csv(directory / "train.csv", index=False)


def read_csv(directory: Path) -> ImagesAndLabels:
    import pandas

    table = pandas.read_csv(directory / "train.csv", dtype=np.uint8).to_numpy()
    return table[:, 1:], table[:, 0].astype(np.int64)


def write_parquet(images: np.ndarray, labels: np.ndarray, directory: Path) -> None:
    import datasets

    datasets.disable_progress_bars()
    label_feature = datasets.ClassLabel(num_classes=int(labels.max()) + 1)
    features = datasets.Features({"image": datasets.Image(), "label": label_feature})
    dataset = datasets.Dataset.from_dict({"image": list(images), "label": labels}, features)
    dataset.to_parquet(directory / "train-00000-of-00001.parquet")


def read_parquet(directory: Path) -> ImagesAndLabels:
    import datasets

    datasets.disable_progress_bars()
    # Its cache stays warm between repeats, which favours this baseline.
    columns = datasets.load_dataset(str(directory), split="train").with_format("numpy")[:]
    return columns["image"], columns["label"]


WRITER_AND_READER_BY_FORMAT = {
    "idx": (write_idx, read_idx),
    "npz": (write_npz, read_npz),
    "pickle": (write_pickle, read_pickle),
    "imagefolder": (write_imagefolder, read_imagefolder),
    "tfrecord": (write_tfrecord, read_tfrecord),
    "csv": (write_csv, read_csv),
    "parquet": (write_parquet, read_parquet),
}


def time_format(
    format_name: str,
    arrays_file: Path,
    export_directory: Path,
    output_directory: Path,
    repeat_count: int,
) -> dict[str, float]:
    write, read = WRITER_AND_READER_BY_FORMAT[format_name]
    with np.load(arrays_file) as arrays:
        images = arrays["images"]
        labels = arrays["labels"]

    write_durations = []
    read_durations = []
    for _ in range(1 + repeat_count):
        output_directory.mkdir()
        start_time = time.perf_counter()
        write(images, labels, output_directory)
        write_durations.append(time.perf_counter() - start_time)

        start_time = time.perf_counter()
        actual_images, actual_labels = read(export_directory)
        read_durations.append(time.perf_counter() - start_time)

        # A reader may change the order of the images.
        assert actual_images.sum() == images.sum()
        assert sorted(actual_labels) == sorted(labels)
        shutil.rmtree(output_directory)
    return {  # without the warm-up, which includes the imports
        "write": statistics.median(write_durations[1:]),
        "read": statistics.median(read_durations[1:]),
    }


def main(format_name: str, arrays: str, export: str, output: str, repeat_count: str) -> None:
    seconds = time_format(format_name, Path(arrays), Path(export), Path(output), int(repeat_count))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
