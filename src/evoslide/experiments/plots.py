"""The kinds of panel that only the experiments' charts use. Each is a `PanelPlotter`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from evoslide.report.formatting import truncate_label
from evoslide.report.pages import COLOURS
from evoslide.report.plots import SeriesPlot


@dataclass(frozen=True)
class RowPlot:
    """A horizontal bar for each row, or a point with its interval if there are `interval_columns`."""

    label_column: str
    value_column: str
    x_label: str
    interval_columns: tuple[str, str] | None = None

    def __call__(self, axes: Axes, rows: pd.DataFrame) -> None:
        positions = np.arange(len(rows))[::-1]
        if self.interval_columns:
            low_column, high_column = self.interval_columns
            axes.hlines(positions, rows[low_column], rows[high_column], COLOURS[4])
            axes.plot(rows[self.value_column], positions, "o", color=COLOURS[0])
        else:
            axes.barh(positions, rows[self.value_column], 0.6, color=COLOURS[0])
        axes.set_yticks(positions, [truncate_label(label, 32) for label in rows[self.label_column]])
        axes.set(xlabel=self.x_label, ylim=(-0.6, len(rows) - 0.4))


@dataclass(frozen=True)
class MethodPlot:
    """A point for each row and each of the columns `methods` that the table has."""

    label_column: str
    methods: Sequence[str]

    def __call__(self, axes: Axes, rows: pd.DataFrame) -> None:
        positions = np.arange(len(rows))
        available_methods = [method for method in self.methods if method in rows]
        scores = rows.assign(position=positions).melt("position", available_methods, var_name="method")
        plot = SeriesPlot("position", "value", "method", y_label="Test F1", lines=False, marker_size=6, alpha=0.8)
        plot(axes, scores)
        labels = [truncate_label(label, 14) for label in rows[self.label_column]]
        axes.set_xticks(positions, labels, rotation=30, ha="right")
        axes.margins(x=0.2)


def plot_repeat_boxes(axes: Axes, rows: pd.DataFrame) -> None:
    """Draw a box plot of each method's macro-F1 over the repeats."""
    macro_f1 = rows.groupby(["method", "repeat"], sort=False)["f1"].mean()
    methods = rows["method"].unique()
    axes.boxplot([macro_f1[method] for method in methods], tick_labels=methods, medianprops={"color": COLOURS[0]})
    axes.set(ylabel="Test macro-F1")


def plot_grid(axes: Axes, rows: pd.DataFrame) -> None:
    """Draw the mean held-out silhouette against generations, for each population size."""
    means = rows.groupby(["population", "generations"], as_index=False)["held_out_silhouette"].mean()
    means["population"] = "population " + means["population"].astype(str)
    SeriesPlot("generations", "held_out_silhouette", "population", "Generations", "Held-out silhouette")(axes, means)
