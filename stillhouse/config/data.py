"""The `data` and `convert` sections."""

import re
from dataclasses import dataclass
from typing import Literal

from stillhouse.config.base import NAME_PATTERN, BaseConfig, check_image_size, constrained_field
from stillhouse.utils.urls import is_url

# The modules of stillhouse.data.formats, in detection order: most specific signature first.
FORMAT_NAMES = ("tfrecord", "parquet", "npz", "imagefolder", "idx", "pickle", "csv")

FitMode = Literal["crop", "resize"]
UnreadablePolicy = Literal["fail", "skip"]

CAPTURE_TIME_GROUP = "capture_time"  # the value of `data.group` that is not a regular expression


def is_descriptor(source: str) -> bool:
    """Return whether `source` names a local YAML file that says where to download a dataset."""
    return not is_url(source) and source.lower().endswith((".yaml", ".yml"))


@dataclass(frozen=True, kw_only=True)
class ReadOptions(BaseConfig):
    """Options that resolve ambiguities in a source.

    Attributes:
        table: The path of the label table in the source, or `none` to ignore all tables.
        column: The name of the label column, or its 1-based index.
        pattern: A regular expression whose only group extracts the label from a file name.
        depth: The number of significant bits, for image files of 16 bits or more.
    """

    table: str | None = None
    column: str | int | None = None
    pattern: str | None = None
    depth: int | None = constrained_field(None, ge=1, le=16)

    def __post_init__(self) -> None:
        if self.pattern is not None and _compile_regex("pattern", self.pattern).groups != 1:
            raise ValueError(
                "pattern needs exactly one capturing group (a pair of parentheses) around the "
                "label, as in ^(.+)_"
            )
        uses_table = self.column or self.table not in (None, "none")
        if self.pattern and uses_table:
            raise ValueError(
                "pattern cannot be combined with table or column. Give one source of labels"
            )
        # The library and the command line construct this class without pydantic.
        if self.depth not in (None, *range(1, 17)):
            raise ValueError("depth must be a number of bits from 1 to 16")


@dataclass(frozen=True, kw_only=True)
class DataConfig(ReadOptions):
    """The `data` section.

    Attributes:
        name: The dataset's name in the paths of exports.
        source: A descriptor, file, directory, archive or URL with the labelled images.
        unlabelled: A source of additional images for the teacher to label.
        size: The stored image size in pixels: one side, (height, width) or `auto`.
        channels: The stored channel count, or None to take it from the source.
        fit: How an image of another aspect ratio is converted to `size`.
        splits: `source` keeps the source's validation and test splits. `redraw` pools them with
            its training images, and draws all splits as if the source had none.
        validation: The fraction held out for validation, if the source has no such split.
        test: The fraction held out for testing, if the source has no such split.
        group: A regular expression that extracts a group key from an image's id, or
            `capture_time` to group by capture session. A group is never divided between splits.
        labels: Keep only this many training labels, and treat the other images as unlabelled.
        unreadable: Whether an unreadable image is an error or is skipped. `auto` skips a few,
            such as a partially copied file, and fails on more.
        seed: The seed of the split assignment.
    """

    name: str = constrained_field("mnist", pattern=NAME_PATTERN)
    source: str
    unlabelled: str
    size: Literal["auto"] | int | tuple[int, int] = "auto"
    channels: Literal[1, 3] | None = None
    fit: FitMode = "crop"
    splits: Literal["source", "redraw"] = "source"
    validation: float = constrained_field(0.08, gt=0, lt=1)
    test: float = constrained_field(0.15, gt=0, lt=1)
    group: str | None = None
    labels: int | None = constrained_field(None, gt=0)
    unreadable: Literal["auto", "fail", "skip"] = "auto"
    seed: int = constrained_field(0, ge=0)

    def __post_init__(self) -> None:
        for key, source in self.sources.items():
            _check_source(key, source)
        check_image_size(self.size)
        if self.group:
            _compile_regex("group", self.group)
        super().__post_init__()

    @property
    def sources(self) -> dict[str, str]:
        """Both sources, by their keys in this section."""
        return {"source": self.source, "unlabelled": self.unlabelled}


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(BaseConfig):
    """An entry of the `convert` section, whose key is the name of a format."""

    to: str  # the output path
    limit: int | None = constrained_field(None, gt=0)  # the approximate total image count


def _compile_regex(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{key} is not a regular expression: {error}") from None


def _check_source(key: str, source: str) -> None:
    if not source.strip():
        raise ValueError(f"{key} is empty. For no data, write sources/none.yaml")
    if source.startswith("~"):
        raise ValueError(f"{key} starts with ~, which DVC does not expand. Write the full path")
    if "://" in source and not is_url(source):
        raise ValueError(
            f"{key} must be a path or an http(s) URL. "
            "Import data from other storage into the workspace with `dvc import-url`"
        )
