"""Attention pooling, for signals that fill much of a slide but not all of it."""

from typing import Self

import numpy as np

from evoslide.pooling.linear_scores import LinearScorePooling
from evoslide.pooling.packed_tiles import PackedTiles, compute_column_scales
from evoslide.pooling.pooling import PoolingTrainingData
from evoslide.tasks.predictions import ABSENT_LOGIT
from evoslide.utils.arrays import Floats
from evoslide.utils.workers import raise_if_cancelled

PENALTY_PER_FEATURE = 1.0  # L2, on standardised features: the prior variance of a score is its inverse
CLASS_BALANCE = 0.5  # as in the probes
MAX_ITERATIONS = 12
MAX_SCALE_TILES = 4096
LOG_SCALE_BOUNDS = (-3, 2)  # of the factor on the probes' outputs


class AttentionPooling(LinearScorePooling):
    """One linear score that favours the tiles on which a model of slide means is reliable, such as tumour."""

    name = "attention"
    refines_mean = True

    @classmethod
    def fit(cls, data: PoolingTrainingData, seed: int) -> Self:
        """Minimise the task's loss of the attention-weighted outputs of each slide's held-out probe.

        A probe that had seen the slide would already be right, and would leave nothing to learn.
        """
        from scipy.optimize import minimize

        data = data.take(data.probe_indices >= 0)
        feature_count = data.features.feature_count
        if not len(data.features):
            return cls(np.zeros((1, feature_count), np.float32), np.zeros(1))
        packed = PackedTiles.from_coresets(data.features)
        tiles, segments = packed.tiles, packed.segments
        scales = compute_column_scales(packed.sample_deviations(MAX_SCALE_TILES), data.features.means)
        slide_outputs, tile_outputs = _compute_probe_outputs(data, packed)
        strata = data.task.get_strata(data.targets)
        case_weights = np.bincount(strata)[strata] ** -CLASS_BALANCE
        case_weights /= case_weights.mean()
        is_present = slide_outputs > ABSENT_LOGIT / 2
        case_weights *= is_present.all(axis=0)  # a probe lacks a class that only its held-out patients have
        penalty = PENALTY_PER_FEATURE * feature_count

        def compute_loss(parameters: Floats) -> tuple[float, Floats]:
            raise_if_cancelled()
            coefficients, output_scale = parameters[:-1], np.exp(parameters[-1])
            weights, _ = segments.compute_softmax(tiles @ (coefficients * scales).astype(np.float32))
            shifts = segments.sum(weights * tile_outputs)
            outputs = output_scale * (slide_outputs + shifts)
            loss, gradient = data.task.compute_training_loss(data.targets, outputs.T, case_weights)
            deviations = tile_outputs - segments.repeat(shifts)
            score_gradient = output_scale * weights * (deviations * segments.repeat(gradient.T)).sum(axis=0)
            coefficient_gradient = score_gradient.astype(np.float32) @ tiles * scales + penalty * coefficients
            loss += penalty / 2 * float(coefficients @ coefficients)
            return loss, np.append(coefficient_gradient, (gradient.T * outputs).sum())

        bounds = [(None, None)] * feature_count + [LOG_SCALE_BOUNDS]
        start = np.zeros(feature_count + 1)
        optimum = minimize(compute_loss, start, jac=True, bounds=bounds, options={"maxiter": MAX_ITERATIONS})
        return cls((optimum.x[:-1] * scales).astype(np.float32)[None], np.zeros(1))


def _compute_probe_outputs(data: PoolingTrainingData, packed: PackedTiles) -> tuple[Floats, Floats]:
    """Return the outputs of each slide's mean (outputs, slides), and each tile's difference (outputs, tiles).

    The differences are centred on the coreset, so that uniform attention gives exactly the mean's outputs.
    """
    segments = packed.segments
    slide_outputs = np.empty((data.task.output_count, len(data.features)))
    tile_outputs = np.empty((data.task.output_count, len(packed.tiles)), np.float32)
    for slide_index, (start, size) in enumerate(zip(segments.starts, segments.sizes, strict=True)):
        probe = data.get_probe(int(data.probe_indices[slide_index]))
        slide_outputs[:, slide_index] = probe.compute_outputs(data.features.means[slide_index])
        tile_outputs[:, start : start + size] = probe.coefficients @ packed.tiles[start : start + size].T
    return slide_outputs, tile_outputs - segments.repeat(segments.sum(tile_outputs * np.exp(segments.log_masses)))
