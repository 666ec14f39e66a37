"""Formatting of numbers, text and images, shared by the console, the report and the Prefect UI."""

import math
import re
from base64 import b64encode

_MAX_IMAGES_FOR_ONE_DECIMAL = 2000
# Markdown's special characters, and the punctuation that turns a URL into a link.
_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*_\[\]<>|&~$]|:(?=//)|\.(?<=www\.)")


def format_percent(fraction: float, image_count: int) -> str:
    """Format `fraction` with the precision that `image_count` supports; NaN is "not measured"."""
    if math.isnan(fraction):
        return "not measured"
    return f"{fraction:.{_get_decimal_count(image_count)}%}"


def format_percentage_points(error_difference: float, image_count: int) -> str:
    """Format a difference in error counts as signed percentage points of accuracy."""
    return f"{100 * error_difference / image_count:+.{_get_decimal_count(image_count)}f}"


def format_file_size(byte_count: float) -> str:
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:.1f} MB"
    return f"{byte_count / 1e3:.0f} kB"


def escape_markdown(value: object) -> str:
    """Return `value` as one line that Markdown renders literally."""
    single_line = " ".join(str(value).split())
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", single_line)


def format_markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table. The cells of `rows` are escaped; `headings` are not."""
    separator = ["---"] * len(headings)
    escaped_rows = [[escape_markdown(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, separator, *escaped_rows])


def encode_data_uri(content: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{b64encode(content).decode()}"


def _get_decimal_count(image_count: int) -> int:
    return 2 if image_count > _MAX_IMAGES_FOR_ONE_DECIMAL else 1
