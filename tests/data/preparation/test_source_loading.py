"""`data.unreadable`, and the stored size of photographs."""

from pathlib import Path

import pytest
from support.preparation import get_class_name, run_data_stages, write_source_image
from support.scenes import make_scene

from stillhouse import StillhouseError
from stillhouse.data.preparation import source_loading
from stillhouse.utils import paths

pytestmark = pytest.mark.usefixtures("source_workspace")


def write_scenes(image_count, size=(16, 16), directory="."):
    for index in range(image_count):
        relative_path = f"{directory}/{get_class_name(index)}/{index}.jpg"
        write_source_image(make_scene(index, size), relative_path)


def write_truncated_images(image_count, directory="images/a"):
    content = Path("images/a/0.jpg").read_bytes()
    Path(directory).mkdir(exist_ok=True)
    for index in range(image_count):
        Path(directory, f"partial{index}.jpg").write_bytes(content[:-40])


def test_one_truncated_image_is_skipped_and_named_by_default():
    write_scenes(40)
    write_truncated_images(1)

    dataset = run_data_stages()

    assert len(dataset.samples) == 40
    assert dataset.describe_unreadable() == "1 unreadable image was skipped: a/partial0.jpg."


def test_one_percent_of_unreadable_images_is_skipped_by_default():
    write_scenes(198)
    write_truncated_images(2)

    assert len(run_data_stages().unreadable) == 2


@pytest.mark.parametrize(("max_fraction", "truncated_count"), [(0.01, 2), (0.5, 11)])
def test_more_unreadable_images_are_rejected_by_default(monkeypatch, max_fraction, truncated_count):
    monkeypatch.setattr(source_loading, "MAX_AUTO_SKIPPED_FRACTION", max_fraction)
    write_scenes(40)
    write_truncated_images(truncated_count)

    with pytest.raises(StillhouseError, match=r"a/partial1\.jpg") as raised:
        run_data_stages()

    assert raised.value.reason == "unreadable_images"
    assert str(paths.STATE_DIRECTORY) not in str(raised.value)


def test_explicit_fail_rejects_one_unreadable_image():
    write_scenes(40)
    write_truncated_images(1)

    with pytest.raises(StillhouseError) as raised:
        run_data_stages(unreadable="fail")

    assert raised.value.reason == "unreadable_images"


def test_explicit_skip_has_no_limit():
    write_scenes(40)
    write_truncated_images(30)

    assert len(run_data_stages(unreadable="skip").unreadable) == 30


def test_truncated_image_is_skipped_as_the_only_unlabelled_file():
    write_scenes(40)
    write_truncated_images(1, "inbox")

    assert list(run_data_stages(unlabelled="inbox").unreadable) == ["partial0.jpg"]


def test_photographs_with_automatic_size_are_rejected_with_the_preset():
    write_scenes(10, (96, 80))

    with pytest.raises(StillhouseError, match="--preset photos") as raised:
        run_data_stages()

    assert raised.value.reason == "photos_need_size"


def test_photographs_with_an_explicit_small_size_are_reduced_with_a_note():
    write_scenes(40, (96, 80))

    dataset = run_data_stages(size=32)

    assert dataset.image_shape == (32, 32, 3)
    assert any("80×96 to 32×32" in note for note in dataset.notes)


def test_one_photograph_among_small_images_is_not_rejected():
    write_scenes(40)
    write_source_image(make_scene(100), "a/large.jpg")

    assert run_data_stages().image_shape == (16, 16, 3)


def test_source_with_only_a_test_split_can_be_redrawn():
    write_scenes(40, directory="test")

    assert len(run_data_stages(splits="redraw")["train"]) > 20
