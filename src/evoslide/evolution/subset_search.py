"""One run of the subset search: its budget, early stopping, checkpoints and Pareto front."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evoslide.evolution.config import SubsetSearchConfig
from evoslide.evolution.nsga3 import compute_ranks
from evoslide.evolution.simd import round_up
from evoslide.evolution.subset_fitness import SubsetFitness, compute_subset_error, get_dimensions
from evoslide.evolution.subset_generations import evolve_subsets
from evoslide.evolution.subset_population import (
    EVALUATED,
    LAST_IMPROVEMENT,
    Population,
    create_population,
    load_checkpoint,
    save_checkpoint,
)
from evoslide.progress import ProgressCallback, ignore_progress
from evoslide.utils.arrays import Ints
from evoslide.utils.cache import get_cache_path
from evoslide.utils.workers import raise_if_cancelled

TIME_SLICE_SECONDS = 0.1  # the kernel returns about this often, to report progress and check for cancellation
CHECKPOINT_INTERVAL_SECONDS = 5.0


@dataclass(frozen=True)
class Subset:
    """A feature subset and its fitness.

    The errors are measured on the rows that guided the search, so they do not estimate generalisation.

    Attributes
    ----------
    features : tuple of int
        The feature indices, ascending.
    error : float
        The minimised fitness, from 0 to 1.
    class_errors : tuple of float
        The error of each class, in sorted class order.
    size : int
        The number of features.
    """

    features: tuple[int, ...]
    error: float
    class_errors: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.features)


@dataclass(frozen=True)
class SubsetSearchResult:
    front: list[Subset]  # the final population's distinct non-dominated subsets, smallest first
    best_by_size: dict[int, Subset]  # the best subset evaluated at each size
    evaluation_count: int


class _Verbatim(str):
    """A part of a cache key that is hashed without the quotes that `repr` adds to a string."""

    def __repr__(self) -> str:
        return str(self)


def evaluate_subset(fitness: SubsetFitness, features: Sequence[int] | Ints) -> Subset:
    """Compute the errors of the feature indices in `features`, which may be in any order."""
    _, class_count = get_dimensions(fitness)
    sorted_features = np.sort(np.asarray(features, np.int64))
    class_errors = np.empty(class_count)
    error = compute_subset_error(fitness, sorted_features, class_errors)
    return Subset(tuple(sorted_features.tolist()), error, tuple(class_errors.tolist()))


def find_pareto_front(subsets: Sequence[Subset], label: int | None = None) -> list[Subset]:
    """Return the distinct subsets that are non-dominated in error and size, smallest first.

    With a `label`, that class's error replaces the overall error.
    """
    errors = [subset.error if label is None else subset.class_errors[label] for subset in subsets]
    sizes = [subset.size for subset in subsets]
    ranks = compute_ranks(np.column_stack([errors, sizes]))
    front = {subset for subset, rank in zip(subsets, ranks, strict=True) if rank == 0}
    return sorted(front, key=lambda subset: (subset.size, subset.features))


def search_subsets(
    fitness: SubsetFitness,
    config: SubsetSearchConfig,
    seed: int,
    *,
    initial_subsets: Sequence[Ints] = (),
    checkpoint_directory: Path | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> SubsetSearchResult:
    """Run the selection paper's Algorithm 1 from `initial_subsets`, with random subsets as the other members.

    With a `checkpoint_directory`, save the run periodically and resume one that had the same arguments.
    Call `on_progress(count)`; the counts sum to `config.evaluations`.
    """
    feature_count, class_count = get_dimensions(fitness)
    member_count = min(config.population, config.evaluations)
    population = create_population(member_count, min(config.max_size, feature_count), config.evaluations)
    for row, features in enumerate(initial_subsets[:member_count]):
        population.genes[row, : len(features)] = np.sort(features)
        population.sizes[row] = len(features)
    rng = np.random.default_rng(seed)
    checkpoint = None
    if checkpoint_directory:
        cache_key = [*fitness, _Verbatim(config.to_cache_key()), seed, *initial_subsets]
        checkpoint = get_cache_path(checkpoint_directory, cache_key)
        population = load_checkpoint(checkpoint, rng) or population

    reported_count, generations_per_slice = 0, 1
    start_time = last_save_time = time.monotonic()
    while population.counters[EVALUATED] < (limit := _compute_evaluation_limit(population, config, member_count)):
        raise_if_cancelled()
        slice_limit = min(limit, int(population.counters[EVALUATED]) + generations_per_slice * member_count)
        slice_start_time = time.monotonic()
        evolve_subsets(population, fitness, feature_count, class_count, config.local_moves, slice_limit, rng)
        now = time.monotonic()
        if now - slice_start_time < TIME_SLICE_SECONDS:
            generations_per_slice = min(2 * generations_per_slice, config.evaluations)
        on_progress(slice_limit - reported_count)
        reported_count = slice_limit
        if checkpoint and now - last_save_time >= CHECKPOINT_INTERVAL_SECONDS:
            save_checkpoint(checkpoint, population, rng)
            last_save_time = now

    is_worth_saving = time.monotonic() - start_time >= CHECKPOINT_INTERVAL_SECONDS / 10  # else rerunning is cheap
    if checkpoint and reported_count and is_worth_saving:
        save_checkpoint(checkpoint, population, rng)
    on_progress(config.evaluations - reported_count)
    return _collect_result(population, fitness, member_count)


def _compute_evaluation_limit(population: Population, config: SubsetSearchConfig, member_count: int) -> int:
    """Return the number of candidates at which the run ends unless it improves.

    Early stopping is rounded up to a whole generation, so that the time slices cannot affect the result.
    """
    if config.patience is None:
        return config.evaluations
    early_stop = int(population.counters[LAST_IMPROVEMENT]) + config.patience
    return min(config.evaluations, round_up(early_stop, member_count))


def _collect_result(population: Population, fitness: SubsetFitness, member_count: int) -> SubsetSearchResult:
    members = {tuple(population.genes[row, : population.sizes[row]]) for row in range(member_count)}
    evaluated_sizes = np.flatnonzero(np.isfinite(population.best_errors)).tolist()
    return SubsetSearchResult(
        front=find_pareto_front([evaluate_subset(fitness, features) for features in members]),
        best_by_size={size: evaluate_subset(fitness, population.best_genes[size, :size]) for size in evaluated_sizes},
        evaluation_count=int(population.counters[EVALUATED]),
    )
