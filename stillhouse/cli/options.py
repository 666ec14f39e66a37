"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stillhouse.config.data import UnreadablePolicy

SourceArgument = Annotated[
    str, Argument(metavar="SRC", help="The dataset: a file, directory, archive or URL.")
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A .onnx or .safetensors file.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
UnreadableOption = Annotated[
    UnreadablePolicy, Option(help="Whether to fail on unreadable images, or list and skip them.")
]
TableOption = Annotated[
    str | None,
    Option(
        metavar="FILE", help="The label table's path inside the source, or 'none' to use no table."
    ),
]
ColumnOption = Annotated[
    str | None, Option(metavar="NAME", help="The name or number of the table's label column.")
]
PatternOption = Annotated[
    str | None,
    Option(metavar="REGEX", help="Extract labels from file names, as in '^(.+)_\\d+'."),
]
DepthOption = Annotated[
    int | None,
    Option(metavar="BITS", help="The bit depth of the data in 16-bit files, such as 12."),
]
