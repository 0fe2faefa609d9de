"""The evolved projection: OKEN as published, and the default that starts from closed-form directions."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from evoslide.evolution.matrix_search import ValidationSet, search_matrices
from evoslide.progress import ProgressCallback, ignore_progress, scale_progress
from evoslide.reduction.code import Code
from evoslide.reduction.config import ProjectionConfig
from evoslide.reduction.mixture import DirectionFitter, evolve_mixture
from evoslide.tasks.discriminants import fit_discriminants
from evoslide.tasks.sample import Sample, compute_mean_std, compute_principal_axes
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.seeds import create_rng
from evoslide.utils.splits import sample_holdout_mask

RANDOM_STEP = 0.01  # the standard deviation of a random matrix's initial entries, and of its mutations
EARLY_STOPPING_FRACTION = 0.2  # of the patients, when random matrices stop early and no validation mask is given
MIN_RESIDUAL_STD = 1e-4  # below this, a principal axis of the residuals is rounding error


@dataclass(frozen=True)
class ProjectionResult:
    code: Code
    history: Floats  # (generations run,): each generation's best fitness
    evolved: bool = True  # False if the closed-form initialisation was kept


def evolve_projection(
    sample: Sample,
    validation_mask: Mask | None,
    config: ProjectionConfig,
    seed: int,
    on_progress: ProgressCallback = ignore_progress,
    fit_directions: DirectionFitter = fit_discriminants,
) -> ProjectionResult:
    """Evolve a projection to `config.size` dimensions that separates the labels of `sample`.

    The rows in `validation_mask` only decide when to stop and which matrix to keep. `fit_directions` returns the
    closed-form initialisation, (estimates, axes, features), for a standardised subset of `sample`.
    Call `on_progress(fraction)`; the fractions sum to 1.
    """
    on_generations = scale_progress(on_progress, 1 / config.generations)
    if config.initialisation == "random":
        return _evolve_from_random(sample, validation_mask, config, seed, on_generations)
    return _evolve_from_closed_form(sample, validation_mask, config, seed, on_generations, fit_directions)


def _evolve_from_random(
    sample: Sample, validation_mask: Mask | None, config: ProjectionConfig, seed: int, on_generations: ProgressCallback
) -> ProjectionResult:
    """Run OKEN's Algorithm 1 on centred rows. Step 1 is here, and `evolve_matrices` has steps 2 to 6."""
    rng = create_rng(seed, "matrices")
    if validation_mask is None and config.patience:
        validation_mask = sample_holdout_mask(sample.labels, sample.patients, EARLY_STOPPING_FRACTION, rng)
    train_sample = sample if validation_mask is None else sample.take(~validation_mask)
    mean = train_sample.rows.mean(axis=0)
    validation = None
    if config.patience and validation_mask is not None and validation_mask.any():
        validation = ValidationSet(sample.rows[validation_mask] - mean, sample.labels[validation_mask])

    initial_matrices = rng.normal(0, RANDOM_STEP, (config.population, config.size, len(mean)))
    result = search_matrices(
        train_sample.get_views() - mean,
        train_sample.labels,
        initial_matrices,
        config.to_evolution_config(),
        rng,
        generations=config.generations,
        step=RANDOM_STEP,
        validation=validation,
        patience=config.patience,
        on_progress=on_generations,
    )
    return ProjectionResult(Code.from_matrix(mean, result.matrix), result.history)


def _evolve_from_closed_form(
    sample: Sample,
    validation_mask: Mask | None,
    config: ProjectionConfig,
    seed: int,
    on_generations: ProgressCallback,
    fit_directions: DirectionFitter,
) -> ProjectionResult:
    """Standardise the rows, evolve a mixture of closed-form directions, and append residual principal axes."""
    train_mask = np.ones(len(sample.rows), bool) if validation_mask is None else ~validation_mask
    mean, std = compute_mean_std(sample.rows[train_mask])
    basis = _compute_row_basis(sample.take(train_mask), mean, std)
    sample = sample.standardise(mean, std, basis)

    mixture = evolve_mixture(sample, train_mask, fit_directions, config, seed, on_generations)
    matrix = _append_residual_axes(sample.rows[train_mask], mixture.axes, config.size, config.residual_weight)

    if basis is not None:
        matrix = matrix @ basis
    code = Code.from_matrix(mean, matrix / std, head_size=len(mixture.axes))
    return ProjectionResult(code, mixture.history, mixture.evolved)


def fit_closed_form_projection(sample: Sample, fit_directions: DirectionFitter) -> Code:
    """Project on the average of the closed-form directions alone, with no search and no residual axes."""
    mean, std = compute_mean_std(sample.rows)
    basis = _compute_row_basis(sample, mean, std)
    axes = fit_directions(sample.standardise(mean, std, basis)).mean(axis=0)
    return Code.from_matrix(mean, (axes if basis is None else axes @ basis) / std)


def _compute_row_basis(sample: Sample, mean: Floats, std: Floats) -> Floats | None:
    """Return an orthonormal basis (vectors, features) that spans the standardised rows and tiles.

    Working in it is faster when it at least halves the number of dimensions. Otherwise return None.
    """
    row_count, feature_count = sample.rows.shape
    tiles_per_row = 0 if sample.tiles is None else sample.tiles.shape[1]
    if 2 * row_count * (1 + tiles_per_row) > feature_count:
        return None
    vectors: list[Floats] = [sample.rows - mean]
    if sample.tiles is not None:
        vectors.append(sample.tiles.reshape(-1, feature_count))
    standardised = (np.concatenate(vectors) / std).astype(np.float32)
    basis, _ = linalg.qr(standardised.T, mode="economic")
    return basis.T


def _append_residual_axes(rows: Floats, axes: Floats, size: int, residual_weight: float) -> Floats:
    """Extend `axes` to (size, features) with the principal axes of what they leave unexplained in `rows`.

    Each new axis is uncorrelated with `axes` and has the standard deviation `residual_weight`. They preserve the
    similarity of slides within a class. If the residuals' rank is too low, the remaining axes are 0.
    """
    axis_count, feature_count = axes.shape
    matrix = np.zeros((size, feature_count))
    matrix[:axis_count] = axes
    if size > axis_count:
        codes = (rows @ axes.T).astype(np.float32)
        loadings = np.linalg.lstsq(codes, rows, rcond=1e-6)[0]
        principal_axes, stds = compute_principal_axes(rows - codes @ loadings, size - axis_count)
        decorrelated_axes = principal_axes - principal_axes @ loadings.T @ axes
        is_varying = stds > MIN_RESIDUAL_STD
        residual_axes = decorrelated_axes[is_varying] / stds[is_varying, None]
        matrix[axis_count : axis_count + len(residual_axes)] = residual_weight * residual_axes
    return matrix
