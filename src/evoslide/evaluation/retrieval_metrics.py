"""How well a space serves search, and how much it reveals of the site."""

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.schemes import Split
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.neighbours import compute_vote_fractions, find_nearest

SEARCH_DEPTH = 10
MAX_QUERIES = 500  # of each split
LABEL_METRICS = ("top_1", "top_3", "top_5", "majority_vote_5", "precision_10", "map_10")
METRICS = (*LABEL_METRICS, "same_patient_recall_10", "hospital_accuracy")


def compute_label_metrics(labels: Ints, neighbour_labels: Ints) -> Floats:
    """Score each query's `neighbour_labels` (queries, depth), nearest first: (queries, LABEL_METRICS)."""
    is_relevant = neighbour_labels == labels[:, None]
    top_hits = [is_relevant[:, :depth].any(axis=1) for depth in (1, 3, 5)]
    class_count = int(max(neighbour_labels.max(), labels.max())) + 1
    is_vote_correct = compute_vote_fractions(neighbour_labels[:, :5], class_count).argmax(axis=1) == labels
    precisions = np.cumsum(is_relevant, axis=1) / np.arange(1, is_relevant.shape[1] + 1)
    average_precisions = (precisions * is_relevant).sum(axis=1) / np.maximum(1, is_relevant.sum(axis=1))
    return np.column_stack([*top_hits, is_vote_correct, is_relevant.mean(axis=1), average_precisions])


def measure_retrieval(points: Floats, cases: LabelledCaseTable, split: Split) -> Floats:
    """Search `points` (cases, size) for the test cases of `split`: (queries, METRICS), NaN where one does not apply.

    Strata and sites are those of the nearest training slides. A patient's other slides are test rows, so they are
    searched for among all slides.
    """
    queries = np.flatnonzero(split.test_mask)
    queries = queries[:: -(-len(queries) // MAX_QUERIES)]
    train_indices = np.flatnonzero(split.train_mask)
    neighbours = train_indices[find_nearest(points[queries], points[train_indices], SEARCH_DEPTH)]
    label_metrics = compute_label_metrics(cases.strata[queries], cases.strata[neighbours])

    is_site_correct = _predict_sites(points, cases.sites, train_indices, queries)
    return np.column_stack([label_metrics, _recall_same_patient(points, cases.groups, queries), is_site_correct])


def _predict_sites(points: Floats, sites: Ints | None, train_indices: Ints, queries: Ints) -> Floats:
    """Return whether 3-NN among training slides of known site gives each query's site; NaN if that is unknown (-1)."""
    if sites is None or (sites[train_indices] < 0).all():
        return np.full(len(queries), np.nan)
    references = train_indices[sites[train_indices] >= 0]
    neighbours = references[find_nearest(points[queries], points[references], 3)]
    predicted = compute_vote_fractions(sites[neighbours], sites.max() + 1).argmax(axis=1)
    return np.where(sites[queries] >= 0, predicted == sites[queries], np.nan)


def _recall_same_patient(points: Floats, groups: Ints, queries: Ints) -> Floats:
    """Return whether another slide of each query's group is among its neighbours; NaN if the group has none."""
    recalls = np.full(len(queries), np.nan)
    has_other_slide = np.bincount(groups)[groups[queries]] > 1
    if has_other_slide.any():
        queries = queries[has_other_slide]
        neighbours = find_nearest(points[queries], points, SEARCH_DEPTH + 1)
        is_other_slide = (groups[neighbours] == groups[queries, None]) & (neighbours != queries[:, None])
        recalls[has_other_slide] = is_other_slide.any(axis=1)
    return recalls


def summarize_retrieval(rows: Floats) -> dict[str, float]:
    """Average each column of `rows`, which are the leading `METRICS`, over the queries to which it applies."""
    means = {}
    for name, column in zip(METRICS, rows.T, strict=False):
        if np.isfinite(column).any():
            means[name] = float(column[np.isfinite(column)].mean())
    return means
