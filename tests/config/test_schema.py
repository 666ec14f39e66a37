"""Field names are the keys of params.yaml, so renaming one would break users' files."""

from dataclasses import fields

import pytest

from stillhouse.config.data import ConvertConfig, DataConfig
from stillhouse.config.schema import PipelineConfig, ReportConfig, SweepConfig, TaskOptions
from stillhouse.config.training import (
    AugmentationConfig,
    OnnxConfig,
    SoftLabelsConfig,
    StudentConfig,
    TeacherConfig,
)

TRAINING_KEYS = (
    "architecture size widths strides dropout epochs batch_size learning_rate weight_decay "
    "label_smoothing seeds weights pin frozen cut taps"
)
KEYS_BY_CLASS = {
    PipelineConfig: "data convert teacher soft_labels students report sweep task_options",
    DataConfig: (
        "table column pattern depth name source unlabelled size channels fit splits "
        "validation test group labels unreadable seed"
    ),
    ConvertConfig: "to limit",
    AugmentationConfig: "rotate scale shift elastic crop mixup flip",
    OnnxConfig: "file layout divide mean std channels output classes min_accuracy",
    TeacherConfig: f"{TRAINING_KEYS} augment views onnx",
    SoftLabelsConfig: "views augment features seed temperatures",
    StudentConfig: (
        f"{TRAINING_KEYS} loss temperature hard_weight feature_weight control_learning_rate "
        "augment view_strength omit_classes"
    ),
    ReportConfig: "confidence min_accuracy min_recall max_bytes max_multiply_adds",
    SweepConfig: "student values",
    TaskOptions: "retries retry_delay_seconds timeout_seconds retry_refused_input",
}


@pytest.mark.parametrize("config_class", KEYS_BY_CLASS)
def test_field_names_are_the_params_yaml_keys(config_class):
    field_names = [field.name for field in fields(config_class)]

    assert field_names == KEYS_BY_CLASS[config_class].split()


def test_augmentation_is_stored_under_the_params_yaml_keys():
    stored = AugmentationConfig().to_dict()

    assert list(stored) == KEYS_BY_CLASS[AugmentationConfig].split()


def test_scale_limits_scales_every_numeric_field():
    numeric_keys = [field.name for field in fields(AugmentationConfig) if field.type is float]
    config = AugmentationConfig(**dict.fromkeys(numeric_keys, 0.5), flip=True)

    scaled_config = config.scale_limits(0.5)

    assert scaled_config == AugmentationConfig(**dict.fromkeys(numeric_keys, 0.25), flip=True)
