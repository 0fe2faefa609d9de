"""Scatter plots of the final model's slide codes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from evoslide.data.case_table import LabelledCaseTable
from evoslide.report.charts import Chart, concatenate_columns
from evoslide.report.embeddings import compute_tsne, compute_umap, take_first_two_axes
from evoslide.report.plots import OTHER_GROUP, SeriesPlot
from evoslide.tasks.sample import compute_principal_axes
from evoslide.training.predictor import Predictor
from evoslide.utils import extras
from evoslide.utils.arrays import Floats, Ints, Strings
from evoslide.utils.workers import limit_blas_threads

type CasesByOrgan = Mapping[str, LabelledCaseTable]

CHART_NAMES = ("codes_by_diagnosis", "codes_by_hospital", "tsne", "umap")
MAX_PLOTTED_SLIDES = 600  # of each organ
MAX_EMBEDDED_SLIDES = 250  # of each organ, for t-SNE and UMAP
MIN_UMAP_SLIDES = 500  # a smaller organ does not justify UMAP's compilation time
MAX_NAMED_SITES = 5
TRAINING_SET_CAVEAT = "These are the model's training slides, so the classes separate better than on new slides."


def create_code_charts(cases_by_organ: CasesByOrgan, predictors: Mapping[str, Predictor]) -> list[Chart]:
    """Return plots of each organ's codes by diagnosis and by site, and embeddings before and after reduction."""
    table = concatenate_columns(
        _tabulate_codes(organ, cases, predictors[organ]) for organ, cases in cases_by_organ.items()
    )
    plot_codes = partial(_plot_points, x_label="First axis", y_label="Second axis")
    charts = [
        Chart(
            name="codes_by_diagnosis",
            title="Slide codes by diagnosis",
            caption=TRAINING_SET_CAVEAT,
            table=table,
            plot=partial(plot_codes, group_column="diagnosis"),
        )
    ]
    if table["hospital"].nunique() > 1:
        site_chart = Chart(
            name="codes_by_hospital",
            title="Slide codes by site",
            caption="The same points, with the largest sites named. Mixed colours indicate a site-invariant code.",
            table=table.sort_values(["organ", "hospital"], kind="stable"),
            plot=partial(plot_codes, group_column="hospital"),
        )
        charts.append(site_chart)
    charts.append(_create_embedding_chart("tsne", "t-SNE", compute_tsne, cases_by_organ, predictors))
    large_organs = {organ: cases for organ, cases in cases_by_organ.items() if len(cases) >= MIN_UMAP_SLIDES}
    if large_organs and extras.is_installed("umap"):
        charts.append(_create_embedding_chart("umap", "UMAP", compute_umap, large_organs, predictors))
    return charts


def _sample_indices(cases: LabelledCaseTable, max_count: int) -> Ints:
    """Return up to `max_count` random rows of `cases`, sorted by stratum so that legends have a fixed order."""
    indices = np.random.default_rng(0).permutation(len(cases))[:max_count]
    return indices[np.argsort(cases.strata[indices], kind="stable")]


def _get_diagnoses(cases: LabelledCaseTable, indices: Ints) -> Strings:
    return np.array(cases.task.stratum_names)[cases.strata[indices]]


def _compute_search_points(cases: LabelledCaseTable, indices: Ints, predictor: Predictor) -> Floats:
    vectors = predictor.pooling.pool(cases.features.take(indices))
    return predictor.code.to_search_space(predictor.code.transform(vectors))


def _tabulate_codes(organ: str, cases: LabelledCaseTable, predictor: Predictor) -> dict[str, Any]:
    indices = _sample_indices(cases, MAX_PLOTTED_SLIDES)
    points = _compute_search_points(cases, indices, predictor)
    if predictor.code.matrix is None:  # selected features have no order, so plot their principal axes
        principal_axes = compute_principal_axes(points - points.mean(axis=0), 2)[0]
        points = points @ principal_axes.T
    x, y = take_first_two_axes(points).T
    sites = pd.Series(cases.site_ids[indices])
    largest_sites = sites[sites != ""].value_counts().index[:MAX_NAMED_SITES]
    sites = sites.where(sites.isin(largest_sites), OTHER_GROUP)
    return {"organ": organ, "x": x, "y": y, "diagnosis": _get_diagnoses(cases, indices), "hospital": sites}


def _create_embedding_chart(
    name: str,
    method_title: str,
    embed: Callable[[Floats], Floats],
    cases_by_organ: CasesByOrgan,
    predictors: Mapping[str, Predictor],
) -> Chart:
    """Return two panels for each organ: `embed` of its full vectors, and of its codes."""
    panels = []
    for organ, cases in cases_by_organ.items():
        indices = _sample_indices(cases, MAX_EMBEDDED_SLIDES)
        codes = _compute_search_points(cases, indices, predictors[organ])
        for space, points in (("all features", cases.features.means[indices]), ("code", codes)):
            with limit_blas_threads():
                x, y = embed(points).T
            panels.append({"panel": f"{organ}: {space}", "x": x, "y": y, "diagnosis": _get_diagnoses(cases, indices)})
    return Chart(
        name=name,
        title=f"{method_title} before and after reduction",
        caption=f"Up to {MAX_EMBEDDED_SLIDES} slides per organ. {TRAINING_SET_CAVEAT}",
        table=concatenate_columns(panels),
        plot=partial(_plot_points, group_column="diagnosis"),
        panel_column="panel",
        max_panels_per_row=4,
    )


def _plot_points(axes: Axes, rows: pd.DataFrame, group_column: str, x_label: str = "", y_label: str = "") -> None:
    marker_size = 3.5 if len(rows) > 100 else 5
    SeriesPlot("x", "y", group_column, x_label, y_label, lines=False, marker_size=marker_size, alpha=0.75)(axes, rows)
    axes.set(xticks=[], yticks=[])
