"""The chart of the held-out score against the dimension of the slide code."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from evoslide.evaluation.baselines import EQUAL_SIZE_BASELINES, METHOD_TITLES, MODEL_NAME
from evoslide.evaluation.results import CrossValidationResult
from evoslide.report.charts import Chart
from evoslide.report.plots import SeriesPlot

CHART_NAME = "score_by_size"
REFERENCE_METHOD = "full_logistic"  # is drawn as a horizontal line


def create_size_chart(results: Sequence[CrossValidationResult]) -> Chart:
    """Return the curves of the model and the equal-size baselines, with a panel for each of `results`."""
    table = pd.concat([_tabulate_curves(result) for result in results])
    table["method"] = table["method"].map(METHOD_TITLES)
    return Chart(
        name=CHART_NAME,
        title="Score against code dimension",
        caption="Held-out scores under a simple head. The dotted line is logistic regression on all features.",
        table=table,
        plot=_plot_curves,
    )


def _tabulate_curves(result: CrossValidationResult) -> pd.DataFrame:
    curves = result.tabulate_size_curve()
    reference = {
        "organ": result.organ,
        "method": REFERENCE_METHOD,
        "size": np.unique([1, curves["size"].max()]),
        "macro_f1": result.scores[REFERENCE_METHOD]["macro_f1"],
    }
    ordered_curves = [curves[curves["method"] == method] for method in (MODEL_NAME, *EQUAL_SIZE_BASELINES)]
    return pd.concat([*ordered_curves, pd.DataFrame(reference)])


def _plot_curves(axes: Axes, rows: pd.DataFrame) -> None:
    is_reference = rows["method"] == METHOD_TITLES[REFERENCE_METHOD]
    axes.axhline(rows["macro_f1"][is_reference].iloc[0], color="#333333", linestyle=":", linewidth=1)
    SeriesPlot("size", "macro_f1", "method", "Slide code dimension", "Macro-F1")(axes, rows[~is_reference])
    model_line = axes.lines[1]
    model_line.set(linewidth=2.5, zorder=3)
    sizes = sorted(set(rows["size"]))
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(size) for size in sizes])
