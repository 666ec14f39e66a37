from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import stillhouse
from stillhouse.tasks.export import run_export
from stillhouse.tasks.student import run_student
from stillhouse.utils import paths
from stillhouse.utils.errors import StillhouseError

MODULE_SOURCE = """
from torch import nn

class ViewFlatten(nn.Module):
    def forward(self, x):
        return x.view(x.size(0), -1)

def build_small(shape, class_count):
    body = nn.Conv2d(shape[0], 6, 3, padding=1), nn.BatchNorm2d(6), nn.GELU(), nn.AvgPool2d(2)
    head = nn.Linear(6 * (shape[1] // 2) * (shape[2] // 2), class_count)
    shared_layer = nn.Conv2d(6, 6, 1)
    return nn.Sequential(*body, shared_layer, shared_layer, ViewFlatten(), head)

def build_without_head(shape, class_count):
    return nn.Flatten()
"""


def train_custom_student(config, architecture):
    paths.CUSTOM_STUDENTS_DIRECTORY.mkdir(parents=True)
    (paths.CUSTOM_STUDENTS_DIRECTORY / "user_networks.py").write_text(MODULE_SOURCE)
    student_config = replace(config.students["flat"], architecture=architecture, seeds=(0,))
    run_student(replace(config, students={"custom": student_config}), "custom")


def test_custom_architecture_is_trained_exported_and_predicts(prepared_dataset, small_config):
    expected_labels = np.array(prepared_dataset.classes)[prepared_dataset.get_labels("test")]

    train_custom_student(small_config, "user_networks:build_small")
    run_export(small_config, "custom")

    for filename in ("custom.onnx", "custom-int8.onnx", "custom-control.safetensors"):
        predictions = stillhouse.predict(Path("models", filename), prepared_dataset["test"].images)
        predicted_labels = [prediction.label for prediction in predictions]
        assert (expected_labels == predicted_labels).sum() > 180


@pytest.mark.parametrize(
    ("architecture", "reason", "message"),
    [
        ("missing:build_small", "custom_module_not_found", "custom/students/missing.py"),
        ("user_networks:build_smal", "invalid_architecture", "no attribute 'build_smal'"),
        ("user_networks:build_without_head", "invalid_architecture", r"\(2, 360\), not \(2, 4\)"),
    ],
)
def test_invalid_custom_architecture_is_rejected(
    prepared_dataset, small_config, architecture, reason, message
):
    with pytest.raises(StillhouseError, match=message) as raised:
        train_custom_student(small_config, architecture)

    assert raised.value.reason == reason
