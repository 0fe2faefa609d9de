"""OKEN's tables of variants, from the checkpoints of their trials."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.baselines import MODEL_NAME
from evoslide.evaluation.scores import PredictionSet, bootstrap_primary_metric, compute_interval, compute_scores
from evoslide.experiments.oken_trials import EXTERNAL_SPLIT_NAME, SplitsByOrgan, VariantResult
from evoslide.experiments.oken_variants import OKEN_VARIANT, Variant
from evoslide.experiments.trials import Checkpoints
from evoslide.tasks.predictions import Predictions
from evoslide.tasks.task import Task
from evoslide.utils import extras
from evoslide.utils.seeds import create_rng

type CasesByOrgan = Mapping[str, LabelledCaseTable]


def _load_result(checkpoints: Checkpoints, variant: Variant, organ: str, split_name: str) -> VariantResult:
    return VariantResult.from_arrays(checkpoints[variant.get_trial_key(organ, split_name)])


def tabulate_scores(
    variants: Sequence[Variant],
    cases_by_organ: CasesByOrgan,
    splits: SplitsByOrgan,
    pooled: bool,
    checkpoints: Checkpoints,
) -> pd.DataFrame:
    """Return each organ's and variant's scores: of all test sets as one if `pooled`, or else their mean."""
    rows = []
    for organ, cases in cases_by_organ.items():
        test_indices = [np.flatnonzero(split.test_mask) for split in splits[organ]]
        if pooled:
            test_indices = [np.concatenate(test_indices)]
        for variant in variants:
            results = [_load_result(checkpoints, variant, organ, split.name) for split in splits[organ]]
            predictions = [result.predictions for result in results]
            if pooled:
                predictions = [Predictions.from_folds(predictions)]
            prediction_sets = [
                PredictionSet(cases.targets[indices], cases.groups[indices], {MODEL_NAME: values})
                for indices, values in zip(test_indices, predictions, strict=True)
            ]
            rows.append(_score_variant(organ, variant, cases.task, prediction_sets, results))
    return pd.DataFrame(rows)


def tabulate_external_scores(
    variants: Sequence[Variant], external_cases: CasesByOrgan, checkpoints: Checkpoints
) -> pd.DataFrame:
    """Return each organ's and variant's scores on `external_cases`."""
    rows = []
    for organ, cases in external_cases.items():
        for variant in variants:
            result = _load_result(checkpoints, variant, organ, EXTERNAL_SPLIT_NAME)
            prediction_set = PredictionSet(cases.targets, cases.groups, {MODEL_NAME: result.predictions})
            rows.append(_score_variant(organ, variant, cases.task, [prediction_set], [result]))
    return pd.DataFrame(rows)


def _score_variant(
    organ: str, variant: Variant, task: Task, prediction_sets: Sequence[PredictionSet], results: Sequence[VariantResult]
) -> dict[str, object]:
    scores = compute_scores(task, prediction_sets, MODEL_NAME)
    resampled = bootstrap_primary_metric(task, prediction_sets, create_rng(0, "bootstrap"))[MODEL_NAME]
    low, high = compute_interval(resampled)
    return {
        "organ": organ,
        "variant": variant.title,
        "accuracy": scores["accuracy"],
        "auc": scores["auc"],
        "macro_f1": scores["macro_f1"],
        "f1_low": low,
        "f1_high": high,
        "training_s": np.mean([result.training_seconds for result in results]),
    }


def tabulate_inference_times(
    variants: Sequence[Variant],
    splits: SplitsByOrgan,
    extraction_seconds: Mapping[str, float],
    checkpoints: Checkpoints,
) -> pd.DataFrame:
    """Return each variant's time to predict one slide, from the first organ's first split.

    `extraction_seconds` is the time to extract one slide's features, for the feature sets that came from slides.
    """
    organ = next(iter(splits))
    rows = []
    for variant in variants:
        seconds = _load_result(checkpoints, variant, organ, splits[organ][0].name).prediction_seconds
        embedding_seconds = extraction_seconds.get(variant.feature_set, np.nan)
        rows.append((organ, variant.title, 1e3 * seconds.mean(), 1e3 * seconds.std(), embedding_seconds))
    return pd.DataFrame(rows, columns=["organ", "variant", "answer_ms", "sd_ms", "embedding_s"])


def tabulate_regression(
    variants: Sequence[Variant], cases_by_organ: CasesByOrgan, splits: SplitsByOrgan, checkpoints: Checkpoints
) -> pd.DataFrame | None:
    """Regress each prediction's correctness on model and magnification, with standard errors clustered by slide.

    Return None if a model or a magnification is always or never correct, since its coefficient is then infinite.
    """
    observations = _list_observations(variants, cases_by_organ, splits, checkpoints)
    design = observations.drop(columns=["slide_id", "is_correct"]).astype(float)
    for term in design:
        if (observations.groupby(term)["is_correct"].nunique() < 2).any():
            return None
    discrete_model = extras.import_optional("statsmodels.discrete.discrete_model")
    slide_indices = pd.factorize(observations["slide_id"])[0]
    model = discrete_model.Logit(observations["is_correct"].astype(float), design)
    result = model.fit(disp=False, cov_type="cluster", cov_kwds={"groups": slide_indices})
    low, high = result.conf_int().T.to_numpy()
    table = pd.DataFrame({"log_odds": result.params, "low": low, "high": high, "p": result.pvalues})
    return table.rename_axis("term").reset_index()


def _list_observations(
    variants: Sequence[Variant], cases_by_organ: CasesByOrgan, splits: SplitsByOrgan, checkpoints: Checkpoints
) -> pd.DataFrame:
    """Return a row for each prediction: its slide, its correctness and the regression's terms."""
    parts = []
    for organ, cases in cases_by_organ.items():
        for variant in variants:
            for split in splits[organ]:
                predictions = _load_result(checkpoints, variant, organ, split.name).predictions
                decisions = predictions.decision_scores.argmax(axis=1)
                columns = {
                    "slide_id": cases.slide_ids[split.test_mask],
                    "is_correct": decisions == cases.targets[split.test_mask],
                    "intercept": 1.0,
                    "OKEN, against Vim4Path": variant.name == OKEN_VARIANT,
                    "10x, against 2.5x": variant.magnification == "10x",
                }
                parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)
