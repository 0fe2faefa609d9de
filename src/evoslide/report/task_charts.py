"""The charts of held-out predictions, one for each name that `Task.tabulate_figures` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from evoslide.report.charts import Chart, PanelPlotter, concatenate_columns
from evoslide.report.formatting import truncate_label
from evoslide.report.pages import COLOURS
from evoslide.report.plots import SeriesPlot
from evoslide.tasks.task import Columns

MAX_ANNOTATED_CLASSES = 12  # a larger confusion matrix has no counts in its cells
MAX_LABELLED_CLASSES = 40  # a larger one has no class names either


@dataclass(frozen=True)
class TaskFigure:
    title: str
    caption: str
    plot: PanelPlotter


def _plot_confusion_matrix(axes: Axes, rows: pd.DataFrame) -> None:
    class_names = [truncate_label(name, 16) for name in rows["label"].unique()]
    class_count = len(class_names)
    counts = rows["slides"].to_numpy().reshape(class_count, -1)
    fractions = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    is_annotated = class_count <= MAX_ANNOTATED_CLASSES
    if is_annotated:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if fractions[row, column] > 0.6 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    if class_count <= MAX_LABELLED_CLASSES:
        font_size, rotation = (9, 30) if is_annotated else (5, 90)
        axes.set_xticks(range(class_count), class_names, rotation=rotation, ha="right", size=font_size)
        axes.set_yticks(range(class_count), class_names, size=font_size)
    axes.set(xlabel="Predicted", ylabel="True")


def _plot_diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], ":", color="#888888", linewidth=1)


def _plot_roc_curves(axes: Axes, rows: pd.DataFrame) -> None:
    _plot_diagonal(axes)
    labels = "False positive rate", "True positive rate"
    SeriesPlot("false_positive", "true_positive", "class", *labels, markers=False)(axes, rows)


def _plot_calibration_curve(axes: Axes, rows: pd.DataFrame) -> None:
    _plot_diagonal(axes)
    labels = "Predicted probability", "Observed frequency"
    SeriesPlot("confidence", "share_right", "class", *labels, markers=False)(axes, rows)
    marker_areas = 10 + 120 * rows["slides"] / rows["slides"].max()
    colours = [COLOURS[index % len(COLOURS)] for index in pd.factorize(rows["class"])[0]]
    axes.scatter(rows["confidence"], rows["share_right"], marker_areas, colours)


TASK_FIGURES = {  # in the order of the page
    "confusion": TaskFigure(
        "Confusion matrix", "Held-out slides, shaded by their fraction of the true class.", _plot_confusion_matrix
    ),
    "roc": TaskFigure(
        "ROC curves",
        "Each class against the rest, averaged over any folds. A curve's area is the class's AUROC.",
        _plot_roc_curves,
    ),
    "calibration": TaskFigure(
        "Calibration",
        "Each class against the rest. On the dotted line, the predicted probability equals the observed frequency. "
        "Larger dots hold more slides.",
        _plot_calibration_curve,
    ),
}


def create_task_charts(figures_by_organ: Mapping[str, Mapping[str, Columns]]) -> list[Chart]:
    """Return a chart for each figure name in `figures_by_organ`, with a panel for each organ that has it.

    A name that is missing from `TASK_FIGURES` raises `KeyError`.
    """
    parts_by_name: dict[str, list[Columns]] = {name: [] for name in TASK_FIGURES}
    for organ, figures in figures_by_organ.items():
        for name, columns in figures.items():
            parts_by_name[name].append({"organ": organ} | columns)
    charts = []
    for name, figure in TASK_FIGURES.items():
        if parts := parts_by_name[name]:
            table = concatenate_columns(parts)
            charts.append(Chart(name=name, title=figure.title, caption=figure.caption, table=table, plot=figure.plot))
    return charts
