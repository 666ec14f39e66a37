"""The configs in params.yaml, for a host without a YAML parser. A test checks that they match."""

from stillhouse.config.training import (
    AugmentationConfig,
    SoftLabelsConfig,
    StudentConfig,
    TeacherConfig,
)

TEACHER = TeacherConfig(
    widths=(32, 64, 64, 64, 128),
    strides=(2, 2, 1, 1, 2),
    epochs=8,
    batch_size=256,
    learning_rate=0.06,
    weight_decay=0.1,
    label_smoothing=0.02,
    augment=AugmentationConfig(rotate=12, scale=0.12, shift=0.05, elastic=0.1),
)
SOFT_LABELS = SoftLabelsConfig(views=24, augment=TEACHER.augment, temperatures=(3.0,))
STUDENTS = {
    "tiny-cnn": StudentConfig(
        widths=(8, 8, 10, 12, 12, 8, 8),
        strides=(2, 1, 2, 1, 1, 2, 2),
        epochs=12,
        batch_size=256,
        learning_rate=0.1,
        weight_decay=0.015,
        temperature=1.0,
        feature_weight=0.1,
    ),
    "wide-mlp": StudentConfig(
        architecture="mlp",
        widths=(800, 800),
        epochs=10,
        batch_size=1024,
        learning_rate=0.03,
        temperature=3.0,
        feature_weight=15.0,
        control_learning_rate=0.015,
        label_smoothing=0.1,
    ),
    "tiny-mlp": StudentConfig(
        architecture="mlp",
        widths=(30, 30),
        epochs=160,
        batch_size=1024,
        learning_rate=0.08,
        temperature=1.0,
        hard_weight=1.0,
    ),
}
