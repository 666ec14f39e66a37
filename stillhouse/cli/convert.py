"""`stillhouse convert`: convert one dataset, without a workspace."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stillhouse.cli.options import (
    ColumnOption,
    DepthOption,
    PatternOption,
    SourceArgument,
    TableOption,
    UnreadableOption,
)
from stillhouse.config.data import FORMAT_NAMES, FitMode
from stillhouse.utils.errors import StillhouseError


def convert(
    source: SourceArgument,
    destination: Annotated[
        Path,
        Argument(
            metavar="DST",
            help="A new directory, or a .npz, .pkl, .csv, .parquet or .tfrecord file.",
        ),
    ],
    to: Annotated[
        str, Option(metavar="FORMAT", help=f"The output format: {', '.join(FORMAT_NAMES)}.")
    ],
    size: Annotated[
        str | None,
        Option(help="Resize every image to a square (32), to HEIGHTxWIDTH (24x32), or auto."),
    ] = None,
    fit: Annotated[
        FitMode, Option(help="How to reach --size: centre crop, or resize the whole image.")
    ] = "crop",
    channels: Annotated[int | None, Option(help="1 for grayscale, 3 for RGB.")] = None,
    unreadable: UnreadableOption = "fail",
    table: TableOption = None,
    column: ColumnOption = None,
    pattern: PatternOption = None,
    depth: DepthOption = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace DST if it is a file or an earlier export.")
    ] = False,
) -> None:
    """Convert a dataset to another format."""
    from stillhouse.data.codec.strings import format_file_errors
    from stillhouse.data.load import load
    from stillhouse.data.save import check_destination, save

    _check_no_overlap(Path(source), destination)
    check_destination(destination, to, overwrite)
    dataset = load(
        source,
        size=_parse_size(size),
        fit=fit,
        channels=channels,
        unreadable=unreadable,
        table=table,
        column=column,
        pattern=pattern,
        depth=depth,
    )
    for note in dataset.notes:
        print(note)
    for line in format_file_errors(dataset.unreadable):
        print(f"Skipped {line}", file=sys.stderr)
    save(dataset, destination, to, overwrite=overwrite)

    counts = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
    first_split = next(iter(dataset.splits.values()))
    shape = "×".join(map(str, first_split.images.shape[1:]))
    print(f"Wrote {destination} as {to}: {counts}; {shape}; classes: {len(dataset.classes)}")


def _check_no_overlap(source: Path, destination: Path) -> None:
    """A directory written inside the source would later be read as a class or a second dataset."""
    source_path = source.expanduser().resolve()
    destination_path = destination.expanduser().resolve()
    if source_path.is_relative_to(destination_path) or destination_path.is_relative_to(source_path):
        raise StillhouseError(
            f"DST {destination} and SRC {source} overlap. Choose a DST outside the source.",
            reason="destination_overlaps_source",
        )


def _parse_size(text: str | None) -> Any:
    """Parse `32` or `24x32` as (height, width). Return other values for `load` to validate."""
    match = re.fullmatch(r"(\d+)(?:\s*[x×,]\s*(\d+))?", (text or "").strip().lower())
    if match is None:
        return text
    height, width = match.groups()
    return int(height), int(width or height)
