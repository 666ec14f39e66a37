"""The `student` stage: train one student and its control, once for each seed."""

import logging

from stillhouse.artifacts.predictions import get_model_name, get_predictions_path, save_predictions
from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.recall_floors import check_recall_floors
from stillhouse.config.schema import PipelineConfig
from stillhouse.training.students import train_student
from stillhouse.utils import paths

from .runtime import run_stage
from .runtime.caches import open_checkpoint
from .runtime.device import configure_device

logger = logging.getLogger(__name__)


def run_student(config: PipelineConfig, student_name: str) -> None:
    """Save the weights of the first seed, and the predictions of every seed."""
    stage_name = f"student@{student_name}"
    student_config = config.students[student_name]
    device_context = configure_device(stage_name)
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    # The export stage would raise the same error, but only after training.
    validation_labels = dataset.get_labels("validation")
    check_recall_floors(config.report.class_recall_floors, dataset.classes, validation_labels)
    store = load_soft_labels(paths.SOFT_LABELS_FILE, dataset)
    predictions_path = get_predictions_path(student_name)
    weights_paths = []

    with open_checkpoint(
        stage_name,
        paths.CUSTOM_STUDENTS_DIRECTORY,
        device_context,
        student_config,
        paths.SOFT_LABELS_FILE,
    ) as checkpoint:
        results = train_student(
            student_name, student_config, dataset, store, device_context, checkpoint
        )
        for model, predictions in results:
            if predictions.seed == student_config.seeds[0]:
                model_name = get_model_name(student_name, predictions.role)
                weights_path = paths.MODELS_DIRECTORY / f"{model_name}.safetensors"
                model.save(weights_path)
                weights_paths.append(weights_path)
        all_predictions = [predictions for _, predictions in results]
        save_predictions(predictions_path, all_predictions)

    first = all_predictions[0]
    logger.info(
        f"Wrote {', '.join(map(str, weights_paths))} ({first.parameter_count:,} parameters each) "
        f"and {predictions_path} (logits of {len(all_predictions):,} models for "
        f"{len(first.validation_logits):,} validation and {len(first.test_logits):,} test images)."
    )


if __name__ == "__main__":
    run_stage(run_student)
