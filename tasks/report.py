"""The `report` stage: write the result tables, DVC's metrics and plots, and the HTML report."""

import logging
from pathlib import Path

from stillhouse.artifacts.predictions import (
    get_export_logits_path,
    get_export_record_path,
    get_predictions_path,
    is_stage_output,
    load_predictions,
)
from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.artifacts.soft_labels import load_soft_labels
from stillhouse.config.schema import PipelineConfig
from stillhouse.evaluation.image_table import build_image_table
from stillhouse.evaluation.results import compute_run_results
from stillhouse.export.records import load_export_records, read_file_hashes
from stillhouse.report.data_files import write_image_table, write_result_files
from stillhouse.report.page import write_report_page
from stillhouse.utils import paths
from stillhouse.utils.hashing import compute_sha256

from .runtime import run_stage

logger = logging.getLogger(__name__)


def run_report(config: PipelineConfig) -> None:
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    model_names = ["teacher", *config.students]
    predictions = {name: load_predictions(get_predictions_path(name)) for name in model_names}
    export_records = {name: load_export_records(name) for name in model_names}
    test_indices = dataset.get_indices("test")
    test_group_keys = dataset.get_group_keys(test_indices)
    results = compute_run_results(
        dataset, predictions, export_records, test_group_keys, config.report
    )
    store = load_soft_labels(paths.SOFT_LABELS_FILE, dataset, unaugmented_only=True)
    image_table = build_image_table(dataset, predictions["teacher"][0], store.arrays["plain"])

    write_result_files(results)
    write_image_table(image_table)
    write_report_page(results, store, image_table, config.data.name)

    model_count = sum(map(len, predictions.values()))
    logger.info(
        f"Wrote {paths.REPORT_FILE}, {paths.RESULTS_FILE} ({model_count:,} models on "
        f"{len(test_indices):,} test images), {paths.IMAGES_FILE} ({len(image_table):,} images), "
        f"{paths.METRICS_FILE}, {paths.PLOTS_DIRECTORY} and {paths.PICTURES_DIRECTORY}."
    )


def delete_removed_student_outputs(config: PipelineConfig) -> None:
    """Delete the outputs of students that are no longer in params.yaml.

    The whole scores directory is a dep of this stage. A leftover file would be part of its hash
    here, but missing after a `dvc pull` elsewhere.
    """
    current_paths = set()
    for name in ("teacher", *config.students):
        current_paths.add(get_predictions_path(name))
        current_paths.add(get_export_record_path(name))
        current_paths.add(get_export_logits_path(name))
    existing_paths = {
        *paths.SCORES_DIRECTORY.glob("*.safetensors"),
        *paths.SCORES_DIRECTORY.glob("*.export.json"),
    }
    for path in existing_paths - current_paths:
        if not is_stage_output(path):
            continue
        if path.suffix == ".json":
            _delete_unmodified_models(path)
        path.unlink()


def _delete_unmodified_models(export_record_path: Path) -> None:
    """Delete the model files of an export record, except any that a user has since replaced."""
    for filename, expected_sha256 in read_file_hashes(export_record_path).items():
        model_path = paths.MODELS_DIRECTORY / filename
        if model_path.is_file() and compute_sha256(model_path) == expected_sha256:
            model_path.unlink()


if __name__ == "__main__":
    run_stage(run_report, clean_up_deps=delete_removed_student_outputs)
