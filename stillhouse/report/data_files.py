"""The results as CSV and JSON files, for spreadsheets, `dvc metrics` and `dvc plots`.

Column names and JSON keys are part of the user interface.
"""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from stillhouse.artifacts.predictions import get_model_name
from stillhouse.data.codec.strings import escape_csv_formula
from stillhouse.evaluation.gate import format_gate_failures, list_unmeasured_classes
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.evaluation.results import DecisionShift, ModelResult, RunResults
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically

_OPTIONAL_INTEGER_COLUMNS = ("multiply_adds", "onnx_bytes", "int8_bytes", "int8_test_errors")


def write_result_files(results: RunResults) -> None:
    """Write reports/results.csv, reports/metrics.json and the CSV files in reports/plots."""
    table = build_results_table(results, include_int8=True)
    seed_means = _average_over_seeds(results)

    metrics = _build_metrics(results, seed_means)
    write_bytes_atomically(paths.METRICS_FILE, json.dumps(metrics, indent=1).encode())
    escaped_table = table.assign(worst_class=table.worst_class.map(escape_csv_formula))
    _write_csv(paths.RESULTS_FILE, escaped_table)

    point_labels = seed_means.model + " " + seed_means.role
    size_table = seed_means[["parameters", "test_errors"]].assign(model=point_labels)
    _write_csv(paths.PLOTS_DIRECTORY / "size.csv", size_table)
    for (name, role), curve in build_learning_curve_table(results).groupby(["model", "role"]):
        _write_csv(paths.PLOTS_DIRECTORY / "curves" / f"{get_model_name(name, role)}.csv", curve)


def write_image_table(image_table: pd.DataFrame) -> None:
    """Write reports/images.csv, escaping names that a spreadsheet would run as formulas."""
    escaped_columns = {
        column: image_table[column].map(escape_csv_formula)
        for column in ("file", "label", "answer", "copies")
    }
    text = image_table.assign(**escaped_columns).to_csv(index=False)
    write_bytes_atomically(paths.IMAGES_FILE, text.encode(errors="replace"))


def build_results_table(results: RunResults, include_int8: bool = False) -> pd.DataFrame:
    """Return a row for each of `results.models`.

    Args:
        include_int8: Append a row, with the role `int8`, for each int8 file that competes. The
            result is the content of reports/results.csv.
    """
    models = list(results.models)
    if include_int8:
        models += [
            file
            for file in results.files
            if file.export and file.export.is_int8 and file.export.is_eligible
        ]
    table = pd.DataFrame([_build_results_row(model) for model in models])
    table = table.astype(dict.fromkeys(_OPTIONAL_INTEGER_COLUMNS, "Int64"))
    test_image_count = results.candidate.test_metrics.image_count
    table["int8_test_accuracy"] = 1 - table.int8_test_errors / test_image_count
    passes_gate = not results.candidate_export.gate_failures
    table["recommended"] = [passes_gate and model is results.candidate for model in models]
    exports = [model.export for model in models]
    table["beaten_by_teacher"] = [
        bool(export and export.is_beaten_by_teacher) for export in exports
    ]
    table["shifted"] = [bool(export and export.shift) for export in exports]
    return table


def build_learning_curve_table(results: RunResults) -> pd.DataFrame:
    """Return the validation error rate by model, role and progress, averaged over the seeds."""
    points = []
    for model in results.models:
        role = model.predictions.role
        if role == "member":
            continue
        curve = model.predictions.learning_curve
        for interval_number, error_rate in enumerate(curve, start=1):
            points.append((model.name, role, interval_number / len(curve), float(error_rate)))
    table = pd.DataFrame(points, columns=["model", "role", "progress", "validation_error"])
    return table.groupby(["model", "role", "progress"], sort=False, as_index=False).mean()


def _build_results_row(model: ModelResult) -> dict[str, Any]:
    export = model.export
    int8 = export.int8 if export else None
    worst_class, worst_recall = model.validation_metrics.find_worst_class()
    return {
        "model": model.name,
        "role": "int8" if export and export.is_int8 else model.predictions.role,
        "seed": model.predictions.seed,
        "parameters": model.predictions.parameter_count,
        "test_errors": model.test_metrics.error_count,
        "test_accuracy": model.test_metrics.accuracy,
        "validation_errors": model.validation_metrics.error_count,
        "validation_accuracy": model.validation_metrics.accuracy,
        "worst_class": worst_class,
        "worst_recall": worst_recall,
        "teacher_agreement": model.teacher_agreement,
        "multiply_adds": model.predictions.mac_count,
        "balanced_validation_accuracy": model.validation_metrics.balanced_accuracy,
        "faults": model.selection_score.value,
        "faults_error": model.selection_score.standard_error,
        "onnx_bytes": export.file_bytes if export else None,
        "int8_kind": int8.kind if int8 else None,
        "int8_bytes": int8.file_bytes if int8 else None,
        "int8_agreement": int8.agreement if int8 else None,
        "int8_test_errors": int8.test_error_count if int8 else None,
        "file": export.filename if export else "",
        "competes": export.is_eligible if export else False,
        "refused": format_gate_failures(export.gate_failures) if export else "",
    }


def _average_over_seeds(results: RunResults) -> pd.DataFrame:
    """Return each model's and role's means before any shift, which only the first seed has."""
    rows = []
    for model in results.models:
        shift = model.export.shift if model.export else None
        test = shift.unshifted_test_metrics if shift else model.test_metrics
        validation = shift.unshifted_validation_metrics if shift else model.validation_metrics
        rows.append(
            {
                "model": model.name,
                "role": model.predictions.role,
                "parameters": model.predictions.parameter_count,
                "test_accuracy": test.accuracy,
                "test_errors": test.error_count,
                "validation_errors": validation.error_count,
            }
        )
    return pd.DataFrame(rows).groupby(["model", "role"], sort=False, as_index=False).mean()


def _build_metrics(results: RunResults, seed_means: pd.DataFrame) -> dict[str, Any]:
    metrics: dict[str, Any] = {"test_accuracy": {}, "test_errors": {}, "validation_errors": {}}
    for row in seed_means[seed_means.role != "member"].itertuples():
        model_name = get_model_name(row.model, row.role)
        metrics["test_accuracy"][model_name] = round(row.test_accuracy, 4)
        metrics["test_errors"][model_name] = round(row.test_errors, 1)
        metrics["validation_errors"][model_name] = round(row.validation_errors, 1)
    metrics["gain"] = {
        name: {
            "errors": round(gain.mean, 3),
            "low": round(gain.low, 3),
            "high": round(gain.high, 3),
            "verdict": gain.outcome,
        }
        for name, gain in results.gains.items()
    }
    metrics["test_images"] = results.candidate.test_metrics.image_count

    export = results.candidate_export
    if export.gate_failures:
        metrics["refused"] = {
            "file": export.filename,
            "reason": format_gate_failures(export.gate_failures),
            "reason_codes": [failure.reason for failure in export.gate_failures],
        }
    validation_metrics = results.candidate.validation_metrics
    worst_class, worst_recall = validation_metrics.find_worst_class()
    metrics["recommended"] = {
        "file": None if export.gate_failures else export.filename,
        "validation_accuracy": validation_metrics.accuracy,
        "worst_class": worst_class,
        "worst_recall": worst_recall,
        "unmeasured_classes": ", ".join(list_unmeasured_classes(validation_metrics)),
    }
    if export.shift:
        metrics["shift"] = _build_shift_metrics(export.shift, validation_metrics)
    return metrics


def _build_shift_metrics(shift: DecisionShift, after: ClassificationMetrics) -> dict[str, Any]:
    before = shift.unshifted_validation_metrics
    recalls = zip(after.classes, after.support, before.recalls, after.recalls, strict=True)
    return {
        "offsets": dict(shift.offsets),
        "validation_accuracy": {"before": before.accuracy, "after": after.accuracy},
        "validation_recall": {
            name: {"before": recall_before, "after": recall_after}
            for name, support, recall_before, recall_after in recalls
            if support
        },
    }


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    write_bytes_atomically(path, table.round(6).to_csv(index=False).encode())
