"""Less common containers, compression schemes and bit depths."""

import gzip
import io
import json
import zlib

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image
from support.factories import (
    encode_image,
    get_load_error,
    make_dataset,
    make_random_images,
    write_file,
)
from support.scenes import make_scene

import stillhouse

UNDECLARED_BIT_DEPTHS = [("PNG", np.uint16, 12), ("TIFF", np.int32, 8)]


def load_single_split(source, **options):
    [split] = stillhouse.load(source, **options).splits.values()
    return split


def write_full_range_image(directory, image_format, dtype, bit_depth):
    samples = np.array([[0, 2**bit_depth - 1]], dtype)
    return write_file(directory / f"a.{image_format}", encode_image(samples, image_format))


def test_npy_files_are_paired_by_name(tmp_path):
    images = make_random_images(6, 5, 5)
    np.save(tmp_path / "x_train.npy", images)
    np.save(tmp_path / "y_train.npy", np.arange(6) % 2)

    split = load_single_split(tmp_path)

    assert np.array_equal(split.images[..., 0], images)
    assert split.labels.tolist() == [0, 1] * 3


def test_csv_with_all_pixels_in_one_cell_is_loaded(tmp_path):
    images = make_random_images(4, 6, 6)
    lines = ["label,pixels"]
    for index, image in enumerate(images):
        pixel_cell = " ".join(map(str, image.ravel()))
        lines.append(f"{index % 2},{pixel_cell}")

    split = load_single_split(write_file(tmp_path / "faces.csv", "\n".join(lines)))

    assert np.array_equal(split.images[..., 0], images)
    assert split.labels.tolist() == [0, 1, 0, 1]


def test_last_csv_column_named_class_holds_the_labels(tmp_path):
    path = write_file(tmp_path / "a.csv", "p0,p1,p2,p3,Class\n1,2,3,4,1\n5,6,7,8,0\n")

    split = load_single_split(path)

    assert split.labels.tolist() == [1, 0]
    assert split.images[1].ravel().tolist() == [5, 6, 7, 8]


def test_heic_image_is_decoded(tmp_path):
    scene = make_scene(0)
    stream = io.BytesIO()
    pillow_heif.from_pillow(scene).save(stream, quality=95)

    split = load_single_split(write_file(tmp_path / "IMG_1.HEIC", stream.getvalue()))

    assert np.abs(split.images[0] - np.asarray(scene, int)).mean() < 3


@pytest.mark.parametrize(
    ("filename", "signature", "format_name"),
    [("a.mat", b"MATLAB 5.0 MAT-file", "MATLAB"), ("a.h5", b"\x89HDF\r\n\x1a\n", "HDF5")],
)
def test_unsupported_format_is_named(tmp_path, filename, signature, format_name):
    error = get_load_error(write_file(tmp_path / filename, signature + bytes(200)))

    assert error.reason == "unsupported_format"
    assert format_name in str(error)


def test_double_compression_is_diagnosed(tmp_path):
    stillhouse.save(make_dataset(train=6), tmp_path / "a.csv", "csv")
    content = gzip.compress(gzip.compress((tmp_path / "a.csv").read_bytes()))

    error = get_load_error(write_file(tmp_path / "a.csv.gz", content))

    assert error.reason == "double_compression"
    assert "a.csv.gz" in str(error)


@pytest.mark.parametrize(("image_format", "dtype", "bit_depth"), UNDECLARED_BIT_DEPTHS)
def test_undeclared_bit_depth_error_suggests_the_option(tmp_path, image_format, dtype, bit_depth):
    path = write_full_range_image(tmp_path, image_format, dtype, bit_depth)

    error = get_load_error(path)

    assert error.reason == "ambiguous_bit_depth"
    assert f"data.depth: {bit_depth}" in str(error)


@pytest.mark.parametrize(("image_format", "dtype", "bit_depth"), UNDECLARED_BIT_DEPTHS)
def test_depth_option_sets_the_full_scale(tmp_path, image_format, dtype, bit_depth):
    path = write_full_range_image(tmp_path, image_format, dtype, bit_depth)

    split = load_single_split(path, depth=bit_depth)

    assert split.images.ravel().tolist() == [0, 255]


def test_white_is_zero_tiff_is_inverted(tmp_path):
    content = encode_image(np.array([[0, 65535]], np.uint16), "TIFF")
    photometric_tag = b"\x06\x01\x03\x00\x01\x00\x00\x00"
    content = content.replace(photometric_tag + b"\1", photometric_tag + b"\0")

    split = load_single_split(write_file(tmp_path / "a.tif", content))

    assert split.images.ravel().tolist() == [255, 0]


def test_orientation_is_applied_despite_a_malformed_exif_tag(tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Maker"})
    # Renumber Make as XResolution, which then holds a string instead of a rational.
    malformed_exif = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    make_scene(0).save(tmp_path / "a.jpg", exif=malformed_exif)

    split = load_single_split(tmp_path / "a.jpg")

    assert split.images.shape == (1, 160, 120, 3)


def test_zlib_compressed_tfrecord_is_loaded(tmp_path):
    dataset = make_dataset(train=6)
    stillhouse.save(dataset, tmp_path / "a.tfrecord", "tfrecord")
    content = zlib.compress((tmp_path / "a.tfrecord").read_bytes())

    split = load_single_split(write_file(tmp_path / "compressed/train.tfrecord", content))

    assert np.array_equal(split.images, dataset["train"].images)


def test_parquet_columns_are_identified_by_feature_type(tmp_path):
    features = {
        "scan": {"_type": "Image"},
        "finding": {"_type": "ClassLabel", "names": ["no", "yes"]},
    }
    scans = [{"bytes": encode_image(image), "path": None} for image in make_random_images(2, 4, 4)]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"scan": scans, "finding": [1, 0]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")

    dataset = stillhouse.load(tmp_path)

    assert dataset.classes == ["no", "yes"]
    assert dataset["train"].labels.tolist() == [1, 0]
