"""The sentences that summarise a study."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from evoslide.evaluation.baselines import MEAN_POOLING_NAME, METHOD_TITLES, MODEL_NAME
from evoslide.evaluation.results import CrossValidationResult
from evoslide.evaluation.schemes import GIVEN_SCHEME, PATIENT_SCHEME, SITE_SCHEME
from evoslide.pooling.mean import MeanPooling
from evoslide.report.formatting import (
    Scores,
    format_gain_interval,
    format_macro_f1,
    format_metric,
    format_percent,
    format_range,
)
from evoslide.utils.errors import pluralize

SCHEME_PHRASES = {
    SITE_SCHEME: "in site-grouped cross-validation",
    PATIENT_SCHEME: "in patient-grouped cross-validation",
    GIVEN_SCHEME: "on the given folds",
}
MIN_INFORMATIVE_AUROC = 0.6


def choose_primary_scheme(results: Sequence[CrossValidationResult]) -> str | None:
    """Return the name of the scheme that the verdict reports first, or None if there are no `results`.

    That is the site-grouped scheme if every organ has one, and each of its training sets contains every class.
    """
    if not results:
        return None
    site_results = [result for result in results if result.scheme.name == SITE_SCHEME]
    covers_every_organ = 2 * len(site_results) == len(results)  # each such organ also has a patient-grouped result
    if covers_every_organ and all(result.scheme.trains_every_stratum(result.cases) for result in site_results):
        return SITE_SCHEME
    return results[0].scheme.name


def get_overall_scores(comparison: pd.DataFrame, scheme: str) -> pd.DataFrame:
    """Return the rows of `comparison` for the mean of organs, or the only organ, under `scheme`, indexed by method."""
    rows = comparison[comparison["scheme"] == scheme]
    return rows[rows["organ"] == rows["organ"].iloc[0]].set_index("method")


def summarize_study(results: Sequence[CrossValidationResult], comparison: pd.DataFrame) -> list[str]:
    """Return the verdict on `results`, whose scores are in the `comparison` table: one string per paragraph."""
    primary_scheme = choose_primary_scheme(results)
    if primary_scheme is None:
        return [
            "There is no score: no organ has two diagnoses to distinguish on held-out patients. Search still works."
        ]
    scheme_names = [result.scheme.name for result in results]
    scores = get_overall_scores(comparison, primary_scheme)
    model_scores = scores.loc[MODEL_NAME]
    primary_results = [result for result in results if result.scheme.name == primary_scheme]
    sentences = [
        _describe_primary_score(model_scores, primary_results),
        _describe_best_baseline(scores.drop([MODEL_NAME, MEAN_POOLING_NAME], errors="ignore")),
    ]
    poolings = Counter(fold.chosen_pooling for result in primary_results for fold in result.folds)
    if MEAN_POOLING_NAME in scores.index and set(poolings) != {MeanPooling.name}:
        sentences.append(_describe_pooling(poolings, scores.loc[MEAN_POOLING_NAME]))
    if model_scores["auc"] < MIN_INFORMATIVE_AUROC:
        auroc = format_metric("auc", model_scores["auc"])
        sentences.append(f"With AUROC {auroc}, the model is little or no better than chance.")
    for scheme in dict.fromkeys(scheme_names):
        if scheme != primary_scheme:
            sentences.append(_describe_secondary_score(get_overall_scores(comparison, scheme).loc[MODEL_NAME], scheme))
    if set(scheme_names) == {PATIENT_SCHEME}:
        sentences.append("Site-grouped cross-validation was not possible, so expect a lower score at other sites.")
    return sentences


def _describe_primary_score(scores: Scores, results: Sequence[CrossValidationResult]) -> str:
    """Describe the `scores` of one scheme, which has one of `results` for each organ."""
    averaging = f", as the mean of {len(results)} organs" if len(results) > 1 else ""
    final_sizes = {result.final_code_size for result in results}
    subject = f"The {format_range(final_sizes)}-dimensional slide code gives"
    if len(final_sizes) > 1:
        subject = f"Slide codes of {format_range(final_sizes)} dimensions give"
    text = f"{subject} a macro-F1 of {format_macro_f1(scores)} {SCHEME_PHRASES[results[0].scheme.name]}{averaging}."
    fold_sizes = [{fold.methods[MODEL_NAME].code_size for fold in result.folds} for result in results]
    if fold_sizes != [{result.final_code_size} for result in results]:
        text += f" Each fold chose its own code, of dimension {format_range(set().union(*fold_sizes))}."
    return text


def _describe_best_baseline(baseline_scores: pd.DataFrame) -> str:
    method = baseline_scores["macro_f1"].idxmax()
    scores = baseline_scores.loc[method]
    if scores["gain_low"] > 0:
        conclusion = "This model is better"
    elif scores["gain_high"] < 0:
        conclusion = "That baseline is better"
    elif scores["gain"] >= 0:
        conclusion = "The two do not differ significantly"
    else:
        conclusion = "That baseline is ahead, though not significantly"
    return (
        f"The best baseline ({METHOD_TITLES[method]}) scores {format_percent(scores['macro_f1'])} %. {conclusion}: "
        f"the difference is {100 * scores['gain']:+.1f} points (95 % CI {format_gain_interval(scores)})."
    )


def _describe_pooling(fold_counts: Counter[str], mean_scores: Scores) -> str:
    learned = [f"{name} pooling in {count}" for name, count in fold_counts.most_common() if name != MeanPooling.name]
    return (
        f"Tiles were weighted by {' and '.join(learned)} of {pluralize(fold_counts.total(), 'fold')}. Mean pooling "
        f"scores {format_percent(mean_scores['macro_f1'])} %: the difference is {100 * mean_scores['gain']:+.1f} "
        f"points (95 % CI {format_gain_interval(mean_scores)})."
    )


def _describe_secondary_score(scores: Scores, scheme: str) -> str:
    sentence = f"The score {SCHEME_PHRASES[scheme]} is {format_macro_f1(scores)}."
    if scheme == SITE_SCHEME:
        sentence += " An organ or a class is missing from a training set there, so it is not the primary score."
    return sentence
