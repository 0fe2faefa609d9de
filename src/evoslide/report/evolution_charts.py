"""Charts of the evolutionary searches. They show fitness, which is not a held-out score."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evoslide.evaluation.results import CrossValidationResult
from evoslide.evolution.subset_search import Subset
from evoslide.reduction.config import FINE_POOL_SIZE
from evoslide.reduction.selection import SelectionResult, rank_features
from evoslide.report.charts import Chart, concatenate_columns
from evoslide.report.plots import FeatureBarPlot, SeriesPlot
from evoslide.training.train import TrainingResult

CHART_NAMES = ("frequency_histogram", "fronts", "decision_space", "stability", "fitness_history")
MAX_HISTORY_POINTS = 200
FITNESS_CAVEAT = "Fitness is measured on the slides that guided the search: it is not a held-out score."
FRONT_AXIS_LABELS = "Selected features", "Search error"


def create_selection_charts(trainings: Mapping[str, TrainingResult]) -> list[Chart]:
    """Return the frequency histogram, fronts and decision space of the organs whose code is a selection."""
    frequencies, fronts, class_fronts = [], [], []
    for organ, training in trainings.items():
        selection = training.code_fit.selection
        if selection is None:
            continue
        frequencies.append({"organ": organ} | _tabulate_frequencies(selection))
        coarse_subsets = [subset for front in selection.coarse_fronts for subset in front]
        subsets_by_stage = {"coarse": coarse_subsets, "fine": selection.front, "shipped": [selection.selected]}
        for stage, subsets in subsets_by_stage.items():
            fronts.append({"organ": organ, "stage": stage} | _tabulate_subsets(subsets))
        for class_index, class_name in enumerate(training.predictor.task.output_names):
            columns = _tabulate_subsets(selection.get_class_front(class_index), class_index)
            class_fronts.append({"organ": organ, "diagnosis": class_name} | columns)
    if not frequencies:
        return []
    return [
        Chart(
            name="frequency_histogram",
            title="Frequent features",
            caption="How often the coarse fronts contain each feature. The final model uses the blue ones.",
            table=concatenate_columns(frequencies),
            plot=FeatureBarPlot("score", "Frequency score", highlight_column="shipped"),
        ),
        Chart(
            name="fronts",
            title="Coarse and fine Pareto fronts",
            caption=FITNESS_CAVEAT,
            table=concatenate_columns(fronts),
            plot=SeriesPlot(
                "size",
                "error",
                "stage",
                *FRONT_AXIS_LABELS,
                lines=False,
                marker_size=5,
                alpha=0.8,
                legend_labels={"shipped": "final model"},
            ),
        ),
        Chart(
            name="decision_space",
            title="The decision space",
            caption="A Pareto front for each diagnosis. Select any point with --size or --best-for.",
            table=concatenate_columns(class_fronts),
            plot=SeriesPlot("size", "error", "diagnosis", *FRONT_AXIS_LABELS),
        ),
    ]


def _tabulate_frequencies(selection: SelectionResult) -> dict[str, Any]:
    features = rank_features(selection.frequency_scores)[:FINE_POOL_SIZE]
    is_selected = np.isin(features, selection.selected.features)
    return {"feature": features, "score": selection.frequency_scores[features], "shipped": is_selected}


def _tabulate_subsets(subsets: Sequence[Subset], class_index: int | None = None) -> dict[str, Any]:
    """Return the columns of `subsets`. The error is that of `class_index`, or else the mean over classes."""
    return {
        "size": [subset.size for subset in subsets],
        "error": [subset.error if class_index is None else subset.class_errors[class_index] for subset in subsets],
        "features": [" ".join(map(str, subset.features)) for subset in subsets],
    }


def create_stability_chart(results: Sequence[CrossValidationResult]) -> Chart | None:
    """Return how many folds selected each feature, or None if no organ has two folds with a selection."""
    parts = []
    for result in results:
        if result.stability:
            fold_counts = np.bincount(np.concatenate(result.supports))
            bar_count = min(FINE_POOL_SIZE, np.count_nonzero(fold_counts))
            features = rank_features(fold_counts.astype(float))[:bar_count]
            parts.append({"organ": result.organ, "feature": features, "folds": fold_counts[features]})
    if not parts:
        return None
    return Chart(
        name="stability",
        title="Selection stability",
        caption="How many folds selected each feature.",
        table=concatenate_columns(parts),
        plot=FeatureBarPlot("folds", "Folds"),
    )


def create_fitness_history_chart(trainings: Mapping[str, TrainingResult]) -> Chart | None:
    """Return the best fitness, averaged over windows of generations, or None if no projection was evolved."""
    parts = []
    for organ, training in trainings.items():
        if (projection := training.code_fit.projection) and len(projection.history):
            windows = np.array_split(projection.history, min(MAX_HISTORY_POINTS, len(projection.history)))
            generations = np.cumsum([len(window) for window in windows])
            parts.append({"organ": organ, "generation": generations, "fitness": [window.mean() for window in windows]})
    if not parts:
        return None
    return Chart(
        name="fitness_history",
        title="Fitness history",
        caption=FITNESS_CAVEAT,
        table=concatenate_columns(parts),
        plot=SeriesPlot("generation", "fitness", "organ", "Generation", "Best fitness", markers=False),
    )
