from pathlib import Path

import pytest

from stillhouse.config.recall_floors import check_recall_floors, compute_min_image_count
from stillhouse.config.schema import ReportConfig
from stillhouse.config.validation import parse_config
from stillhouse.utils.errors import StillhouseError

CLASSES = ["good", "defect"]


def parse_min_recall(value):
    return parse_config(ReportConfig, f"min_recall: {value}", Path("params.yaml"))


@pytest.mark.parametrize(
    ("value", "expected_floors"),
    [("null", {}), ("1", {}), ("0.9", {}), ("{defect: 0.99, good: null}", {"defect": 0.99})],
)
def test_only_named_floors_are_class_floors(value, expected_floors):
    assert parse_min_recall(value).class_recall_floors == expected_floors


@pytest.mark.parametrize("value", ["99", "-1", "{defect: 1}", "{defect: 0}", "{defect: x}", "[1]"])
def test_invalid_min_recall_is_refused(value):
    with pytest.raises(StillhouseError, match="line 1: min_recall") as raised:
        parse_min_recall(value)

    assert raised.value.reason == "invalid_config"


@pytest.mark.parametrize(("floor", "expected_count"), [(0.5, 1), (0.9, 9), (0.95, 19), (0.99, 99)])
def test_min_image_count(floor, expected_count):
    assert compute_min_image_count(floor) == expected_count


def test_unknown_class_is_refused_with_the_closest_name():
    with pytest.raises(StillhouseError, match=r"'Defects'.*'defect'") as raised:
        check_recall_floors({"Defects": 0.5}, CLASSES, [0, 1])

    assert raised.value.reason == "unknown_class"


def test_floor_is_accepted_with_the_min_image_count():
    check_recall_floors({"defect": 0.99}, CLASSES, [1] * 99)


@pytest.mark.parametrize("image_count", [0, 98])
def test_floor_is_refused_below_the_min_image_count(image_count):
    with pytest.raises(StillhouseError) as raised:
        check_recall_floors({"defect": 0.99}, CLASSES, [0] * 500 + [1] * image_count)

    assert raised.value.reason == "too_few_validation_images"
