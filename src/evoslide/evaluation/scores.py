"""Scores of held-out predictions, with confidence intervals from a paired bootstrap of patients.

The functions take a sequence of `PredictionSet`s, score each alone, and average the scores.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evoslide.tasks.predictions import Predictions
from evoslide.tasks.task import Resampling, Targets, Task
from evoslide.utils.arrays import Floats, Ints, encode_labels

RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class PredictionSet:
    """Predictions that are scored as one."""

    targets: Targets
    groups: Ints  # patients
    predictions: Mapping[str, Predictions]  # by method


def average_scores(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each key of the first of `scores` over the entries in which it is finite."""
    means = {}
    for name in scores[0]:
        values = [entry[name] for entry in scores if np.isfinite(entry.get(name, np.nan))]
        means[name] = float(np.mean(values)) if values else float("nan")
    return means


def compute_scores(task: Task, prediction_sets: Sequence[PredictionSet], method: str) -> dict[str, float]:
    """Return the task's metrics of `method` by slide, and by patient under keys that start with `patient_`."""
    slide_scores, patient_scores = [], []
    for prediction_set in prediction_sets:
        slide_scores.append(task.compute_metrics(prediction_set.targets, prediction_set.predictions[method]))
        patient_scores.append(task.compute_metrics(*_average_by_patient(task, prediction_set, method)))
    patient_means = average_scores(patient_scores)
    return average_scores(slide_scores) | {f"patient_{name}": value for name, value in patient_means.items()}


def _average_by_patient(task: Task, prediction_set: PredictionSet, method: str) -> tuple[Targets, Predictions]:
    """Return each patient's target, and the mean prediction of all the patient's slides in a fold.

    A patient with slides of several strata has one prediction, which is scored once against each of them.
    """
    predictions, strata = prediction_set.predictions[method], task.get_strata(prediction_set.targets)
    patients = encode_labels(prediction_set.groups * (predictions.folds.max() + 1) + predictions.folds)
    _, first_indices = np.unique(patients * (strata.max() + 1) + strata, return_index=True)
    return prediction_set.targets[first_indices], predictions.average_groups(patients).take(patients[first_indices])


def bootstrap_primary_metric(
    task: Task, prediction_sets: Sequence[PredictionSet], rng: np.random.Generator
) -> dict[str, Floats]:
    """Return each method's pessimistic and optimistic primary metric (2, resamples), on the same resamples."""
    patients = np.unique(np.concatenate([prediction_set.groups for prediction_set in prediction_sets]))
    weights = task.draw_patient_weights(len(patients), RESAMPLE_COUNT, rng)
    seed = int(rng.integers(2**63))
    resampled = defaultdict(list)
    for prediction_set in prediction_sets:
        # A set that has a fraction of the patients gets that fraction of the pseudo-patient.
        pseudo_patient_weight = len(np.unique(prediction_set.groups)) / len(patients)
        patient_indices = np.searchsorted(patients, prediction_set.groups)
        resampling = Resampling(patient_indices, weights, pseudo_patient_weight, seed)
        for method, predictions in prediction_set.predictions.items():
            decisions = task.compute_decisions(predictions.decision_scores)
            resampled[method].append(task.resample_primary_metric(prediction_set.targets, decisions, resampling))
    return {method: np.mean(values, axis=0) for method, values in resampled.items()}


def compute_interval(resampled: Floats) -> tuple[float, float]:
    """Return the 95 % interval of `resampled` (2, resamples): its pessimistic values, then its optimistic ones."""
    pessimistic, optimistic = resampled
    return float(np.quantile(pessimistic, 0.025)), float(np.quantile(optimistic, 0.975))


def compute_paired_intervals(
    metric: str, resampled: Mapping[str, Floats], reference: str
) -> dict[str, dict[str, float]]:
    """Return, by method, the intervals of its `metric` and of the gain of the method `reference` over it."""
    intervals = {}
    for method, values in resampled.items():
        low, high = compute_interval(values)
        # The pessimistic gain is the reference's pessimistic value minus the method's optimistic one.
        gain_low, gain_high = (
            (0.0, 0.0) if method == reference else compute_interval(resampled[reference] - values[::-1])
        )
        intervals[method] = {f"{metric}_low": low, f"{metric}_high": high, "gain_low": gain_low, "gain_high": gain_high}
    return intervals
