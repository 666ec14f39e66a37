import hashlib
from dataclasses import make_dataclass

import numpy as np
import pytest

from stillhouse.utils.hashing import compute_cache_key

Options = make_dataclass("Options", ["epochs", "widths"])
RenamedOptions = make_dataclass("RenamedOptions", ["widths", "epochs"])


def test_key_is_the_hash_of_canonical_json():
    key = compute_cache_key("a", Options(epochs=2, widths=(1.5, None)))

    assert key == hashlib.sha256(b'["a",{"epochs":2,"widths":[1.5,null]}]').hexdigest()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Options(epochs=2, widths=(8,)), RenamedOptions(epochs=2, widths=[8])),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a", "b"}, frozenset("ba")),
        (np.int64(3), 3),
    ],
)
def test_equivalent_values_have_the_same_key(first, second):
    assert compute_cache_key(first) == compute_cache_key(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [(Options(2, (8,)), Options(3, (8,))), ("1", 1), (None, "null"), (b"a", b"b"), (b"a", "a")],
)
def test_different_values_have_different_keys(first, second):
    assert compute_cache_key(first) != compute_cache_key(second)


def test_nested_path_is_hashed_by_content(tmp_path):
    for name, content in {"original": "1", "copy": "1", "edited": "2"}.items():
        (tmp_path / name).write_text(content)

    keys = {path.name: compute_cache_key({"files": [path]}) for path in tmp_path.iterdir()}

    assert keys["original"] == keys["copy"] != keys["edited"]


@pytest.mark.parametrize("value", [object(), np.zeros(3), Options])
def test_value_without_a_json_representation_is_rejected(value):
    with pytest.raises(TypeError):
        compute_cache_key(value)
