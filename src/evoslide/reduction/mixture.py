"""The default projection's search, which evolves a linear mixture of an ensemble of closed-form directions.

An ensemble (estimates, axes, features) is flattened to (directions, features). The genome is a mixing matrix
(code axes, directions), which is much smaller than a projection matrix and so overfits less.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from evoslide.evolution.matrix_search import ValidationSet, search_matrices
from evoslide.progress import ProgressCallback
from evoslide.reduction.config import ProjectionConfig
from evoslide.tasks.sample import Sample, compute_class_scatter, compute_whitening, shrink_scatter
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.seeds import create_rng
from evoslide.utils.splits import assign_grouped_folds, sample_holdout_mask

type DirectionFitter = Callable[[Sample], Floats]  # returns an ensemble: (estimates, axes, features)

CROSS_FIT_FOLDS = 3
SUFFICIENT_ROWS = 1500  # cross-fitting skips its remaining folds once it has this many training rows
VALIDATION_FRACTION = 0.3  # of the patients, when no validation rows are given
RELATIVE_STEP = 0.1  # the norm of an initial mutation, relative to that of the mixing matrix

# An evolved mixture is kept only if it reduces the validation loss by the fraction MIN_GAIN_Z / sqrt(patients).
# Taking the best of many validation scores gains about that much by chance.
MIN_GAIN_Z = 2.5
MIN_VALIDATION_PATIENTS = 10
MIN_LOSS_SCALE = 0.05
BOUNDED_FITNESS_NAMES = ("margin", "silhouette")  # their maximum is 1


@dataclass(frozen=True)
class MixtureResult:
    axes: Floats  # (code axes, features)
    history: Floats  # (generations run,): each generation's best fitness
    evolved: bool  # False if `axes` come from the ensemble's average


def evolve_mixture(
    sample: Sample,
    train_mask: Mask,
    fit_directions: DirectionFitter,
    config: ProjectionConfig,
    seed: int,
    on_generations: ProgressCallback,
) -> MixtureResult:
    """Fit up to `config.size` discriminant axes to a standardised `sample`.

    Start from the ensemble's average, and keep it unless the evolved mixture is significantly better on validation
    patients: those outside `train_mask`, or else a random hold-out.
    """
    rng = create_rng(seed, "mixture")
    train_sample = sample.take(train_mask)
    ensemble = fit_directions(train_sample)
    directions = _flatten_ensemble(ensemble)
    average_transform = _compute_canonical_transform(train_sample, ensemble.mean(axis=0))[: config.size]
    mixing = np.tile(average_transform, len(ensemble)) / len(ensemble)

    scores, train_mask = _cross_fit(sample, train_mask, ensemble, fit_directions, rng)
    _, scatter = compute_class_scatter(scores.take(train_mask))
    history: Floats = np.empty(0)
    evolved = False
    # With a dimension for every axis, a mixture can only reweigh near-equal estimates, which no hold-out confirms.
    if config.always_evolves or config.size < ensemble.shape[1]:
        evolved_mixing, history = _search_mixing(scores, train_mask, scatter, mixing, config, rng, on_generations)
        if evolved_mixing is not None:
            mixing = _compute_canonical_transform(train_sample, evolved_mixing @ directions) @ evolved_mixing
            evolved = True
    else:
        on_generations(config.generations)

    # In a small cohort, unseen slides vary far more within a class than training slides do. Scale each axis by its
    # cross-fitted standard deviation, so that it does not dominate search distances.
    stds = np.sqrt(((mixing @ scatter) * mixing).sum(axis=1, keepdims=True))
    mixing = mixing / np.maximum(stds, 1)
    return MixtureResult(mixing @ directions, history, evolved)


def _search_mixing(
    scores: Sample,
    train_mask: Mask,
    scatter: Floats,
    mixing: Floats,
    config: ProjectionConfig,
    rng: np.random.Generator,
    on_generations: ProgressCallback,
) -> tuple[Floats | None, Floats]:
    """Evolve `mixing` on the rows' cross-fitted `scores`, whitened by their within-class `scatter`.

    Return the evolved matrix, or None if it is not significantly better, and each generation's best fitness.
    """
    validation_mask = ~train_mask
    if train_mask.all():
        validation_mask = sample_holdout_mask(scores.labels, scores.patients, VALIDATION_FRACTION, rng)
    whitening = compute_whitening(shrink_scatter(scatter, 0.05))
    views = scores.get_views() @ whitening.astype(np.float32)
    validation = None
    if validation_mask.any():
        validation = ValidationSet(views[validation_mask, 0], scores.labels[validation_mask])

    initial_matrix = linalg.solve(whitening, mixing.T).T
    initial_matrix /= np.linalg.norm(initial_matrix) + 1e-30
    step = RELATIVE_STEP / np.sqrt(initial_matrix.size)
    population = initial_matrix + step * rng.standard_normal((config.population, *initial_matrix.shape))
    population[0] = initial_matrix
    result = search_matrices(
        views[~validation_mask],
        scores.labels[~validation_mask],
        population,
        config.to_evolution_config(),
        rng,
        generations=config.generations,
        step=step,
        validation=validation,
        patience=config.patience,
        on_progress=on_generations,
    )
    patient_count = len(np.unique(scores.patients[validation_mask]))
    is_better = validation is not None and _is_significant_gain(
        initial_matrix, result.matrix, validation, patient_count, config
    )
    return result.matrix @ whitening if is_better else None, result.history


def _flatten_ensemble(ensemble: Floats) -> Floats:
    return ensemble.reshape(-1, ensemble.shape[-1])


def _compute_canonical_transform(sample: Sample, axes: Floats) -> Floats:
    """Return the square matrix that converts `axes` (axes, features) to canonical discriminant axes.

    Those have unit within-class variance, are sorted by descending between-class variance, and point towards the
    last class.
    """
    class_means, scatter = compute_class_scatter(Sample(sample.rows @ axes.T, sample.labels, sample.patients))
    whitening = compute_whitening(shrink_scatter(scatter, 0.01))
    class_weights = np.bincount(sample.labels, sample.compute_weights())
    centred_means = class_means - class_weights @ class_means
    weighted_means = centred_means @ whitening * np.sqrt(class_weights)[:, None]
    _, _, rotation = linalg.svd(weighted_means)
    signs = np.where(weighted_means[-1] @ rotation.T < 0, -1, 1)
    return (rotation * signs[:, None]) @ whitening


def _cross_fit(
    sample: Sample, train_mask: Mask, ensemble: Floats, fit_directions: DirectionFitter, rng: np.random.Generator
) -> tuple[Sample, Mask]:
    """Project each training row on an ensemble fitted without its patient, and each other row on `ensemble`.

    In-sample projections already separate the classes, so a search on them could only fit noise. A fold uses
    `ensemble` only if the other folds cannot supply an ensemble of the same shape.

    Return a sample with one feature for each direction, and its training mask. A large cohort's later folds are
    omitted from both.
    """
    views = sample.get_views()
    scores = views @ _flatten_ensemble(ensemble).T
    folds = np.full(len(train_mask), -1)
    folds[train_mask] = assign_grouped_folds(
        sample.labels[train_mask], sample.patients[train_mask], CROSS_FIT_FOLDS, rng
    )

    def has_every_class(mask: Mask) -> bool:
        return len(np.unique(sample.labels[mask])) == sample.class_count

    output_mask = ~train_mask
    for fold in range(folds.max() + 1):
        fold_mask = folds == fold
        fit_mask = train_mask & ~fold_mask
        if has_every_class(fit_mask):
            fold_ensemble = fit_directions(sample.take(fit_mask))
            if fold_ensemble.shape == ensemble.shape:
                scores[fold_mask] = views[fold_mask] @ _flatten_ensemble(fold_ensemble).T
        output_mask |= fold_mask
        output_train_mask = output_mask & train_mask
        if output_train_mask.sum() >= SUFFICIENT_ROWS and has_every_class(output_train_mask):
            break
    score_sample = Sample(scores[:, 0], sample.labels, sample.patients, views=scores)
    return score_sample.take(output_mask), train_mask[output_mask]


def _is_significant_gain(
    initial_matrix: Floats,
    evolved_matrix: Floats,
    validation: ValidationSet,
    patient_count: int,
    config: ProjectionConfig,
) -> bool:
    """Return whether `evolved_matrix` outscores `initial_matrix` on `validation` by more than chance would."""
    if patient_count < MIN_VALIDATION_PATIENTS:
        return False
    fitness_index = config.to_evolution_config().fitness_index
    initial_score = validation.score_matrix(initial_matrix, fitness_index)
    evolved_score = validation.score_matrix(evolved_matrix, fitness_index)
    loss_scale = 1 - initial_score if config.fitness in BOUNDED_FITNESS_NAMES else abs(initial_score)
    min_gain = MIN_GAIN_Z / np.sqrt(patient_count) * max(loss_scale, MIN_LOSS_SCALE)
    return bool(evolved_score - initial_score > min_gain)
