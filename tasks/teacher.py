"""The `teacher` stage: train the teacher, or import a trained ONNX model as the teacher."""

import logging

from stillhouse.artifacts.predictions import (
    ModelPredictions,
    get_predictions_path,
    save_predictions,
)
from stillhouse.artifacts.prepared import PreparedDataset, load_prepared_dataset
from stillhouse.config.recall_floors import check_recall_floors
from stillhouse.config.schema import PipelineConfig
from stillhouse.config.training import TeacherConfig
from stillhouse.training.soft_labels import compute_view_count
from stillhouse.training.students import validate_student_config
from stillhouse.training.teachers import train_teacher
from stillhouse.utils import paths

from .runtime import run_stage
from .runtime.caches import open_checkpoint, open_feature_cache
from .runtime.device import configure_device

logger = logging.getLogger(__name__)


def run_teacher(config: PipelineConfig) -> None:
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    _validate_downstream_configs(config, dataset)
    if config.teacher.onnx:
        from stillhouse.models.onnx_teacher import import_onnx_teacher

        predictions = [import_onnx_teacher(config.teacher.onnx, dataset, paths.TEACHER_FILE)]
    else:
        predictions = _train_and_save_teacher(config.teacher, dataset)
    predictions_path = get_predictions_path("teacher")
    save_predictions(predictions_path, predictions)

    teacher = predictions[0]  # an ensemble's members follow it
    logger.info(
        f"Wrote {paths.TEACHER_FILE} ({teacher.parameter_count:,} parameters) and "
        f"{predictions_path} (logits for {len(teacher.validation_logits):,} validation and "
        f"{len(teacher.test_logits):,} test images)."
    )


def _validate_downstream_configs(config: PipelineConfig, dataset: PreparedDataset) -> None:
    """Raise the errors of the later stages now, before the teacher trains."""
    is_frozen_backbone = config.teacher.frozen == "all" and not config.teacher.onnx
    compute_view_count(dataset, config.soft_labels, is_frozen_backbone)
    for student_config in config.students.values():
        validate_student_config(student_config, dataset)
    validation_labels = dataset.get_labels("validation")
    check_recall_floors(config.report.class_recall_floors, dataset.classes, validation_labels)


def _train_and_save_teacher(
    config: TeacherConfig, dataset: PreparedDataset
) -> list[ModelPredictions]:
    device_context = configure_device("teacher")
    with (
        open_checkpoint(
            "teacher", paths.CUSTOM_TEACHER_DIRECTORY, device_context, config, dataset.fingerprint
        ) as checkpoint,
        open_feature_cache() as feature_cache,
    ):
        teacher, predictions = train_teacher(
            config, dataset, device_context, checkpoint, feature_cache
        )
        teacher.save(paths.TEACHER_FILE)
    return predictions


if __name__ == "__main__":
    run_stage(run_teacher)
