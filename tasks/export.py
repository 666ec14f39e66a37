"""The export stages: convert the teacher, or a student and its control, to ONNX."""

import logging
from pathlib import Path

import torch

from stillhouse.artifacts.predictions import (
    get_export_record_path,
    get_model_name,
    get_predictions_path,
    load_predictions,
)
from stillhouse.artifacts.prepared import load_prepared_dataset
from stillhouse.config.recall_floors import check_recall_floors
from stillhouse.config.schema import PipelineConfig
from stillhouse.export.onnx_export import export_model
from stillhouse.export.records import ExportRecord, save_export_records
from stillhouse.utils import paths
from stillhouse.utils.hashing import compute_sha256

from .runtime import run_stage

logger = logging.getLogger(__name__)

_MODEL_FILE_SUFFIXES = (".safetensors", ".onnx", "-int8.onnx")


def run_export(config: PipelineConfig, model_name: str) -> None:
    """Write the ONNX files, and a record of their sizes, logits and hashes.

    Args:
        config: Only `report.min_recall` is read.
        model_name: `teacher`, or a key of `students`.
    """
    torch.set_num_threads(1)
    dataset = load_prepared_dataset(paths.PREPARED_DIRECTORY)
    recall_floors = config.report.class_recall_floors
    check_recall_floors(recall_floors, dataset.classes, dataset.get_labels("validation"))
    records: dict[str, ExportRecord] = {}
    model_files: list[Path] = []
    for predictions in load_predictions(get_predictions_path(model_name)):
        role = predictions.role
        # Only the first seed of each role has weights, and an ensemble is exported as a whole.
        if role == "member" or role in records:
            continue
        stem = get_model_name(model_name, role)
        weights_path = paths.MODELS_DIRECTORY / f"{stem}.safetensors"
        records[role] = export_model(weights_path, predictions, dataset, recall_floors)
        candidates = (paths.MODELS_DIRECTORY / f"{stem}{suffix}" for suffix in _MODEL_FILE_SUFFIXES)
        model_files += [file for file in candidates if file.exists()]

    # If the student is later removed, the hashes distinguish these files from a user's.
    file_hashes = {file.name: compute_sha256(file) for file in model_files}
    save_export_records(model_name, records, file_hashes)

    onnx_files = [file for file in model_files if file.suffix == ".onnx"]
    descriptions = [f"{file} ({file.stat().st_size:,} bytes)" for file in onnx_files]
    logger.info(f"Wrote {', '.join(descriptions)} and {get_export_record_path(model_name)}.")


if __name__ == "__main__":
    run_stage(run_export)
