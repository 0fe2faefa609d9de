"""A chart is a tidy table and a function that plots one panel of it. The table is saved beside the SVG file."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evoslide.data.case_table import DEFAULT_ORGAN
from evoslide.io.tables import write_csv
from evoslide.report.formatting import truncate_label
from evoslide.utils.files import write_text

type PanelPlotter = Callable[[Axes, pd.DataFrame], None]

FIGURE_DIRECTORY = "figures"  # inside a command's output directory
SINGLE_PANEL_INCHES = 5.2, 3.6
PAGE_WIDTH_INCHES = 10.8
PANEL_HEIGHT_INCHES = 3.2
MAX_PANEL_TITLE_LENGTH = 44
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "evoslide",
    "text.parse_math": False,  # a user's labels may contain dollar signs
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.fontsize": 8,
    "legend.framealpha": 0.7,
    "legend.edgecolor": "none",
    "lines.markersize": 4,
}


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply `STYLE` to Matplotlib. Missing glyphs are ignored, since the browser renders the text."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


@dataclass(frozen=True)
class RenderedChart:
    title: str
    caption: str
    svg: bytes


@dataclass(frozen=True, kw_only=True)
class Chart:
    name: str  # the stem of its SVG and CSV files
    title: str
    caption: str
    table: pd.DataFrame
    plot: PanelPlotter
    panel_column: str = "organ"  # each of its values gets a panel
    max_panels_per_row: int = 3

    def save(self, output_directory: Path) -> RenderedChart:
        """Write the chart's SVG and CSV files to `FIGURE_DIRECTORY` in `output_directory`."""
        svg = self._render_svg()
        write_text(output_directory / FIGURE_DIRECTORY / f"{self.name}.svg", svg)
        write_csv(output_directory / FIGURE_DIRECTORY / f"{self.name}.csv", self.table)
        return RenderedChart(self.title, self.caption, svg.encode())

    def _render_svg(self) -> str:
        panels = list(self.table.groupby(self.panel_column, sort=False))
        column_count = min(self.max_panels_per_row, len(panels))
        row_count = math.ceil(len(panels) / column_count)
        buffer = io.StringIO()
        with apply_style():
            figure = Figure(_compute_figure_size(row_count, column_count), layout="constrained")
            for position, (panel_name, rows) in enumerate(panels, start=1):
                axes = figure.add_subplot(row_count, column_count, position)
                self.plot(axes, rows)
                if panel_name != DEFAULT_ORGAN:
                    axes.set_title(_format_panel_title(str(panel_name)))
            figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
        return buffer.getvalue()


def _compute_figure_size(row_count: int, column_count: int) -> tuple[float, float]:
    if row_count == column_count == 1:
        return SINGLE_PANEL_INCHES
    panel_width = PAGE_WIDTH_INCHES / max(column_count, 2.2)  # two panels do not fill the page
    return panel_width * column_count, PANEL_HEIGHT_INCHES * row_count


def _format_panel_title(panel_name: str) -> str:
    return truncate_label(panel_name.removeprefix(f"{DEFAULT_ORGAN}: "), MAX_PANEL_TITLE_LENGTH)


def concatenate_columns(parts: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Stack `parts`, which map column names to values, into one table. A scalar is broadcast to its part's rows."""
    return pd.concat([pd.DataFrame(columns) for columns in parts], ignore_index=True)
