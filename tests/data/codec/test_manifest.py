"""The stored form of the export manifest."""

import json
from pathlib import Path

import pytest

from stillhouse import StillhouseError
from stillhouse.data.codec.manifest import Manifest, parse_manifest

PATH = Path("stillhouse.json")
STORED = {
    "version": 1,
    "format": "imagefolder",
    "classes": ["ant", "bee"],
    "shape": [4, 5, 1],
    "splits": {"train": 1},
    "files": ["train"],
    "ids": {"train/ant/a.png": "a"},
}
MANIFEST = Manifest(
    format="imagefolder",
    classes=["ant", "bee"],
    image_shape=[4, 5, 1],
    split_sizes={"train": 1},
    files=["train"],
    ids={"train/ant/a.png": "a"},
)


def test_stored_keys_and_their_order_are_pinned():
    content = MANIFEST.to_bytes()

    assert content == json.dumps(STORED, indent=1).encode()


def test_stored_keys_are_parsed_into_fields():
    manifest = parse_manifest(json.dumps(STORED).encode(), PATH)

    assert manifest == MANIFEST


def test_files_and_ids_are_optional():
    stored = {key: value for key, value in STORED.items() if key not in ("files", "ids")}

    manifest = parse_manifest(json.dumps(stored).encode(), PATH)

    assert manifest.files == []
    assert manifest.ids == {}


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"version": 2, "new_key": 0}, "unsupported_version"),
        ({"new_key": 0}, "corrupt_file"),
        ({"classes": "ab"}, "corrupt_file"),
        ({"shape": [4, 5]}, "corrupt_file"),
        ({"splits": {"train": "1"}}, "corrupt_file"),
    ],
)
def test_invalid_manifest_is_rejected(changes, expected_reason):
    content = json.dumps(STORED | changes).encode()

    with pytest.raises(StillhouseError, match=PATH.name) as exc_info:
        parse_manifest(content, PATH)

    assert exc_info.value.reason == expected_reason
