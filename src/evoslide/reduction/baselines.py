"""Standard reduction methods, which the evolved codes are compared with.

Every entry of BASELINE_REDUCERS takes a sample, the requested code size and a seed, and returns a `Code`.
"""

import sys
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from evoslide import progress
from evoslide.reduction.code import Code
from evoslide.tasks.sample import Sample, compute_mean_std, compute_principal_axes, shrink_scatter
from evoslide.utils import extras
from evoslide.utils.arrays import Floats, Ints, compute_group_means

UMAP_NEIGHBOUR_COUNT = 15

_umap_lock = threading.Lock()  # UMAP uses Numba's thread pool, which aborts if two threads enter it


def _standardise_rows(sample: Sample) -> tuple[Floats, Floats, Floats]:
    """Return each feature's mean and standard deviation, and a standardised copy of the rows."""
    mean, std = compute_mean_std(sample.rows)
    rows_only = Sample(sample.rows, sample.labels, sample.patients)
    return mean, std, rows_only.standardise(mean, std).rows


def _create_standardised_selection(mean: Floats, std: Floats, features: Ints) -> Code:
    """Create a code that selects `features` and standardises them."""
    matrix = np.zeros((len(features), len(mean)))
    matrix[np.arange(len(features)), features] = 1 / std[features]
    return Code.from_matrix(mean, matrix)


def fit_pca(sample: Sample, size: int, seed: int) -> Code:
    """Project on the first `size` principal axes of the standardised rows."""
    mean, std, rows = _standardise_rows(sample)
    axes, _ = compute_principal_axes(rows, size)
    return Code.from_matrix(mean, axes / std)


def select_top_f_scores(sample: Sample, size: int, seed: int) -> Code:
    """Select the `size` features with the highest ANOVA F-scores."""
    mean, std = compute_mean_std(sample.rows)
    class_means = (compute_group_means(sample.rows, sample.labels) - mean) / std
    # For standardised features, the F-score is monotonic in the between-class sum of squares.
    between_class_squares = np.bincount(sample.labels) @ class_means**2
    return _create_standardised_selection(mean, std, np.argsort(-between_class_squares, kind="stable")[:size])


def select_random_features(sample: Sample, size: int, seed: int) -> Code:
    """Select `size` features uniformly at random."""
    mean, std = compute_mean_std(sample.rows)
    return _create_standardised_selection(mean, std, np.random.default_rng(seed).permutation(len(mean))[:size])


def fit_shrinkage_lda(sample: Sample, size: int, seed: int, shrinkage: float = 0.1) -> Code:
    """Project on the first min(size, classes - 1) axes of shrinkage LDA.

    The axes are those of scikit-learn's eigen solver, from an eigenproblem of size classes rather than features.
    """
    mean, std, rows = _standardise_rows(sample)
    class_means = compute_group_means(rows, sample.labels).astype(np.float32)
    rows -= class_means[sample.labels]
    scatter = shrink_scatter(rows.T @ rows / len(rows), shrinkage)
    weighted_means = class_means * np.sqrt(np.bincount(sample.labels) / len(rows))[:, None]
    coefficients = linalg.cho_solve(linalg.cho_factor(scatter), weighted_means.T)
    eigenvalues, eigenvectors = linalg.eigh(weighted_means @ coefficients)
    ascending_axes = (coefficients @ eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-12))).T
    axis_count = min(size, sample.class_count - 1)
    return Code.from_matrix(mean, ascending_axes[::-1][:axis_count] / std)


def keep_all_features(sample: Sample, size: int, seed: int) -> Code:
    """Return the identity code, whatever `size` is."""
    feature_count = sample.rows.shape[1]
    return Code(size=feature_count, head_size=feature_count)


@dataclass(frozen=True)
class _UmapCode(Code):
    """A fitted UMAP. It is not affine, so it serves only as a baseline and cannot be stored in a model."""

    reducer: Any = None

    def transform(self, rows: Floats) -> Floats:
        with _umap_lock:
            return np.nan_to_num(self.reducer.transform(rows))


def fit_umap(sample: Sample, size: int, seed: int) -> Code:
    """Fit an unsupervised UMAP with `size` dimensions."""
    neighbour_count = min(UMAP_NEIGHBOUR_COUNT, len(sample.rows) - 1)
    with _umap_lock:
        if "umap" not in sys.modules:
            progress.log_message("Loading UMAP. The first time after it is installed, it compiles for a minute or two.")
        umap = extras.import_optional("umap")
        reducer = umap.UMAP(neighbour_count, size, random_state=seed, n_jobs=1, init="pca", compatibility_layout=False)
        return _UmapCode(size=size, head_size=size, reducer=reducer.fit(sample.rows))


BASELINE_REDUCERS = {
    "pca": fit_pca,
    "fscore": select_top_f_scores,
    "random": select_random_features,
    "lda": fit_shrinkage_lda,
    "full": keep_all_features,
    "umap": fit_umap,
}
