"""Focal pooling, for findings that fill a small part of a slide."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import ClassVar, Self

import numpy as np

from evoslide.io.slide_features import SlideFeatures
from evoslide.io.tile_blocks import merge_exact_tiles, select_top_tiles
from evoslide.pooling.focal_search import FocalSearchConfig, search_starts
from evoslide.pooling.linear_scores import LinearScorePooling
from evoslide.pooling.packed_tiles import PackedTiles, compute_column_scales
from evoslide.pooling.pooling import PoolingTrainingData
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.metrics import compute_balanced_weights
from evoslide.utils.seeds import create_rng
from evoslide.utils.workers import raise_if_cancelled

PENALTY = 10.0  # L2, on whitened features, against a loss that is summed over slides
MAX_ITERATIONS = 30  # of L-BFGS
MIN_SHRINKAGE = 0.01
SCATTER_TILES_PER_FEATURE = 40
MIN_SCATTER_TILES = 16_384
MINED_TILE_COUNT = 16  # of each slide


@dataclass(frozen=True)
class _Score:
    """A detector of one stratum: its log-odds are `offset` plus a slide's log-mean-exp of `direction`."""

    direction: Floats  # (features,), in whitened space
    offset: float
    loss: float


@dataclass(frozen=True, eq=False)
class FocalPooling(LinearScorePooling):
    """A soft maximum of one linear score for each stratum but one, which is the background.

    Scores are of tiles minus their slide's mean, which removes stain and site. The pooled vector is not centred, so a
    finding that fills the slide is still seen.
    """

    name = "focal"
    search_config: ClassVar[FocalSearchConfig] = FocalSearchConfig()

    strata: tuple[int, ...] = ()  # that each score detects; not stored

    @classmethod
    def fit(cls, data: PoolingTrainingData, seed: int) -> Self:
        """Evolve each score's start and descend from it, on the coresets. If those lack tiles, `refit` follows."""
        features, strata = data.features, data.task.get_strata(data.targets)
        packed = PackedTiles.from_coresets(features)
        whitening = _Whitening.fit(packed, features.means)
        whitening.transform_in_place(packed.tiles)
        whitened_means = whitening.transform_in_place(features.means - features.means.mean(axis=0))
        scores = {}
        for stratum in np.unique(strata).tolist():
            is_positive, rng = strata == stratum, create_rng(seed, "focal", stratum)
            starts = search_starts(packed, whitened_means, is_positive, cls.search_config, rng)
            scores[stratum] = min((_descend(packed, start, is_positive) for start in starts), key=attrgetter("loss"))
        del scores[max(scores, key=lambda stratum: scores[stratum].loss)], packed
        pooling = cls._from_scores(scores, whitening)
        return pooling if _has_whole_coresets(features) else pooling.refit(data, seed)

    def refit(self, data: PoolingTrainingData, seed: int) -> Self:
        """Descend from these scores, on the coresets with each slide's highest-scoring tiles added."""
        if _has_whole_coresets(data.features):  # a new search is cheap, and may find more
            return self.fit(data, seed)
        packed, strata = self._mine_tiles(data.features), data.task.get_strata(data.targets)
        whitening = _Whitening.fit(packed, data.features.means)
        whitening.transform_in_place(packed.tiles)
        starts = self.matrix @ whitening.inverse
        scores = {
            stratum: _descend(packed, start, strata == stratum)
            for stratum, start in zip(self.strata, starts, strict=True)
        }
        return self._from_scores(scores, whitening)

    def get_detectors(self) -> Floats:
        """The scores were whitened with all tiles, so they are less noisy than an estimate from one tile a slide."""
        return self.matrix

    @classmethod
    def _from_scores(cls, scores: dict[int, _Score], whitening: _Whitening) -> Self:
        directions = np.array([score.direction for score in scores.values()], np.float32)
        return cls(directions @ whitening.matrix, np.array([score.offset for score in scores.values()]), tuple(scores))

    def _mine_tiles(self, features: SlideFeatures) -> PackedTiles:
        """Return the coresets with the tiles of highest weight, which a coreset may lack."""
        store, indices = features.get_store_indices()
        blocks = []
        for index, mean in zip(indices, features.means, strict=True):
            raise_if_cancelled()
            block = store.get_coreset(index)
            if len(block) < store.tile_counts[index]:
                compute_logits = partial(self.compute_logits, slide_mean=mean)
                top_tiles = select_top_tiles(store.iterate_blocks(index), compute_logits, MINED_TILE_COUNT)
                block = merge_exact_tiles(block, top_tiles)
            blocks.append(block)
        return PackedTiles.from_blocks(blocks, features.means)


def _has_whole_coresets(features: SlideFeatures) -> bool:
    store, indices = features.get_store_indices()
    return bool(store.tile_counts[indices].max() <= store.coreset_size)


@dataclass(frozen=True)
class _Whitening:
    matrix: Floats  # (features, features)
    inverse: Floats  # (features, features); 0 for a constant feature

    @classmethod
    def fit(cls, packed: PackedTiles, means: Floats) -> _Whitening:
        """Invert the Cholesky factor of the within-slide correlation, shrunk more where tiles are few."""
        from scipy import linalg

        feature_count = means.shape[1]
        deviations = packed.sample_deviations(max(MIN_SCATTER_TILES, SCATTER_TILES_PER_FEATURE * feature_count))
        scales = compute_column_scales(deviations, means)
        deviations *= scales
        correlation = (deviations.T @ deviations).astype(np.float64)
        correlation[np.diag_indices(feature_count)] += MIN_SHRINKAGE + feature_count / len(deviations)
        factor = linalg.cholesky(correlation, lower=True)
        inverse_factor, _ = linalg.lapack.dtrtri(factor, lower=True)
        stds = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
        return cls((inverse_factor * scales).astype(np.float32), stds[:, None] * factor)

    def transform_in_place(self, rows: Floats) -> Floats:
        """Whiten float32 `rows` (rows, features), and return them."""
        for start in range(0, len(rows), 4096):
            rows[start : start + 4096] = rows[start : start + 4096] @ self.matrix.T
        return rows


def _descend(packed: PackedTiles, start: Floats, is_positive: Mask) -> _Score:
    """Minimise the class-balanced logistic loss of the log-mean-exp, from the direction `start`."""
    from scipy.special import expit

    tiles, segments = packed.tiles, packed.segments
    case_weights = len(is_positive) * compute_balanced_weights(is_positive.astype(int))

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        raise_if_cancelled()
        direction = parameters[:-1]
        weights, log_means = segments.compute_softmax(tiles @ direction.astype(np.float32))
        logits = log_means + parameters[-1]
        residuals = case_weights * (expit(logits) - is_positive)
        gradient = (weights * segments.repeat(residuals.astype(np.float32))) @ tiles + PENALTY * direction
        loss = case_weights @ (np.logaddexp(0, logits) - is_positive * logits) + PENALTY / 2 * direction @ direction
        return loss, np.append(gradient, residuals.sum())

    offset = -case_weights @ segments.compute_softmax(tiles @ start.astype(np.float32))[1] / len(is_positive)
    parameters, loss = _minimize_loss(compute_loss, np.append(start, offset))
    return _Score(parameters[:-1], float(parameters[-1]), loss)


def _minimize_loss(compute_loss: Callable[[Floats], tuple[float, Floats]], start: Floats) -> tuple[Floats, float]:
    """Return the parameters and the loss after L-BFGS on `compute_loss`, which also returns the gradient."""
    from scipy.optimize import minimize

    optimum = minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", options={"maxiter": MAX_ITERATIONS, "ftol": 1e-4}
    )
    return optimum.x, float(optimum.fun)
