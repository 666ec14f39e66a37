"""The model card, release/card.md: what the recipient of the released model needs to know."""

import math
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from stillhouse.artifacts.dataset import SPLIT_NAMES
from stillhouse.config.schema import PipelineConfig
from stillhouse.data.preprocessing import MIN_JPEG_DRAFT_SIDE
from stillhouse.evaluation.metrics import ClassificationMetrics
from stillhouse.release.evaluated_model import EvaluatedModel
from stillhouse.release.registry import Headline
from stillhouse.report.formatting import (
    escape_markdown,
    format_file_size,
    format_markdown_table,
    format_percent,
)

_TEMPLATE_FILE = Path(__file__).with_name("card.md")


def render_model_card(
    model: EvaluatedModel, accuracy_lines: Headline, teacher: str | None, config: PipelineConfig
) -> str:
    """Return the card of `model` as Markdown.

    Args:
        accuracy_lines: The result of `describe_accuracy`.
        teacher: A description of the model's own teacher, or None if it is unknown.
    """
    predictor = model.predictor
    split_sizes = {split: len(model.dataset.get_indices(split)) for split in SPLIT_NAMES}
    is_distilled = "-control" not in model.name and model.name != "teacher.onnx"
    jpeg_draft_side = None
    if predictor.dataset_image_size:
        jpeg_draft_side = max(*predictor.dataset_image_size, MIN_JPEG_DRAFT_SIDE)

    environment = Environment(undefined=StrictUndefined, keep_trailing_newline=True)
    environment.filters["escape_markdown"] = escape_markdown
    template = environment.from_string(_TEMPLATE_FILE.read_text(encoding="utf-8"))
    return template.render(
        model_name=model.name,
        dataset_name=config.data.name,
        split_sizes=", ".join(f"{size:,} {split}" for split, size in split_sizes.items() if size),
        is_trained_on_current_dataset=model.is_trained_on_current_dataset,
        predictor=predictor,
        file_size=format_file_size(len(model.content)),
        accuracy_lines=accuracy_lines,
        class_table=_format_class_table(model),
        teacher=(teacher or "not recorded") if is_distilled else None,
        jpeg_draft_side=jpeg_draft_side,
    )


def _format_class_table(model: EvaluatedModel) -> str:
    """Return a row for each model output. The dataset's classes may differ from the model's."""
    model_classes = model.predictor.classes
    columns = {
        "Output index": [str(index) for index in range(len(model_classes))],
        "Class": model_classes,
    }
    for split in ("test", "validation"):
        metrics = model.compute_unseen_metrics(split)
        supports = dict(zip(metrics.classes, metrics.support, strict=True))
        title = split.capitalize()
        columns[f"{title} images"] = [f"{supports.get(name, 0):,}" for name in model_classes]
        columns[f"{title} recall"] = _format_recalls(metrics, model_classes)
        if model.logit_offsets:
            unshifted_metrics = model.compute_unseen_metrics(split, is_shifted=False)
            heading = f"{title} recall without the shift"
            columns[heading] = _format_recalls(unshifted_metrics, model_classes)
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return format_markdown_table(list(columns), rows)


def _format_recalls(metrics: ClassificationMetrics, class_names: list[str]) -> list[str]:
    recalls = {
        name: format_percent(recall, support)
        for name, recall, support in zip(
            metrics.classes, metrics.recalls, metrics.support, strict=True
        )
    }
    return [recalls.get(name, format_percent(math.nan, 0)) for name in class_names]
