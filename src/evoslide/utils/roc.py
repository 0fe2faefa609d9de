"""ROC curves and their areas, within folds.

Each fold has its own model, with its own scale and prevalence, so scores from different folds are not comparable.
"""

from collections.abc import Iterator

import numpy as np

from evoslide.utils.arrays import Floats, Ints, Mask


def _split_folds(is_positive: Mask, scores: Floats, folds: Ints) -> Iterator[tuple[Floats, Floats, float]]:
    """Yield the sorted scores of the positives and the negatives of each fold that has both, and the fold's weight.

    The weight, positives * negatives / cases, is about the inverse of the variance of the fold's AUROC.
    """
    for fold in np.unique(folds[is_positive]):
        is_in_fold = folds == fold
        positives, negatives = np.sort(scores[is_in_fold & is_positive]), np.sort(scores[is_in_fold & ~is_positive])
        if len(negatives):
            yield positives, negatives, len(positives) * len(negatives) / (len(positives) + len(negatives))


def compute_class_auroc(is_positive: Mask, scores: Floats, folds: Ints) -> float:
    """Return the weighted mean of each fold's AUROC, or NaN if no fold has both a positive and a negative."""
    areas, weights = [], []
    for positives, negatives, weight in _split_folds(is_positive, scores, folds):
        # Each positive scores 2 for a lower negative and 1 for a tie.
        doubled_ranks = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
        areas.append(doubled_ranks.mean() / (2 * len(negatives)))
        weights.append(weight)
    return float(np.average(areas, weights=weights)) if areas else float("nan")


def compute_roc_curve(is_positive: Mask, scores: Floats, folds: Ints) -> tuple[Floats, Floats]:
    """Return the false and true positive rates of the folds' vertically averaged curve. Both may be empty.

    The area under the curve equals `compute_class_auroc`.
    """
    curves, weights = [], []
    for positives, negatives, weight in _split_folds(is_positive, scores, folds):
        thresholds = np.append(np.inf, np.union1d(positives, negatives)[::-1])
        curves.append([1 - np.searchsorted(values, thresholds) / len(values) for values in (negatives, positives)])
        weights.append(weight)
    if not curves:
        return np.empty(0), np.empty(0)
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    # A curve may be vertical at a grid point, so each point has a limit from the left and one from the right.
    limits = [np.column_stack([np.interp(-grid, -x[::-1], y[::-1]), np.interp(grid, x, y)]).ravel() for x, y in curves]
    x, y = np.repeat(grid, 2), np.average(limits, axis=0, weights=weights)
    is_redundant = np.r_[False, (y[1:-1] == y[:-2]) & (y[1:-1] == y[2:]), False]  # inside a horizontal segment
    return x[~is_redundant], y[~is_redundant]
