"""One run of the matrix search: its budget, validation and early stopping."""

from dataclasses import dataclass

import numpy as np

from evoslide.evolution.cluster_fitness import compute_cluster_fitness, sort_by_class
from evoslide.evolution.config import EvolutionConfig
from evoslide.evolution.matrix_batches import create_row_pool
from evoslide.evolution.matrix_generations import evolve_matrices
from evoslide.progress import ProgressCallback, ignore_progress
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.workers import raise_if_cancelled

VALIDATION_INTERVAL = 25  # generations


@dataclass(frozen=True)
class ValidationSet:
    """Rows that the search is scored on but does not evolve on."""

    rows: Floats  # (rows, features)
    labels: Ints  # (rows,)

    def score_matrix(self, matrix: Floats, fitness_index: int) -> float:
        """Return the fitness of the rows projected by `matrix` (dimensions, features)."""
        points, class_starts = sort_by_class(self.rows @ matrix.T, self.labels)
        return compute_cluster_fitness(fitness_index, points, class_starts)


@dataclass(frozen=True)
class MatrixSearchResult:
    matrix: Floats  # (dimensions, features)
    history: Floats  # (generations run,): each generation's best fitness on its batch


def search_matrices(
    views: Floats,
    labels: Ints,
    initial_matrices: Floats,
    config: EvolutionConfig,
    rng: np.random.Generator,
    *,
    generations: int,
    step: float,
    validation: ValidationSet | None = None,
    patience: int | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> MatrixSearchResult:
    """Evolve `initial_matrices` (members, dimensions, features) on `views` (rows, views, features).

    `step` is the initial standard deviation of a mutation. Without `validation`, return the last generation's best
    matrix. With it, score the first initial matrix and then the best member at every VALIDATION_INTERVAL, return the
    best of those, and stop after `patience` generations without a gain.

    Call `on_progress(count)`; the counts sum to `generations`.
    """
    pool = create_row_pool(views, labels)
    config = config._replace(batch_size=min(config.batch_size, len(labels)))
    matrices = initial_matrices.astype(np.float32)
    order = np.arange(len(matrices))
    history = np.empty(generations)

    def score_matrix(matrix: Floats) -> float:
        return validation.score_matrix(matrix, config.fitness_index) if validation else 0.0

    best_matrix, best_score = matrices[0].copy(), score_matrix(matrices[0])
    generation = best_generation = 0
    while generation < generations and (patience is None or generation - best_generation < patience):
        raise_if_cancelled()
        history_chunk = history[generation : generation + VALIDATION_INTERVAL]
        step = evolve_matrices(matrices, order, step, pool, config, history_chunk, rng)
        generation += len(history_chunk)
        on_progress(len(history_chunk))
        score = score_matrix(matrices[order[0]])
        if validation is None or score > best_score:
            best_matrix, best_score, best_generation = matrices[order[0]].copy(), score, generation
    on_progress(generations - generation)
    return MatrixSearchResult(best_matrix, history[:generation])
