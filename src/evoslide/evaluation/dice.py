"""A tumour classifier's Dice score on tiles that it was not trained on."""

import numpy as np

from evoslide.evaluation.schemes import FOLD_COUNT
from evoslide.evaluation.scores import RESAMPLE_COUNT, compute_interval
from evoslide.training.tumour import fit_tumour_head, predict_tumour
from evoslide.utils.arrays import Floats, Ints, Mask, encode_labels
from evoslide.utils.seeds import create_rng
from evoslide.utils.splits import assign_grouped_folds


def cross_validate_dice(
    features: Floats, is_tumour: Mask, groups: Ints, slide_indices: Ints | None
) -> tuple[float, float, float]:
    """Return the held-out Dice score of tile `features` (tiles, features), and its 95 % bootstrap interval.

    Folds keep `groups` whole. The score is the mean over slides, or without `slide_indices` that of all tiles at
    once. All three values are NaN if there is only one group.
    """
    rng = create_rng(0, "dice")
    folds = assign_grouped_folds(is_tumour.astype(int), groups, FOLD_COUNT, rng)
    if not folds.any():
        return np.nan, np.nan, np.nan
    is_predicted = np.zeros(len(is_tumour), bool)
    for fold in np.unique(folds):
        train_mask, test_mask = folds != fold, folds == fold
        if len(np.unique(is_tumour[train_mask])) == 1:
            is_predicted[test_mask] = is_tumour[train_mask][0]
        else:
            head_arrays = fit_tumour_head(features[train_mask], is_tumour[train_mask])
            is_predicted[test_mask] = predict_tumour(head_arrays, features[test_mask])

    return score_dice(is_predicted, is_tumour, groups, slide_indices, rng)


def score_dice(
    is_predicted: Mask, is_tumour: Mask, groups: Ints, slide_indices: Ints | None, rng: np.random.Generator
) -> tuple[float, float, float]:
    """Return the Dice score of the tiles `is_predicted`, and its 95 % interval from a Bayesian bootstrap of `groups`.

    As for macro-F1, each resample has a pseudo-group of average size, whose score is 0 for the lower bound and 1 for
    the upper.
    """
    groups = encode_labels(groups)
    numerators, denominators = 2.0 * (is_predicted & is_tumour), 1.0 * is_predicted + is_tumour
    if slide_indices is not None:  # each slide with any tumour, true or predicted, counts once
        slide_totals = np.maximum(np.bincount(slide_indices, denominators), 1)[slide_indices]
        numerators, denominators = numerators / slide_totals, denominators / slide_totals
    numerators, denominators = np.bincount(groups, numerators), np.bincount(groups, denominators)
    if not denominators.any():
        return np.nan, np.nan, np.nan
    weights = rng.standard_exponential((RESAMPLE_COUNT, len(numerators)))
    pseudo_weights = rng.exponential(denominators[denominators > 0].mean(), RESAMPLE_COUNT)
    overlaps, totals = weights @ numerators, weights @ denominators + pseudo_weights
    low, high = compute_interval(np.stack([overlaps, overlaps + pseudo_weights]) / totals)
    return float(numerators.sum() / denominators.sum()), low, high
