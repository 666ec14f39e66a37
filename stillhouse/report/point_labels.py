"""Labels for the points of a chart, positioned so that they cover no other label or marker."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

FONT_SIZE = 9
MAX_LABEL_LENGTH = 28
# These lengths are in typographic points.
MARKER_RADIUS = 4.5
LABEL_PADDING = 1.5
SEARCH_STEP = 3
MIN_LEADER_LENGTH = 9  # a label this far from its point is joined to it by a line


def add_point_labels(
    axes: Axes, points: Mapping[str, tuple[float, float]], markers: np.ndarray
) -> None:
    """Write each name at the nearest free position to its point. Set the axes' limits first.

    A name for which the axes have no free position left is omitted.

    Args:
        points: The (x, y) data coordinates that each name describes.
        markers: (N, 2), the data coordinates of all markers.
    """
    pixels_per_point = axes.figure.dpi / 72
    marker_centers = axes.transData.transform(markers)
    marker_radius = MARKER_RADIUS * pixels_per_point
    # Each row is a rectangle in pixels: left, bottom, right, top.
    obstacles = np.hstack([marker_centers - marker_radius, marker_centers + marker_radius])

    for name, point in points.items():
        text = axes.text(*point, _shorten_name(name), ha="center", va="center", fontsize=FONT_SIZE)
        half_size = np.array(text.get_window_extent().size) / 2 + LABEL_PADDING * pixels_per_point
        anchor = axes.transData.transform(point)
        center = _find_free_center(
            anchor, half_size, obstacles, axes.bbox, SEARCH_STEP * pixels_per_point
        )
        if center is None:
            text.remove()
            continue
        x, y = axes.transData.inverted().transform(center)
        text.set_position((x, y))
        obstacles = np.vstack([obstacles, [*(center - half_size), *(center + half_size)]])

        nearest_edge = np.clip(anchor, center - half_size, center + half_size)
        if np.linalg.norm(nearest_edge - anchor) > MIN_LEADER_LENGTH * pixels_per_point:
            leader = np.array([point, axes.transData.inverted().transform(nearest_edge)])
            axes.plot(*leader.T, color="#6b6873", linewidth=0.5, zorder=1)


def _find_free_center(
    anchor: np.ndarray, half_size: np.ndarray, obstacles: np.ndarray, bounds: Bbox, step: float
) -> np.ndarray | None:
    """Return the center of the free rectangle in `bounds` that is nearest to `anchor`, if any."""
    x_values = np.arange(bounds.xmin + half_size[0], bounds.xmax - half_size[0], step)
    y_values = np.arange(bounds.ymin + half_size[1], bounds.ymax - half_size[1], step)
    centers = np.stack(np.meshgrid(x_values, y_values), axis=-1).reshape(-1, 2)
    for obstacle in obstacles:
        is_clear = (centers + half_size <= obstacle[:2]) | (centers - half_size >= obstacle[2:])
        centers = centers[is_clear.any(axis=1)]
    if not len(centers):
        return None
    gaps = (np.abs(centers - anchor) - half_size).clip(min=0)
    # Among equally near positions, prefer the one directly above the anchor.
    preferred_center = anchor + np.array([0, 2 * half_size[1]])
    costs = np.linalg.norm(gaps, axis=1) + 0.25 * np.linalg.norm(centers - preferred_center, axis=1)
    return centers[costs.argmin()]


def _shorten_name(name: str) -> str:
    if len(name) <= MAX_LABEL_LENGTH:
        return name
    half_length = MAX_LABEL_LENGTH // 2
    return f"{name[: half_length - 1]}…{name[-half_length:]}"
