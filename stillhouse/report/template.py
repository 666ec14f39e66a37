"""The template that renders both reports/report.html and reports/release.html."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from stillhouse.data.codec.strings import format_truncated_list
from stillhouse.data.codec.thumbnails import SMALL_IMAGE_MAX_SIDE
from stillhouse.evaluation.gate import format_gate_failures
from stillhouse.report import formatting
from stillhouse.utils.atomic import write_bytes_atomically

MAX_THUMBNAIL_SIDE = 256


def write_page(path: Path, **variables: Any) -> None:
    """Render report.html, whose first comment lists the `variables`, and write it atomically."""
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "data_uri": formatting.encode_data_uri,
        "file_size": formatting.format_file_size,
        "gate_failures": format_gate_failures,
        "number": _format_number,
        "percent": formatting.format_percent,
        "percentage_points": formatting.format_percentage_points,
        "thumbnail_uri": _encode_thumbnail,
        "truncated_list": format_truncated_list,
    }
    environment.tests["small_image"] = _is_small_image
    page_html = environment.get_template("report.html").render(variables)
    write_bytes_atomically(path, page_html.encode(errors="replace"))


def _is_small_image(image: np.ndarray) -> bool:
    return max(image.shape) <= SMALL_IMAGE_MAX_SIDE


def _encode_thumbnail(image: np.ndarray) -> str:
    """Return a data URI of a uint8 (H, W, C) image. Photographs use JPEG to keep the page small."""
    image_format = "png" if _is_small_image(image) else "jpeg"
    thumbnail = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    thumbnail.thumbnail((MAX_THUMBNAIL_SIDE, MAX_THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    thumbnail.save(buffer, image_format, quality=85)
    return formatting.encode_data_uri(buffer.getvalue(), image_format)


def _format_number(value: float | None) -> str:
    """Format with thousands separators and at most one decimal; a missing value is a dash."""
    if value is None or math.isnan(value):
        return "–"
    return f"{value:,.1f}".removesuffix(".0")
