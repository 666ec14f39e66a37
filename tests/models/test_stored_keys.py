"""The metadata keys of model files, which a rename of a field must not change."""

import json

from stillhouse.models.onnx_runtime import build_metadata
from stillhouse.models.spec import ModelSpec

STORED_SPEC = {
    "architecture": "timm:resnet18",
    "widths": [8],
    "strides": [2],
    "dropout": 0.1,
    "shape": [32, 24, 3],
    "fit": "crop",
    "classes": ["a", "b"],
    "mean": [1.0, 2.0, 3.0],
    "std": [4.0, 5.0, 6.0],
    "custom": "custom/teacher",
    "stored": [64, 48],
    "frozen": "all",
    "cut": "layer1",
    "taps": [1, 2],
    "depth": 12,
    "origin": "a source",
    "data": "a fingerprint",
    "temperature": 1.5,
    "familiar": [0.0, 1.0],
}


def test_model_spec_round_trips_through_its_stored_keys():
    model_spec = ModelSpec.from_dict(STORED_SPEC)

    assert json.dumps(model_spec.to_dict()) == json.dumps(STORED_SPEC)
    assert model_spec.input_shape == (32, 24, 3)
    assert model_spec.dataset_image_size == (64, 48)
    assert model_spec.mean == (1.0, 2.0, 3.0)


def test_onnx_metadata_has_the_documented_keys():
    metadata = build_metadata(
        ["a", "b"],
        "crop",
        (64, 48),
        mac_count=100,
        bit_depth=12,
        input_statistics_range=(0.0, 1.0),
        weights_source="a source",
        dataset_fingerprint="a fingerprint",
    )

    assert metadata == {
        "stillhouse_version": "2",
        "fit": "crop",
        "classes": '["a", "b"]',
        "stored": "[64, 48]",
        "multiply_adds": "100",
        "depth": "12",
        "familiar": "[0.0, 1.0]",
        "origin": '"a source"',
        "data": '"a fingerprint"',
    }
