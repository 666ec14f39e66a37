"""`stillhouse evaluate`."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from stillhouse.cli.context import redirect_logs_to_stderr
from stillhouse.cli.options import (
    ColumnOption,
    DepthOption,
    JsonOption,
    ModelArgument,
    PatternOption,
    TableOption,
    UnreadableOption,
)
from stillhouse.report.formatting import format_percent

if TYPE_CHECKING:
    from stillhouse.inference.evaluate import Evaluation

MAX_PRINTED_CONFUSIONS = 10  # --json lists all of them


def evaluate(
    model: ModelArgument,
    source: Annotated[str, Argument(metavar="DATA", help="Labelled images, in any format.")],
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="A split's name, or all. The default is test, if it exists."),
    ] = None,
    include_training: Annotated[
        bool,
        Option("--include-training", help="Also evaluate images that the model was trained on."),
    ] = False,
    as_json: JsonOption = False,
    unreadable: UnreadableOption = "fail",
    table: TableOption = None,
    column: ColumnOption = None,
    pattern: PatternOption = None,
    depth: DepthOption = None,
) -> None:
    """Measure a model's accuracy, per-class precision and recall, and most common confusions."""
    from stillhouse.inference.evaluate import evaluate as evaluate_model

    with redirect_logs_to_stderr():
        evaluation = evaluate_model(
            model,
            source,
            split=split,
            include_training=include_training,
            unreadable=unreadable,
            table=table,
            column=column,
            pattern=pattern,
            depth=depth,
        )
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=1))
        return
    sections = [
        evaluation.notes,
        _format_accuracy(evaluation),
        _format_class_table(evaluation),
        _format_confusions(evaluation),
    ]
    print("\n\n".join("\n".join(lines) for lines in sections if lines))


def _format_accuracy(evaluation: Evaluation) -> list[str]:
    image_count = evaluation.images
    accuracy = format_percent(evaluation.accuracy, image_count)
    balanced_accuracy = format_percent(evaluation.balanced_accuracy, image_count)
    low, high = (format_percent(bound, image_count) for bound in evaluation.interval)
    # A source without splits is read as `train`, so that name would be misleading here.
    subject = "images"
    if evaluation.splits != ["train"]:
        *first_splits, last_split = evaluation.splits
        prefix = f"{', '.join(first_splits)} and " if first_splits else ""
        subject = f"{prefix}{last_split} images"
    return [
        f"Accuracy: {accuracy} of {image_count:,} {subject} "
        f"(95% confidence interval {low} to {high}).",
        _describe_training_images(evaluation),
        f"Balanced accuracy: {balanced_accuracy}.",
    ]


def _describe_training_images(evaluation: Evaluation) -> str:
    count = evaluation.training_images
    if count is None:
        return "This may be too high: without a training record, it may count training images."
    if not count:
        return "The model was trained on none of these images."
    images = "1 training image" if count == 1 else f"{count:,} training images"
    if evaluation.include_training:
        return f"This may be too high: it counts {images} (near-duplicates included)."
    return f"Left out: {images} (near-duplicates included); --include-training keeps them."


def _format_class_table(evaluation: Evaluation) -> list[str]:
    def format_cell(fraction: float | None) -> str:
        return "-" if fraction is None else format_percent(fraction, evaluation.images)

    name_width = max(len(name) for name in ("Class", *evaluation.classes))
    lines = [f"{'Class':{name_width}}{'Images':>10}{'Precision':>11}{'Recall':>11}"]
    for name, metrics in evaluation.classes.items():
        precision = format_cell(metrics.precision)
        recall = format_cell(metrics.recall)
        lines.append(f"{name:{name_width}}{metrics.images:10,}{precision:>11}{recall:>11}")
    return lines


def _format_confusions(evaluation: Evaluation) -> list[str]:
    if not evaluation.confusions:
        return ["No confusions."]
    lines = ["Confusions:"]
    for label, predicted_label, count in evaluation.confusions[:MAX_PRINTED_CONFUSIONS]:
        lines.append(f"{count:6,}  {label} predicted as {predicted_label}")
    return lines
