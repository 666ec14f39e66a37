"""reports/report.html: the report stage's page about a run and its candidate."""

import numpy as np
import pandas as pd

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.artifacts.soft_labels import SoftLabelStore
from stillhouse.evaluation.gate import list_unmeasured_classes
from stillhouse.evaluation.holdout_outputs import HoldoutOutputs
from stillhouse.evaluation.image_table import list_unchecked_classes, select_suspected_errors
from stillhouse.evaluation.results import RunResults
from stillhouse.report import charts
from stillhouse.report.control_wins import explain_control_win
from stillhouse.report.data_files import build_learning_curve_table, build_results_table
from stillhouse.report.galleries import build_review_gallery, build_soft_label_gallery
from stillhouse.report.model_sections import build_model_sections, write_errors_picture
from stillhouse.report.template import write_page
from stillhouse.utils import paths
from stillhouse.utils.atomic import write_bytes_atomically


def write_report_page(
    results: RunResults, store: SoftLabelStore, image_table: pd.DataFrame, title: str
) -> None:
    """Write reports/report.html, and its images to reports/pictures for the Prefect UI."""
    dataset = results.dataset
    table = build_results_table(results)
    chart_images = {
        "size": charts.plot_accuracy_against_size(table[table.file != ""]),
        "curves": charts.plot_learning_curves(build_learning_curve_table(results)),
    }
    for name, content in chart_images.items():
        write_bytes_atomically(paths.PICTURES_DIRECTORY / f"{name}.png", content)
    model = build_model_sections(_build_candidate_outputs(results))
    write_errors_picture(model.worst_errors, paths.PICTURES_DIRECTORY / "mistakes.png")

    unlabelled_rows = image_table[image_table.split == "unlabelled"]
    write_page(
        paths.REPORT_FILE,
        page="run",
        title=title,
        model=model,
        results=results,
        split_sizes={split: len(dataset.get_indices(split)) for split in SPLIT_NAMES},
        unmeasured_classes=list_unmeasured_classes(results.candidate.validation_metrics),
        control_wins={name: explain_control_win(results, name) for name in results.gains},
        chart_images=chart_images,
        informative_images=build_soft_label_gallery(dataset, store.arrays["plain"]),
        suspected_label_errors=build_review_gallery(dataset, select_suspected_errors(image_table)),
        unchecked_classes=list_unchecked_classes(image_table),
        uncertain_images=build_review_gallery(dataset, unlabelled_rows),
        soft_label_metadata=store.metadata,
    )


def _build_candidate_outputs(results: RunResults) -> HoldoutOutputs:
    predictions = results.candidate.predictions
    export = results.candidate_export
    logits = np.concatenate([predictions.validation_logits, predictions.test_logits])
    return HoldoutOutputs(
        name=export.filename,
        dataset=results.dataset,
        model_classes=results.dataset.classes,
        indices=results.dataset.get_indices("validation", "test"),
        logits=logits / predictions.temperature,
        logit_offsets=export.shift.offsets if export.shift else {},
    )
