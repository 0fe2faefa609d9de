"""The tables of the study and external validation reports."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.baselines import MEAN_POOLING_NAME, METHOD_TITLES, MODEL_NAME
from evoslide.evaluation.results import CrossValidationResult
from evoslide.evaluation.tables import ORGAN_MEAN
from evoslide.report.document import Table
from evoslide.report.formatting import (
    SECONDARY_METRIC_TITLES,
    Scores,
    format_gain_interval,
    format_macro_f1_interval,
    format_metric,
    format_percent,
    format_range,
    prefix_organ,
)
from evoslide.report.verdict import SCHEME_PHRASES, get_overall_scores
from evoslide.training.train import TrainingResult

UNITS_CAPTION = "Scores other than AUROC and the calibration slope are in percent."
CLASS_METRIC_TITLES = {
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "auc": "AUROC",
    "prevalence": "Prevalence",
    "mean_probability": "Mean probability",
}
CLASS_CAPTION = (
    "Calibrated probabilities average to the training prevalence. The decision rule favours rare classes, "
    "so the predicted class is not always the most probable one."
)
POOLING_CAPTION = (
    "The mean weighs all tissue alike. Focal pooling weighs a slide's few most suspicious tiles, and attention favours "
    "its informative tissue. Each fold chose without its test slides."
)
RETRIEVAL_METRIC_TITLES = {
    "top_1": "Top-1",
    "top_5": "Top-5",
    "majority_vote_5": "Majority vote of 5",
    "precision_10": "Precision@10",
    "map_10": "mAP@10",
    "same_patient_recall_10": "Same-patient recall@10",
    "hospital_accuracy": "Site predictability",
}
SEARCH_SPACE_TITLES = {"code": "slide code", "full": "all features"}


def create_cohort_table(cases_by_organ: Mapping[str, LabelledCaseTable]) -> Table:
    """Return the number of slides, patients and sites of each diagnosis."""
    rows = []
    for organ, cases in cases_by_organ.items():
        for stratum, name in enumerate(cases.task.stratum_names):
            mask = cases.strata == stratum
            patient_count = len(np.unique(cases.groups[mask]))
            site_count = len(set(cases.site_ids[mask]) - {""})
            rows.append((prefix_organ(organ, name), f"{mask.sum():,}", f"{patient_count:,}", site_count or ""))
    return Table("Classes", ("Diagnosis", "Slides", "Patients", "Sites"), rows)


def create_pooling_table(
    results: Sequence[CrossValidationResult], final_trainings: Mapping[str, TrainingResult]
) -> Table | None:
    """Return the pooling of each organ's final model and folds, or None if only the mean was tried."""
    rows = []
    for result in results:
        if MEAN_POOLING_NAME in result.scores:
            counts = Counter(fold.chosen_pooling for fold in result.folds).most_common()
            rows.append(
                (
                    result.organ,
                    final_trainings[result.organ].predictor.pooling.name,
                    ", ".join(f"{name} in {count} of {len(result.folds)}" for name, count in counts),
                    *(format_percent(result.scores[name]["macro_f1"]) for name in (MODEL_NAME, MEAN_POOLING_NAME)),
                    *(format_metric("auc", result.scores[name]["auc"]) for name in (MODEL_NAME, MEAN_POOLING_NAME)),
                )
            )
    if not rows:
        return None
    titles = "Organ", "Final model", "Folds", "Macro-F1", "Mean pooling's macro-F1", "AUROC", "Mean pooling's AUROC"
    return Table(f"Pooling {SCHEME_PHRASES[results[0].scheme.name]}", titles, rows, POOLING_CAPTION)


def create_method_table(comparison: pd.DataFrame, scheme: str) -> Table:
    """Return each method's overall scores under `scheme`."""
    is_model = (comparison["scheme"] == scheme) & (comparison["method"] == MODEL_NAME)
    final_sizes = comparison.loc[is_model & (comparison["organ"] != ORGAN_MEAN), "code_size"].astype(int).tolist()
    rows = []
    for method, scores in get_overall_scores(comparison, scheme).iterrows():
        macro_f1 = f"{format_percent(scores['macro_f1'])} ({format_macro_f1_interval(scores)})"
        gain = "" if method == MODEL_NAME else f"{100 * scores['gain']:+.1f} ({format_gain_interval(scores)})"
        secondary_scores = [format_metric(metric, scores[metric]) for metric in SECONDARY_METRIC_TITLES]
        dimension = format_range(final_sizes) if method == MODEL_NAME else f"{scores['code_size']:,.0f}"
        rows.append((METHOD_TITLES[method], dimension, macro_f1, gain, *secondary_scores))
    return Table(
        f"Scores {SCHEME_PHRASES[scheme]}",
        ("Method", "Dimension", "Macro-F1", "Model's gain", *SECONDARY_METRIC_TITLES.values()),
        rows,
        f"{UNITS_CAPTION} Parentheses give the 95 % CI. AUROC is computed within folds. The model's dimension is "
        "that of the final model, and a baseline's is its mean over folds. comparison.csv has every score.",
        highlighted_row=0,
    )


def create_organ_table(comparison: pd.DataFrame, scheme: str) -> Table | None:
    """Return each method's macro-F1 by organ under `scheme`, or None if there is one organ."""
    scores = comparison[(comparison["scheme"] == scheme) & (comparison["organ"] != ORGAN_MEAN)]
    if scores["organ"].nunique() < 2:
        return None
    macro_f1 = scores.pivot(index="method", columns="organ", values="macro_f1").loc[scores["method"].unique()]
    rows = [(METHOD_TITLES[method], *map(format_percent, values)) for method, values in macro_f1.iterrows()]
    return Table(f"Macro-F1 by organ {SCHEME_PHRASES[scheme]}", ("Method", *macro_f1.columns), rows, highlighted_row=0)


def create_class_table(class_scores: Mapping[str, Mapping[str, Scores]]) -> Table:
    """Return a row for each entry of `class_scores`, which is keyed by organ and then by class."""
    rows = []
    for organ, scores_by_class in class_scores.items():
        for class_name, scores in scores_by_class.items():
            cells = [format_metric(metric, scores[metric]) for metric in CLASS_METRIC_TITLES]
            rows.append((prefix_organ(organ, class_name), *cells))
    return Table("By diagnosis", ("Diagnosis", *CLASS_METRIC_TITLES.values()), rows, CLASS_CAPTION)


def create_retrieval_table(results: Sequence[CrossValidationResult]) -> Table | None:
    """Return the retrieval metrics of each organ and search space, or None if there are no `results`."""
    if not results:
        return None
    available_metrics = {metric for result in results for metric in result.retrieval_scores["code"]}
    titles = {metric: title for metric, title in RETRIEVAL_METRIC_TITLES.items() if metric in available_metrics}
    rows = []
    for result in results:
        for space, space_title in SEARCH_SPACE_TITLES.items():
            cells = [format_percent(result.retrieval_scores[space].get(metric)) for metric in titles]
            rows.append((prefix_organ(result.organ, space_title), *cells))
    caption = "Held-out slides searched among training slides, in percent."
    if "same_patient_recall_10" in titles:
        caption += " Same-patient recall is how often another slide of the patient is among the ten nearest of all."
    if "hospital_accuracy" in titles:
        site_fractions = [result.largest_site_fraction for result in results if result.cases.sites is not None]
        caption += (
            " Site predictability is the accuracy of 3-NN at predicting the site: lower is better."
            f" Always predicting the largest site scores {', '.join(map(format_percent, site_fractions))}."
        )
    return Table("Retrieval of similar cases", ("Search space", *titles.values()), rows, caption)


def create_stability_table(results: Sequence[CrossValidationResult]) -> Table | None:
    """Return the agreement between each organ's folds, or None if no organ has two folds with a selection."""
    rows = [
        (result.organ, f"{stability.jaccard:.2f}", f"{stability.chance:.2f}", f"{stability.nogueira:.2f}")
        for result in results
        if (stability := result.stability)
    ]
    if not rows:
        return None
    return Table(
        "Agreement between the folds' subsets",
        ("Organ", "Jaccard", "Jaccard by chance", "Nogueira"),
        rows,
        "Folds share most of their training slides, which raises these indices. Nogueira's index is 0 by chance.",
    )
