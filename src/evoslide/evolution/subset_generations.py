"""The loop of the selection paper's Algorithm 1: NSGA-III over feature subsets, minimising error and size."""

import numpy as np

from evoslide.evolution.jit import draw_index, kernel
from evoslide.evolution.nsga3 import select_survivors
from evoslide.evolution.subset_fitness import SubsetFitness, compute_subset_error
from evoslide.evolution.subset_operators import breed_by_crossover, breed_by_local_move, draw_subset
from evoslide.evolution.subset_population import EVALUATED, LAST_IMPROVEMENT, Population
from evoslide.utils.arrays import Ints

MAX_DRAWS = 8  # with local moves, the attempts to draw a candidate that is not in the cache
DUPLICATE_ERROR = 2.0  # above any real error, so that duplicates are the last to survive


@kernel
def _copy_genes(source: Ints, size: int, target: Ints) -> None:
    for index in range(size):
        target[index] = source[index]


@kernel
def _hash_genes(genes: Ints, size: int) -> np.uint64:
    """Return a 64-bit multiply-xorshift hash of `genes[:size]`."""
    state = np.uint64(size)
    for index in range(size):
        state = (state + np.uint64(genes[index] + 1)) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(32)
        state *= np.uint64(0xD6E8FEB86659FD93)
        state ^= state >> np.uint64(32)
    return state


@kernel
def _select_next_generation(population: Population, row_count: int, rng: np.random.Generator) -> None:
    """Select survivors among the first `row_count` rows, and move surviving offspring over discarded members."""
    genes, sizes, errors, hashes = population.genes, population.sizes, population.errors, population.hashes
    member_count, max_size = len(genes) // 2, genes.shape[1]
    objectives = np.empty((row_count, 2))
    for row in range(row_count):
        objectives[row, 0], objectives[row, 1] = errors[row], sizes[row] / max_size
    survives = np.zeros(row_count, np.int64)
    for row in select_survivors(objectives, member_count, population.normalisation, rng):
        survives[row] = 1
    free_row = 0
    for row in range(member_count, row_count):
        if survives[row]:
            while survives[free_row]:
                free_row += 1
            _copy_genes(genes[row], sizes[row], genes[free_row])
            sizes[free_row], errors[free_row], hashes[free_row] = sizes[row], errors[row], hashes[row]
            free_row += 1


@kernel
def evolve_subsets(
    population: Population,
    fitness: SubsetFitness,
    feature_count: int,
    class_count: int,
    local_moves: bool,
    evaluation_limit: int,
    rng: np.random.Generator,
) -> None:
    """Run generations in place until `population` has counted `evaluation_limit` candidates.

    The first generation evaluates the initial members, and draws a random subset for each one that is empty.
    """
    genes, sizes, errors, hashes = population.genes, population.sizes, population.errors, population.hashes
    cached_hashes, cached_errors, counters = population.cached_hashes, population.cached_errors, population.counters
    member_count, max_size = len(genes) // 2, genes.shape[1]
    cache_mask = np.uint64(len(cached_hashes) - 1)
    child, class_errors = np.empty(feature_count + 1, np.int64), np.empty(class_count)
    while counters[EVALUATED] < evaluation_limit:
        is_initialised = counters[EVALUATED] > 0
        start_row = member_count if is_initialised else 0
        end_row = start_row + min(member_count, evaluation_limit - counters[EVALUATED])
        for row in range(start_row, end_row):
            # Variation, or initialisation in the first generation.
            for _ in range(MAX_DRAWS):
                if is_initialised:
                    first, second = draw_index(rng, member_count), draw_index(rng, member_count)
                    first_parent, second_parent = genes[first, : sizes[first]], genes[second, : sizes[second]]
                    if local_moves:
                        size = breed_by_local_move(child, first_parent, second_parent, feature_count, max_size, rng)
                    else:
                        size = breed_by_crossover(child, first_parent, second_parent, feature_count, max_size, rng)
                elif sizes[row]:
                    size = sizes[row]
                    _copy_genes(genes[row], size, child)
                else:
                    size = draw_subset(child, feature_count, max_size, rng)
                child_hash = _hash_genes(child, size)
                if not local_moves or cached_hashes[child_hash & cache_mask] != child_hash:
                    break

            # Evaluation. A cache hit counts towards the budget too.
            counters[EVALUATED] += 1
            cache_index = child_hash & cache_mask
            if cached_hashes[cache_index] != child_hash:
                cached_hashes[cache_index] = child_hash
                cached_errors[cache_index] = compute_subset_error(fitness, child[:size], class_errors)
            error = cached_errors[cache_index]
            if error < population.best_errors[size]:
                population.best_errors[size] = error
                counters[LAST_IMPROVEMENT] = counters[EVALUATED]
                _copy_genes(child, size, population.best_genes[size])
            if local_moves:
                for earlier_row in range(row):
                    if hashes[earlier_row] == child_hash:
                        error = DUPLICATE_ERROR
            _copy_genes(child, size, genes[row])
            sizes[row], errors[row], hashes[row] = size, error, child_hash

        # Environmental selection.
        if is_initialised:
            _select_next_generation(population, end_row, rng)
