"""Closed-form directions that separate classes: the initialisation of the default projection."""

import numpy as np
from scipy import linalg

from evoslide.tasks.sample import Sample, compute_class_scatter, shrink_scatter
from evoslide.utils.arrays import Floats
from evoslide.utils.logistic import fit_logistic_path

SHRINKAGES = (0.03, 0.15, 0.5, 0.9)
TILE_SHRINKAGES = (0.05, 0.5)
INVERSE_PENALTIES = (0.01, 0.1)  # scikit-learn's C


def fit_discriminants(sample: Sample) -> Floats:
    """Return an ensemble of estimates of the contrasts between classes: (estimates, classes - 1, features).

    The estimates are shrinkage LDAs and logistic regressions, each scaled to a total within-class variance of 1.
    No shrinkage suits every cohort and a validation set is too small to choose one, so their average is more
    stable than any single estimate.
    """
    class_means, scatter = compute_class_scatter(sample)
    coefficients = [_solve_lda(class_means, scatter, shrinkage) for shrinkage in SHRINKAGES]
    if sample.tiles is not None and sample.tiles.any():
        pooled_scatter = _add_tile_scatter(scatter, sample.tiles)
        coefficients += [_solve_lda(class_means, pooled_scatter, shrinkage) for shrinkage in TILE_SHRINKAGES]
    logistic_path = fit_logistic_path(sample.rows, sample.labels, sample.compute_weights(), INVERSE_PENALTIES)
    coefficients += [logistic_coefficients for logistic_coefficients, _ in logistic_path]

    contrasts = linalg.helmert(sample.class_count) @ np.stack(coefficients)
    variances = ((contrasts @ shrink_scatter(scatter, 0.01)) * contrasts).sum(axis=(1, 2))
    stds = np.maximum(np.sqrt(variances), 1e-30)
    return (contrasts / stds[:, None, None]).astype(np.float32)


def _solve_lda(class_means: Floats, scatter: Floats, shrinkage: float) -> Floats:
    """Return the coefficients of shrinkage LDA: (classes, features)."""
    factor = linalg.cho_factor(shrink_scatter(scatter, shrinkage))
    return linalg.cho_solve(factor, class_means.T).T


def _add_tile_scatter(scatter: Floats, tiles: Floats) -> Floats:
    """Add the within-slide scatter of `tiles` (rows, tiles, features), rescaled to the trace of `scatter`."""
    tile_rows = tiles.reshape(-1, tiles.shape[-1])
    tile_scatter = tile_rows.T @ tile_rows
    return scatter + tile_scatter * (scatter.trace() / tile_scatter.trace())
