"""The tables of a study: predictions.csv, comparison.csv and the scores of metrics.json."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from evoslide.evaluation.baselines import MODEL_NAME
from evoslide.evaluation.results import CrossValidationResult
from evoslide.evaluation.scores import average_scores, compute_paired_intervals
from evoslide.utils.arrays import Floats

ORGAN_MEAN = "mean of organs"


def tabulate_predictions(results: Sequence[CrossValidationResult]) -> pd.DataFrame:
    """Return the held-out predictions of all `results`. Another organ's class has probability 0."""
    if not results:
        return pd.DataFrame(columns=["slide_id", "organ", "fold", "method", "code_size", "label", "predicted"])
    return pd.concat([result.tabulate_predictions() for result in results], ignore_index=True).fillna(0.0)


def tabulate_comparison(results: Sequence[CrossValidationResult]) -> pd.DataFrame:
    """Return a row for each scheme, organ and method. `gain` is the model's primary metric minus that method's."""
    if not results:
        return pd.DataFrame(columns=["scheme", "organ", "method", "code_size", "macro_f1"])
    metric, rows = results[0].task.primary_metric, []
    for scheme in dict.fromkeys(result.scheme.name for result in results):
        scheme_results = [result for result in results if result.scheme.name == scheme]
        entries = {result.organ: (result.scores, result.resampled) for result in scheme_results}
        if len(scheme_results) > 1:
            entries = {ORGAN_MEAN: _average_organs(scheme_results)} | entries
        for organ, (scores, resampled) in entries.items():
            rows += [{"scheme": scheme, "organ": organ} | row for row in _compare_methods(metric, scores, resampled)]
    return pd.DataFrame(rows)


def _average_organs(results: Sequence[CrossValidationResult]) -> tuple[dict[str, dict[str, float]], dict[str, Floats]]:
    """Return the mean scores and resampled metrics of the methods that every organ has."""
    methods = [method for method in results[0].scores if all(method in result.scores for result in results)]
    scores = {method: average_scores([result.scores[method] for result in results]) for method in methods}
    resampled = {method: np.mean([result.resampled[method] for result in results], axis=0) for method in methods}
    return scores, resampled


def _compare_methods(
    metric: str, scores: Mapping[str, dict[str, float]], resampled: Mapping[str, Floats]
) -> Iterator[dict[str, Any]]:
    for method, intervals in compute_paired_intervals(metric, resampled, MODEL_NAME).items():
        gain = scores[MODEL_NAME][metric] - scores[method][metric]
        yield {"method": method, **scores[method], "gain": gain, **intervals}


def scores_to_json(results: Sequence[CrossValidationResult], comparison: pd.DataFrame) -> dict[str, Any]:
    """Nest `comparison` as metrics.json does: by scheme, then `overall` and each of `organs`."""
    result_by_key = {(result.scheme.name, result.organ): result for result in results}
    schemes: dict[str, Any] = {}
    for (scheme, organ), rows in comparison.groupby(["scheme", "organ"], sort=False):
        methods = rows.drop(columns=["scheme", "organ"]).set_index("method").to_dict("index")
        entry = schemes.setdefault(scheme, {"overall": methods, "organs": {}})  # a mean of organs comes first
        if result := result_by_key.get((scheme, organ)):
            entry["organs"][organ] = {"methods": methods} | result.details_to_json()
    return schemes
