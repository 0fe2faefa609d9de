"""The loop of OKEN's Algorithm 1, which evolves a population of projection matrices."""

import numpy as np

from evoslide.evolution.cluster_fitness import compute_cluster_fitness
from evoslide.evolution.config import EvolutionConfig
from evoslide.evolution.jit import draw_index, kernel
from evoslide.evolution.matrix_batches import RowPool, draw_batch, project_batch
from evoslide.evolution.matrix_operators import adapt_step, breed_matrix
from evoslide.evolution.simd import LANE_COUNT
from evoslide.utils.arrays import Floats, Ints


@kernel
def _sort_by_score(order: Ints, scores: Floats) -> None:
    """Sort the member indices in `order` by descending score, with a stable insertion sort."""
    for position in range(1, len(order)):
        while position and scores[order[position]] > scores[order[position - 1]]:
            order[position], order[position - 1] = order[position - 1], order[position]
            position -= 1


@kernel
def evolve_matrices(
    matrices: Floats,
    order: Ints,
    step: float,
    pool: RowPool,
    config: EvolutionConfig,
    history: Floats,
    rng: np.random.Generator,
) -> float:
    """Run one generation for each entry of `history`, write its best fitness there, and return the next `step`.

    `matrices` (members, dimensions, features) is updated in place. So is `order` (members,), which lists the
    parents, best first, and then their children.
    """
    member_count, dimension_count, feature_count = matrices.shape
    parent_count = member_count // 2
    rows, axes = pool.views.reshape(-1, feature_count), matrices.reshape(-1, feature_count)
    batch, class_starts = np.empty(config.batch_size, np.int64), np.empty(pool.labels[-1] + 2, np.int64)
    padded_batch_size = -(-config.batch_size // LANE_COUNT) * LANE_COUNT
    points = np.zeros((member_count * dimension_count, padded_batch_size), np.float32)
    scores = np.empty(member_count)

    for generation in range(len(history)):
        # Step 2, fitness evaluation: score every matrix on the same new batch.
        draw_batch(pool, batch, class_starts, rng)
        project_batch(rows, batch, axes, points)
        for member in range(member_count):
            member_points = points[member * dimension_count : (member + 1) * dimension_count]
            scores[member] = compute_cluster_fitness(config.fitness_index, member_points, class_starts)
        if config.adaptive:
            step = adapt_step(step, scores, order[0], order[parent_count:])

        # Step 3, selection: the better half become the parents.
        _sort_by_score(order, scores)
        history[generation] = scores[order[0]]

        # Steps 4 to 6, crossover, mutation and replacement: children overwrite the other members.
        for child in order[parent_count:]:
            first = draw_index(rng, parent_count)
            second = (first + 1 + draw_index(rng, parent_count - 1)) % parent_count
            breed_matrix(matrices[child], matrices[order[first]], matrices[order[second]], step, config, rng)
    return step
