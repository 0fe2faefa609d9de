"""Whether a slide is unlike the training slides. It is judged on the full vector: a supervised code would hide it."""

from dataclasses import dataclass, replace

import numpy as np

from evoslide.utils.arrays import ArrayDict, Floats, Ints, Mask, encode_labels
from evoslide.utils.seeds import create_rng

THRESHOLD_QUANTILE = 0.96  # of the distances of held-out training slides
FOLD_COUNT = 4
MAX_AXES = 48
MAX_ROWS = 3000
SMALL_COHORT_SIZE = 25  # slides; with fewer, the threshold is multiplied by `SMALL_COHORT_MARGIN`
SMALL_COHORT_MARGIN = 1.25
SIMULATED_SLIDE_COUNT = 1000


@dataclass(frozen=True)
class OutOfDistributionDetector:
    """A threshold on the Mahalanobis distance under probabilistic PCA."""

    mean: Floats  # (features,)
    scale: Floats  # (features,)
    axes: Floats  # (axes, features)
    stds: Floats  # (axes + 1,): along each axis, then of the residual
    threshold: Floats  # (1,)

    @classmethod
    def fit(cls, vectors: Floats, groups: Ints) -> OutOfDistributionDetector:
        """Fit to `vectors` (slides, features). The threshold comes from folds that keep `groups` whole."""
        step = 1 + len(vectors) // MAX_ROWS
        vectors, folds = vectors[::step], encode_labels(groups[::step]) % FOLD_COUNT
        axis_count = min(MAX_AXES, len(vectors) // 6, vectors.shape[1] // 3)
        detector = cls._fit_density(vectors, axis_count)
        if len(vectors) < FOLD_COUNT or not folds.any():
            return detector
        distances = []
        for fold in np.unique(folds):
            train_vectors = vectors[folds != fold]
            fold_detector = cls._fit_density(train_vectors, min(axis_count, len(train_vectors) - 1))
            distances.append(fold_detector.compute_distances(vectors[folds == fold]))
        margin = SMALL_COHORT_MARGIN if len(vectors) < SMALL_COHORT_SIZE else 1.0
        quantile = np.quantile(np.concatenate(distances), [THRESHOLD_QUANTILE], method="higher")
        return replace(detector, threshold=margin * quantile)

    @classmethod
    def _fit_density(cls, vectors: Floats, axis_count: int) -> OutOfDistributionDetector:
        """Fit with `axis_count` principal axes, and an infinite threshold."""
        from evoslide.tasks.sample import compute_principal_axes

        mean, std = vectors.mean(axis=0), vectors.std(axis=0)
        scale = std + np.float32(0.1 * std.mean() or 1)  # a nearly constant feature must not dominate
        standardised = (vectors - mean) / scale
        axes, stds = compute_principal_axes(standardised, axis_count + 1)
        axes, stds = axes[:axis_count], stds[:axis_count]
        residual_variance = (standardised**2).mean(axis=0).sum() - (stds**2).sum()
        residual_std = np.sqrt(max(residual_variance / (vectors.shape[1] - axis_count), 1e-6))
        return cls(mean, scale, axes, np.append(np.maximum(stds, residual_std), residual_std), np.array([np.inf]))

    def compute_distances(self, vectors: Floats) -> Floats:
        """Return the root mean square Mahalanobis distance of each of `vectors` (slides, features)."""
        standardised = (vectors - self.mean) / self.scale
        scores = standardised @ self.axes.T
        residual_squares = ((standardised - scores @ self.axes) ** 2).sum(axis=1)
        squared_distances = ((scores / self.stds[:-1]) ** 2).sum(axis=1) + residual_squares / self.stds[-1] ** 2
        return np.sqrt(squared_distances / vectors.shape[1])

    def detect(self, vectors: Floats) -> Mask:
        """Return which of `vectors` (slides, features) are out of distribution."""
        return self.compute_distances(vectors) > self.threshold

    @property
    def is_coarse(self) -> bool:
        """Whether this is a result of `coarsen`."""
        return bool(self.stds.tolist() == [1])

    def coarsen(self, per_feature: bool) -> OutOfDistributionDetector:
        """Return a detector without axes. Unless `per_feature`, all features also share one mean and one scale.

        Its threshold is set on vectors that are simulated from this detector's density.
        """
        rng, feature_count = create_rng(0, "coarsen"), len(self.mean)
        residuals = self.stds[-1] * rng.standard_normal((SIMULATED_SLIDE_COUNT, feature_count))
        scores = self.stds[:-1] * rng.standard_normal((SIMULATED_SLIDE_COUNT, len(self.axes)))
        deviations = (residuals + (scores - residuals @ self.axes.T) @ self.axes) * self.scale
        mean, scale = self.mean, self.scale
        if not per_feature:
            mean, scale = np.full_like(mean, mean.mean()), np.full_like(scale, np.hypot(mean.std(), scale.mean()))
        coarse = OutOfDistributionDetector(mean, scale, self.axes[:0], np.ones(1), self.threshold)
        if np.isinf(self.threshold).all():
            return coarse
        # Held-out slides lie further out than simulated ones.
        inflation = self.threshold / np.quantile(self.compute_distances(self.mean + deviations), THRESHOLD_QUANTILE)
        distances = coarse.compute_distances(self.mean + np.maximum(inflation, 1) * deviations)
        return replace(coarse, threshold=np.quantile(distances, [THRESHOLD_QUANTILE]))

    def to_arrays(self) -> ArrayDict:
        return {
            "centre": self.mean,
            "scale": self.scale,
            "axes": self.axes,
            "spreads": self.stds,
            "threshold": self.threshold,
        }

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> OutOfDistributionDetector:
        return cls(arrays["centre"], arrays["scale"], arrays["axes"], arrays["spreads"], arrays["threshold"])
