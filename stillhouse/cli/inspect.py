"""`stillhouse inspect`."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from stillhouse.cli.context import redirect_logs_to_stderr
from stillhouse.cli.options import (
    ColumnOption,
    DepthOption,
    JsonOption,
    PatternOption,
    SourceArgument,
    TableOption,
)
from stillhouse.utils.errors import StillhouseError


def inspect(
    source: SourceArgument,
    as_json: JsonOption = False,
    grid: Annotated[
        Path | None,
        Option(metavar="FILE.png", help="Save a grid of example images, one row for each class."),
    ] = None,
    table: TableOption = None,
    column: ColumnOption = None,
    pattern: PatternOption = None,
    depth: DepthOption = None,
) -> None:
    """Show a dataset's format, splits, shapes, class counts and duplicates."""
    from stillhouse.data.codec.strings import format_file_errors
    from stillhouse.data.example_grid import draw_example_grid
    from stillhouse.data.loaders.visualization import save_image
    from stillhouse.data.reader import build_read_options
    from stillhouse.data.source_summary import summarize_source

    read_options = build_read_options(table=table, column=column, pattern=pattern, depth=depth)
    with redirect_logs_to_stderr():
        summary, examples = summarize_source(source, read_options, collect_examples=bool(grid))
    print(json.dumps(summary, indent=2) if as_json else _format_summary(summary))

    if grid:
        save_image(draw_example_grid(examples), grid)
    if summary["unreadable"]:
        listing = "".join(f"\n  {line}" for line in format_file_errors(summary["unreadable"]))
        raise StillhouseError(
            f"These files are unreadable. Repair or remove them; --json lists them all:{listing}",
            reason="unreadable_images",
        )


def _format_summary(summary: dict[str, Any]) -> str:
    heading = f"Format: {summary['format']}, with {len(summary['classes']):,} classes"
    table = _format_table(_build_split_rows(summary))
    notes = [*summary["notes"], _format_duplicates(summary)]
    return "\n\n".join([heading, table, "\n".join(notes)])


def _build_split_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Return the cells of a table with one column for each split."""
    splits = summary["splits"].values()
    rows = [
        ["", *summary["splits"]],
        ["images", *(f"{split['images']:,}" for split in splits)],
        *_build_shape_rows(splits),
        ["duplicates", *(f"{split['duplicates']:,}" for split in splits)],
        ["soft labels", *("yes" if split["soft_labels"] else "no" for split in splits)],
    ]
    for class_name in summary["classes"]:
        printable_name = class_name if class_name.isprintable() else ascii(class_name)
        row = [f"class {printable_name}"]
        for split in splits:
            class_counts = split["class_counts"]  # None if the split is unlabelled
            row.append(f"{class_counts[class_name]:,}" if class_counts else "-")
        rows.append(row)
    return rows


def _build_shape_rows(splits: Collection[dict[str, Any]]) -> list[list[str]]:
    def format_shapes(key: str) -> list[str]:
        return ["×".join(map(str, split[key])) for split in splits]

    if all(split["images_with_shape"] == split["images"] for split in splits):
        return [["shape (H×W×C)", *format_shapes("shape")]]
    return [
        ["most common shape (H×W×C)", *format_shapes("shape")],
        ["images with that shape", *(f"{split['images_with_shape']:,}" for split in splits)],
        ["smallest shape", *format_shapes("smallest_shape")],
        ["largest shape", *format_shapes("largest_shape")],
    ]


def _format_duplicates(summary: dict[str, Any]) -> str:
    descriptions = []
    for key, singular, plural in (
        ("duplicates_across_splits", "image is also", "images are also"),
        (
            "near_duplicates_across_splits",
            "image has a near-duplicate",
            "images have a near-duplicate",
        ),
    ):
        for split_pair, count in summary[key].items():
            first_split, _, second_split = split_pair.partition("/")
            if count:
                predicate = singular if count == 1 else plural
                descriptions.append(f"{count:,} {second_split} {predicate} in {first_split}")
    listing = "".join(f"\n  {description}" for description in descriptions)
    return f"Duplicates across splits:{listing or ' none found'}"


def _format_table(rows: list[list[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    name_width, *cell_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *cells in rows:
        aligned_cells = map(str.rjust, cells, cell_widths, strict=True)
        lines.append("  ".join([name.ljust(name_width), *aligned_cells]))
    return "\n".join(lines)
