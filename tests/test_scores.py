"""Bootstrap intervals and retrieval metrics, against scikit-learn and plain loops."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score, f1_score
from synthetic_inputs import create_unbalanced_cohort, load_labelled_cases

from evoslide.evaluation.retrieval_metrics import (
    LABEL_METRICS,
    METRICS,
    compute_label_metrics,
    measure_retrieval,
    summarize_retrieval,
)
from evoslide.evaluation.schemes import Split
from evoslide.evaluation.scores import PredictionSet, bootstrap_primary_metric, compute_paired_intervals
from evoslide.tasks.classification import Classification
from evoslide.tasks.predictions import Predictions
from evoslide.tasks.task import Resampling, Task

TASK = Classification("label", ("a", "b", "c"))
RESAMPLE_COUNT = 60  # where scikit-learn scores every resample


def create_prediction_set(rng, patient_count=40):
    """Return two correlated methods' predictions. The rarest class has one patient."""
    patient_labels = rng.choice(2, patient_count, p=(0.7, 0.3))
    patient_labels[0] = 2
    patients = rng.permutation(np.repeat(np.arange(patient_count), rng.integers(1, 5, patient_count)))
    labels = patient_labels[patients]
    shared_noise = rng.normal(size=(len(labels), 3))
    predictions = {
        method: Predictions.from_values(TASK.compute_predictions(signal * np.eye(3)[labels] + shared_noise))
        for method, signal in (("model", 2.0), ("baseline", 1.2))
    }
    return PredictionSet(labels, 7 + 3 * patients, predictions)  # group numbers may have gaps


def compute_intervals(prediction_sets):
    resampled = bootstrap_primary_metric(TASK, prediction_sets, np.random.default_rng(1))
    return compute_paired_intervals("macro_f1", resampled, reference="model")


@pytest.mark.parametrize("implementation", [Classification, Task], ids=["vectorised", "generic"])
def test_resampled_macro_f1_matches_sklearn_without_a_pseudo_patient(rng, implementation):
    prediction_set = create_prediction_set(rng)
    labels, decisions = prediction_set.targets, prediction_set.predictions["model"].values.argmax(axis=1)
    patients = np.unique(prediction_set.groups, return_inverse=True)[1]
    weights = implementation.draw_patient_weights(TASK, patients.max() + 1, RESAMPLE_COUNT, rng)
    expected = []
    for slide_weights in weights[patients].T:
        mask = slide_weights > 0
        expected.append(f1_score(labels[mask], decisions[mask], average="macro", sample_weight=slide_weights[mask]))

    resampling = Resampling(patients, weights, pseudo_patient_weight=0, seed=0)
    pessimistic, optimistic = implementation.resample_primary_metric(TASK, labels, decisions, resampling)

    assert pessimistic == pytest.approx(expected, abs=1e-5)
    assert (optimistic >= pessimistic).all()


def test_averaging_identical_splits_does_not_change_the_interval(rng):
    prediction_set = create_prediction_set(rng)
    expected = compute_intervals([prediction_set])["baseline"]
    assert compute_intervals([prediction_set] * 3)["baseline"] == pytest.approx(expected)


def test_gain_interval_is_paired(rng):
    original = create_prediction_set(rng, 1000)
    original.targets[original.targets == 2] = 1
    predictions = dict.fromkeys(["model", "copy"], original.predictions["model"])
    interval = compute_intervals([PredictionSet(original.targets, original.groups, predictions)])["copy"]
    assert interval["gain_low"] < 0 < interval["gain_high"]
    assert interval["gain_high"] - interval["gain_low"] < (interval["macro_f1_high"] - interval["macro_f1_low"]) / 2


def test_repeating_each_patients_slides_does_not_narrow_the_interval(rng):
    original = create_prediction_set(rng)
    rows = np.tile(np.arange(len(original.targets)), 10)
    predictions = {method: values.take(rows) for method, values in original.predictions.items()}
    repeated = PredictionSet(original.targets[rows], original.groups[rows], predictions)
    assert compute_intervals([repeated])["baseline"] == pytest.approx(compute_intervals([original])["baseline"])


def test_label_metrics_match_a_worked_example():
    labels = np.array([0, 1, 2, 0])
    neighbour_labels = np.array(
        [
            [0, 1, 0, 0, 1, 1, 1, 1, 1, 0],
            [0, 0, 1, 1, 1, 0, 0, 0, 0, 0],
            [0, 0, 0, 1, 2, 2, 2, 2, 2, 2],
            [1, 1, 1, 1, 1, 2, 2, 2, 2, 2],
        ]
    )
    expected = {
        "top_1": [1, 0, 0, 0],
        "top_3": [1, 1, 0, 0],
        "top_5": [1, 1, 1, 0],
        "majority_vote_5": [1, 1, 0, 0],
        "precision_10": [0.4, 0.3, 0.6, 0],
        "map_10": [
            np.mean([1 / 1, 2 / 3, 3 / 4, 4 / 10]),
            np.mean([1 / 3, 2 / 4, 3 / 5]),
            np.mean([1 / 5, 2 / 6, 3 / 7, 4 / 8, 5 / 9, 6 / 10]),
            0,
        ],
    }
    columns = compute_label_metrics(labels, neighbour_labels).T
    for name, column in zip(LABEL_METRICS, columns, strict=True):
        assert column == pytest.approx(expected[name]), name


@given(neighbour_labels=st.lists(st.integers(0, 2), min_size=1, max_size=10).filter(lambda labels: 0 in labels))
def test_average_precision_matches_sklearn_at_any_depth(neighbour_labels):
    [row] = compute_label_metrics(np.array([0]), np.array([neighbour_labels]))
    expected = average_precision_score(np.equal(neighbour_labels, 0), -np.arange(len(neighbour_labels)))
    assert row[LABEL_METRICS.index("map_10")] == pytest.approx(expected)


def compute_majority(votes):
    """Return the most frequent of `votes`. A tie goes to the first vote, or else to the lowest value."""
    counts = Counter(votes.tolist())
    return max(counts, key=lambda value: (counts[value], value == votes[0], -value))


def score_query(cases, distances, query_index, train_mask):
    """Return the retrieval metrics that apply to one query, from its `distances` to all `cases`."""
    ranking = np.argsort(distances)
    neighbours = ranking[train_mask[ranking]][:10]
    label = cases.targets[query_index]
    is_relevant = cases.targets[neighbours] == label
    metrics = {f"top_{depth}": is_relevant[:depth].any() for depth in (1, 3, 5)}
    metrics["majority_vote_5"] = compute_majority(cases.targets[neighbours[:5]]) == label
    metrics["precision_10"] = is_relevant.sum() / 10
    metrics["map_10"] = average_precision_score(is_relevant, -distances[neighbours]) if is_relevant.any() else 0
    metrics["hospital_accuracy"] = compute_majority(cases.sites[neighbours[:3]]) == cases.sites[query_index]
    patient_id, ranked_patient_ids = cases.patient_ids[query_index], cases.patient_ids[ranking[1:]]
    if patient_id in ranked_patient_ids:
        metrics["same_patient_recall_10"] = patient_id in ranked_patient_ids[:10]
    return metrics


def test_every_retrieval_metric_matches_a_brute_force_search(tmp_path):
    cohort = create_unbalanced_cohort((70, 35, 15), feature_count=4)
    cases = load_labelled_cases(*cohort.write(tmp_path))
    test_mask, validation_mask = cases.groups % 5 < 2, cases.groups % 5 == 2
    split = Split("0", ~test_mask & ~validation_mask, validation_mask, test_mask)
    points = cases.features.means
    distances = cdist(points, points)
    query_scores = [score_query(cases, distances[row], row, split.train_mask) for row in np.flatnonzero(test_mask)]
    expected = {name: np.mean([entry[name] for entry in query_scores if name in entry]) for name in METRICS}

    assert all(0 < value < 1 for value in expected.values())
    assert summarize_retrieval(measure_retrieval(points, cases, split)) == pytest.approx(expected)


def test_metrics_that_do_not_apply_are_omitted(tmp_path):
    cohort = create_unbalanced_cohort()
    cohort.sheet = cohort.sheet[["slide_id", "label"]]
    cases = load_labelled_cases(*cohort.write(tmp_path))
    test_mask = np.arange(len(cases)) < 20
    split = Split("0", ~test_mask, np.zeros(len(cases), bool), test_mask)
    assert tuple(summarize_retrieval(measure_retrieval(cases.features.means, cases, split))) == LABEL_METRICS
