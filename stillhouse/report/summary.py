"""A short results table for the console and the Prefect UI, read from the report stage's files.

An idle run shows it, so this module must stay quick to import.
"""

import csv
import json

from stillhouse.report.formatting import (
    format_markdown_table,
    format_percent,
    format_percentage_points,
)
from stillhouse.utils import paths

HEADINGS = ["Model", "Parameters", "Accuracy", "Control", "Gain (points)", "Distillation"]
_OUTCOME_DESCRIPTIONS = {"helped": "helped", "hurt": "hurt", "unclear": "no significant difference"}


def load_summary_rows() -> list[list[str]]:
    """Return the cells under `HEADINGS` for the teacher and each student.

    Accuracies are those of the exported files, on the test split. A gain is over all seeds.
    """
    metrics = json.loads(paths.METRICS_FILE.read_text())
    image_count = metrics["test_images"]
    with paths.RESULTS_FILE.open(encoding="utf-8", newline="") as file:
        result_rows = list(csv.DictReader(file))
    exported_rows = {(row["model"], row["role"]): row for row in result_rows if row["file"]}

    def format_model_cells(name: str, role: str) -> list[str]:
        parameter_count = int(exported_rows[name, role]["parameters"])
        return [name, f"{parameter_count:,}", format_accuracy(name, role)]

    def format_accuracy(name: str, role: str) -> str:
        return format_percent(float(exported_rows[name, role]["test_accuracy"]), image_count)

    summary_rows = [[*format_model_cells("teacher", "teacher"), "", "", ""]]
    for name, gain in metrics["gain"].items():
        mean, low, high = (
            format_percentage_points(gain[key], image_count) for key in ("errors", "low", "high")
        )
        seed_count = sum(row["model"] == name and row["role"] == "control" for row in result_rows)
        seeds = "one seed" if seed_count == 1 else f"{seed_count} seeds"
        summary_rows.append(
            [
                *format_model_cells(name, "distilled"),
                format_accuracy(name, "control"),
                f"{mean} ({low} to {high})",
                f"{_OUTCOME_DESCRIPTIONS[gain['verdict']]}, {seeds}",
            ]
        )
    return summary_rows


def format_markdown_summary() -> str:
    return format_markdown_table(HEADINGS, load_summary_rows())


def format_terminal_summary() -> str:
    """Return the table and the report's path, with ANSI styles if stdout is a terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*HEADINGS, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for numeric_column in table.columns[1:5]:
        numeric_column.justify = "right"
    for row in load_summary_rows():
        table.add_row(*row)
    console = Console(width=140)
    with console.capture() as capture:
        console.print(table)
    page_path = paths.RELEASE_PAGE_FILE if paths.RELEASE_PAGE_FILE.exists() else paths.REPORT_FILE
    return f"{capture.get()}Report: {page_path.resolve()}"
