"""The labelled rows that a code is fitted on, and their statistics."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from evoslide.utils.arrays import Floats, Ints, Mask, encode_labels

BLOCK_ELEMENTS = 2**20  # bounds the float64 temporaries of `compute_mean_std`
CLASS_BALANCE = 0.5  # a class of n patients has a total weight proportional to n ** (1 - CLASS_BALANCE)


@dataclass(frozen=True)
class Sample:
    """Embeddings of slides or tiles, with the annotations that reduction methods use."""

    rows: Floats  # (rows, features)
    labels: Ints  # (rows,): the task's strata, numbered from 0 with no gaps
    patients: Ints  # (rows,)
    sites: Ints | None = None  # (rows,)
    views: Floats | None = None  # (rows, views, features): each row, followed by its augmented views
    tiles: Floats | None = None  # (rows, tiles, features): a subsample of each row's tiles, minus the row
    targets: NDArray[Any] | None = None  # (rows, ...): the task's encoded targets

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    def get_views(self) -> Floats:
        """Return `views`, or the rows as their only view: (rows, views, features)."""
        return self.rows[:, None] if self.views is None else self.views

    def take(self, mask: Mask) -> Sample:
        """Return the rows that `mask` selects. Labels keep their numbers."""
        return Sample(
            rows=self.rows[mask],
            labels=self.labels[mask],
            patients=self.patients[mask],
            sites=None if self.sites is None else self.sites[mask],
            views=None if self.views is None else self.views[mask],
            tiles=None if self.tiles is None else self.tiles[mask],
            targets=None if self.targets is None else self.targets[mask],
        )

    def standardise(self, mean: Floats, std: Floats, basis: Floats | None = None) -> Sample:
        """Standardise the rows, views and tiles in float32, then project them on `basis` (axes, features) if given."""

        def transform(values: Floats, offset: Floats | float) -> Floats:
            values = np.subtract(values, offset, dtype=np.float32)
            values /= std.astype(np.float32)
            if basis is None:
                return values
            projected = values.reshape(-1, values.shape[-1]) @ basis.T
            return projected.reshape(*values.shape[:-1], -1)

        views = None if self.views is None else transform(self.views, mean)
        tiles = None if self.tiles is None else transform(self.tiles, 0.0)  # tiles are already differences
        return replace(self, rows=transform(self.rows, mean), views=views, tiles=tiles)

    def compute_weights(self) -> Floats:
        """Return row weights that sum to 1. A patient's rows in a class share one patient's weight."""
        patient_classes = encode_labels(self.patients * self.class_count + self.labels)
        weights = 1 / np.bincount(patient_classes)[patient_classes]
        weights /= np.bincount(self.labels, weights)[self.labels] ** CLASS_BALANCE
        return weights / weights.sum()


def compute_mean_std(rows: Floats) -> tuple[Floats, Floats]:
    """Return each feature's mean and standard deviation, in float64.

    A constant feature's standard deviation is infinite, so that standardising maps it to 0.
    """
    mean = rows.mean(axis=0, dtype=np.float64)
    blocks = np.array_split(rows, 1 + rows.size // BLOCK_ELEMENTS)
    sum_of_squares = sum(((block - mean) ** 2).sum(axis=0) for block in blocks)
    std = np.sqrt(sum_of_squares / len(rows))
    is_varying = std > 1e-7 * np.abs(mean) + 1e-30
    return mean, np.where(is_varying, std, np.inf)


def _compute_weighted_means(rows: Floats, groups: Ints, weights: Floats) -> tuple[Floats, Floats]:
    """Return each group's weighted mean (groups, features) and total weight (groups,)."""
    group_weights = np.bincount(groups, weights).astype(np.float64)
    fractions = (weights / group_weights[groups]).astype(rows.dtype)
    averaging_matrix = sparse.csr_array((fractions, (groups, np.arange(len(rows)))))
    return averaging_matrix @ rows, group_weights


def compute_class_scatter(sample: Sample) -> tuple[Floats, Floats]:
    """Return the class means (classes, features) and the within-class scatter (features, features).

    When the sample has sites, the scatter between the sites of each class is counted twice.
    """
    weights = sample.compute_weights()
    class_means, _ = _compute_weighted_means(sample.rows, sample.labels, weights)
    residuals = sample.rows - class_means[sample.labels]
    site_scatter: Floats | int = 0
    if sample.sites is not None and (sample.sites >= 0).any():
        site_classes = encode_labels(sample.sites * sample.class_count + sample.labels)
        site_offsets, site_weights = _compute_weighted_means(residuals, site_classes, weights)
        site_weights[site_classes[sample.sites < 0]] = 0  # an unknown site is -1
        site_offsets *= np.sqrt(site_weights)[:, None]
        site_scatter = site_offsets.T @ site_offsets
    residuals *= np.sqrt(weights).astype(residuals.dtype)[:, None]
    return class_means, residuals.T @ residuals + site_scatter


def shrink_scatter(scatter: Floats, shrinkage: float) -> Floats:
    """Blend `scatter` with the scaled identity of equal trace, which makes it positive definite."""
    mean_variance = max(float(scatter.diagonal().mean()), 1e-6)
    shrunk = (1 - shrinkage) * scatter
    shrunk[np.diag_indices_from(shrunk)] += shrinkage * mean_variance
    return shrunk


def compute_whitening(scatter: Floats) -> Floats:
    """Return the symmetric inverse square root of `scatter`."""
    eigenvalues, eigenvectors = linalg.eigh(scatter.astype(np.float64))
    eigenvalues = np.maximum(eigenvalues, 1e-9 * eigenvalues[-1] + 1e-30)
    return (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T


def compute_principal_axes(centred_rows: Floats, count: int) -> tuple[Floats, Floats]:
    """Return up to `count` principal axes (axes, features), and the standard deviation along each."""
    from sklearn.utils.extmath import randomized_svd

    axis_count = min(count, *centred_rows.shape)
    _, singular_values, axes = randomized_svd(centred_rows, axis_count, n_iter=3, random_state=0)
    return axes, singular_values / np.sqrt(len(centred_rows))
