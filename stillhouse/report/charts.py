"""Charts of the report, rendered as PNG."""

import io

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from stillhouse.report.point_labels import add_point_labels

ROLE_COLORS = {"teacher": "#3d405b", "distilled": "#b5541c", "control": "#6f93ad"}


def create_axes(x_label: str, y_label: str) -> Axes:
    """Return the axes of a new figure in the report's style."""
    figure = Figure(figsize=(6, 3.7), dpi=150)
    axes = figure.add_axes((0.14, 0.14, 0.83, 0.82), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e9e6e1")
    axes.set_axisbelow(True)
    return axes


def create_size_axes(y_label: str) -> Axes:
    """Return new axes with the parameter count on a logarithmic x axis."""
    axes = create_axes("Parameters", y_label)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return axes


def render_png(axes: Axes) -> bytes:
    """Render the figure of `axes`, omitting Matplotlib's version so that bytes are reproducible."""
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png", metadata={"Software": None})  # type: ignore[union-attr]
    return buffer.getvalue()


def plot_accuracy_against_size(table: pd.DataFrame) -> bytes:
    return render_png(draw_accuracy_against_size(table))


def draw_accuracy_against_size(table: pd.DataFrame) -> Axes:
    """Draw rows of the results table, with a line that joins each student to its control."""
    axes = create_size_axes("Test accuracy")
    axes.set_position((0.17, 0.14, 0.8, 0.77))  # leaves space for "100.00%" and for the legend
    label_points = {}
    for name, rows in table.groupby("model", sort=False):
        axes.plot(rows.parameters, rows.test_accuracy, color="#b9b4ac", zorder=1)
        label_points[name] = rows.parameters.iloc[0], rows.test_accuracy.max()
    for role, rows in table.groupby("role", sort=False):
        color = ROLE_COLORS[role]
        area = 25 if role == "control" else 60  # a control must not hide an equal student
        axes.scatter(rows.parameters, rows.test_accuracy, s=area, c=color, label=role, zorder=2)

    # The margins leave space for the labels.
    axes.set_xlim(max(1, table.parameters.min()) / 3.2, table.parameters.max() * 3.2)
    max_error_rate = max(0.01, 1 - table.test_accuracy.min())
    y_min = max(-0.03, 1 - 1.2 * max_error_rate)
    axes.set_ylim(y_min, 1 + 0.12 * max_error_rate)
    axes.set_yticks([tick for tick in axes.get_yticks() if y_min <= tick <= 1.0001])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(ncols=3, loc="lower right", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    add_point_labels(axes, label_points, table[["parameters", "test_accuracy"]].to_numpy(float))
    return axes


def plot_learning_curves(curves: pd.DataFrame) -> bytes:
    """Plot the learning-curve table. A control is a dashed line in its student's color."""
    axes = create_axes("Training progress", "Validation error rate")
    for index, (name, model_curves) in enumerate(curves.groupby("model", sort=False)):
        color = ROLE_COLORS["teacher"] if name == "teacher" else f"C{index % 10}"
        for role, curve in model_curves.groupby("role", sort=False):
            if role == "control":
                axes.plot(curve.progress, curve.validation_error, "--", color=color)
            else:
                axes.plot(curve.progress, curve.validation_error, "-", color=color, label=name)
    axes.plot([], [], "--", color="gray", label="controls")  # one legend entry for all controls
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, ncols=2, fontsize=9)
    return render_png(axes)
