"""The kinds of panel that several charts share. Each instance is a `PanelPlotter`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from evoslide.report.formatting import truncate_label
from evoslide.report.pages import COLOURS

MARKERS = "os^Dv"
MAX_LEGEND_ENTRIES = 12
MUTED_COLOUR = "#bbbbbb"
OTHER_GROUP = "other"  # is drawn in `MUTED_COLOUR`, behind the named groups


@dataclass(frozen=True)
class SeriesPlot:
    """A line or a set of points for each value of `group_column`."""

    x_column: str
    y_column: str
    group_column: str
    x_label: str = ""
    y_label: str = ""
    lines: bool = True
    markers: bool = True
    marker_size: float = 4
    alpha: float | None = None
    legend_labels: Mapping[str, str] = field(default_factory=dict)  # by group; the default is the group's value

    def __call__(self, axes: Axes, rows: pd.DataFrame) -> None:
        handles, labels = [], []
        for index, (group, group_rows) in enumerate(rows.groupby(self.group_column, sort=False)):
            x, y = group_rows[self.x_column].to_numpy(), group_rows[self.y_column].to_numpy()
            handles += axes.plot(x, y, **self._get_line_style(index, group))
            labels.append(truncate_label(self.legend_labels.get(group, group)))
        if 1 < len(labels) <= MAX_LEGEND_ENTRIES:
            axes.legend(handles, labels, ncols=1 + len(labels) // 7, handlelength=1.4, columnspacing=0.8)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        if rows[self.x_column].dtype.kind == "i":
            axes.locator_params("x", integer=True)

    def _get_line_style(self, index: int, group: str) -> dict[str, Any]:
        style = {
            "color": COLOURS[index % len(COLOURS)],
            "linestyle": "-" if self.lines else "none",
            "marker": MARKERS[index % len(MARKERS)] if self.markers else None,
            "markersize": self.marker_size,
            "markeredgewidth": 0,
            "alpha": self.alpha,
        }
        return style | {"color": MUTED_COLOUR, "zorder": 1} if group == OTHER_GROUP else style


@dataclass(frozen=True)
class FeatureBarPlot:
    """A bar for each value of the `feature` column."""

    height_column: str
    y_label: str
    highlight_column: str | None = None  # boolean; the bars of its false rows are muted

    def __call__(self, axes: Axes, rows: pd.DataFrame) -> None:
        is_highlighted = rows[self.highlight_column] if self.highlight_column else np.ones(len(rows), bool)
        positions = range(len(rows))
        axes.bar(positions, rows[self.height_column], color=np.where(is_highlighted, COLOURS[0], MUTED_COLOUR))
        axes.set_xticks(positions, rows["feature"], rotation=90, size=6.5)
        axes.set(xlabel="Feature", ylabel=self.y_label)
