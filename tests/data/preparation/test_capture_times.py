"""Capture times: how they are read, the caveat about them, and `data.group: capture_time`."""

import io
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.preparation import get_class_name, run_data_stages, write_source_image
from support.scenes import make_scene

from stillhouse.data.codec.exif import read_exif_time
from stillhouse.data.preparation.capture_times import is_close_in_time, parse_filename_time

pytestmark = pytest.mark.usefixtures("source_workspace")

START_TIME = datetime(2023, 5, 14, 10, 15, 2)
HOUR_SECONDS = 3600


def make_exif(text):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = text
    return exif.tobytes()


def encode_image(image_format, exif):
    stream = io.BytesIO()
    make_scene(0, (16, 16)).save(stream, image_format, exif=exif)
    return stream.getvalue()


def write_timed_images(offsets_seconds, split_name="train", first_index=0, use_exif=False):
    """Write a distinct image for each offset from `START_TIME`, named as by Roboflow."""
    for index, offset in enumerate(offsets_seconds, first_index):
        time = START_TIME + timedelta(seconds=offset)
        stem = index if use_exif else f"IMG_{time:%Y%m%d_%H%M%S}_jpg.rf.{index:032x}"
        exif = make_exif(f"{time:%Y:%m:%d %H:%M:%S}") if use_exif else b""
        relative_path = f"{split_name}/{get_class_name(index)}/{stem}.jpg"
        write_source_image(make_scene(index, (16, 16)), relative_path, exif=exif)


def write_hourly_pairs(test_delay_seconds, use_exif=False):
    """Write a training image every hour, each followed by a test image."""
    offsets = range(0, 40 * HOUR_SECONDS, HOUR_SECONDS)
    write_timed_images(offsets, use_exif=use_exif)
    test_offsets = [offset + test_delay_seconds for offset in offsets]
    write_timed_images(test_offsets, "test", first_index=100, use_exif=use_exif)


def get_times(dataset, *split_names):
    names = dataset.image_names[dataset.get_indices(*split_names)]
    return np.array([(parse_filename_time(name) - START_TIME).total_seconds() for name in names])


@pytest.mark.parametrize(
    "path",
    [
        "train/a/IMG_20230514_101502_jpg.rf.0123456789abcdef0123456789abcdef.jpg",
        "2023-05-14-10-15-02.png",
        "cam2_2023-05-14T10:15:02.250Z.jpg",
        "PXL_20230514_101502123.jpg",
        "IMG20230514101502.jpg",
        "WIN_20230514_10_15_02_Pro.jpg",
        "2023-05-14_10h15m02s.png",
        "Screenshot 2023-05-14 at 10.15.02.png",
        "WhatsApp-Image-2023-05-14-at-10-15-02-AM-1-_jpeg.rf.0123456789abcdef.jpg",
        "1684059302123.jpg",
    ],
)
def test_time_is_parsed_from_a_file_name(path):
    assert parse_filename_time(path) == START_TIME


@pytest.mark.parametrize(("text", "expected_hour"), [("9.15.02 PM", 21), ("12.15.02 AM", 0)])
def test_twelve_hour_clock_is_converted(text, expected_hour):
    time = parse_filename_time(f"Screenshot 2023-05-14 at {text}.png")

    assert time == START_TIME.replace(hour=expected_hour)


@pytest.mark.parametrize(
    "path",
    [
        "IMG-20230514-WA0012.jpg",
        "20230514_0012.jpg",
        "20230514_00012.jpg",
        "20231399_101502.jpg",
        "2023-05-14-10-15-02/7.jpg",
        "1684059302_8c2f1a9b3e.jpg",
        "cat_jpg.rf.ab20230514101502cdef0123456789ab.jpg",
    ],
)
def test_file_name_without_a_date_and_time_has_no_capture_time(path):
    assert parse_filename_time(path) is None


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_time_is_read_from_exif(image_format):
    content = encode_image(image_format, make_exif("2023:05:14 10:15:02"))

    assert read_exif_time(content) == START_TIME


@pytest.mark.parametrize(
    "exif", [make_exif("0000:00:00 00:00:00"), make_exif("2023:05:14"), b"Exif\0\0II*\0\xff"]
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_malformed_exif_has_no_capture_time(exif):
    assert read_exif_time(encode_image("JPEG", exif)) is None


def test_times_are_close_up_to_one_minute_and_unknown_times_never():
    is_close = is_close_in_time(np.array([39, 40, 160, 161, np.nan]), np.array([np.nan, 100]))

    assert is_close.tolist() == [False, True, True, False, False]


@pytest.mark.parametrize("use_exif", [False, True])
def test_test_images_taken_seconds_after_training_images_are_a_caveat(use_exif):
    write_hourly_pairs(test_delay_seconds=20, use_exif=use_exif)

    dataset = run_data_stages()

    (caveat,) = dataset.caveats
    assert caveat.kind == "close_capture_times"
    assert caveat.message.startswith(f"{len(dataset['train'])} of the 40 test images")


def test_test_images_taken_minutes_later_are_no_caveat():
    write_hourly_pairs(test_delay_seconds=120)

    assert run_data_stages().caveats == []


def test_one_close_test_image_among_many_is_no_caveat():
    write_hourly_pairs(test_delay_seconds=120)
    write_timed_images([5], first_index=200)
    write_timed_images([10], "test", first_index=201)

    assert run_data_stages().caveats == []


def test_remedy_of_the_caveat_keeps_each_session_in_one_split():
    write_hourly_pairs(test_delay_seconds=20)

    dataset = run_data_stages(group="capture_time", splits="redraw")

    hours = [get_times(dataset, name) // HOUR_SECONDS for name in ("train", "validation", "test")]
    assert dataset.caveats == []
    assert sum(map(len, hours)) == 80
    assert sum(len(set(split_hours)) for split_hours in hours) == 40


def test_images_of_a_session_share_a_stored_group_key():
    write_hourly_pairs(test_delay_seconds=20)

    dataset = run_data_stages(group="capture_time", splits="redraw")

    assert len(set(dataset.get_group_keys(np.arange(80)))) == 40


def test_continuous_recording_is_split_with_a_gap_around_held_out_images():
    write_timed_images(range(0, 3 * HOUR_SECONDS, 45))

    dataset = run_data_stages(group="capture_time")

    distances = get_times(dataset, "train")[:, None] - get_times(dataset, "validation", "test")
    assert np.abs(distances).min() > 60
    assert len(dataset["train"]) > 100


def test_unlabelled_images_do_not_change_the_sessions_of_labelled_images():
    write_timed_images(range(-30, 40 * HOUR_SECONDS - 30, HOUR_SECONDS), first_index=100)
    Path("images").rename("more")
    write_timed_images(range(0, 40 * HOUR_SECONDS, HOUR_SECONDS))
    expected_files = run_data_stages(group="capture_time")["test"].files

    dataset = run_data_stages(group="capture_time", unlabelled="more")

    assert np.array_equal(dataset["test"].files, expected_files)
