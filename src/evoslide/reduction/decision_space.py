"""The fine stage's feature pool, and the subsets of it among which the final choice is made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evoslide.evolution.subset_search import Subset, SubsetSearchResult, evaluate_subset
from evoslide.reduction.subset_criteria import Criterion
from evoslide.utils.arrays import Ints


class FeaturePool:
    """The most frequent features and their fitness, which identifies a feature by its index in the pool.

    `top_subsets` lists the first 1, 2, ..., `max_size` of `ranked_features`, as pool indices.
    """

    def __init__(self, ranked_features: Ints, max_size: int, criterion: Criterion) -> None:
        self.features = np.sort(ranked_features)
        self.fitness = criterion.create_fine_fitness(self.features)
        sizes = range(1, min(max_size, len(self.features)) + 1)
        self.top_subsets = [self.to_pool_indices(ranked_features[:size]) for size in sizes]

    def to_pool_indices(self, features: Sequence[int] | Ints) -> Ints:
        """Convert feature indices of the input to pool indices."""
        return np.searchsorted(self.features, features)

    def to_input_subset(self, subset: Subset) -> Subset:
        """Convert a subset of pool indices to feature indices of the input."""
        return replace(subset, features=tuple(self.features[list(subset.features)].tolist()))


@dataclass(frozen=True)
class DecisionSpace:
    """Subsets of the input's features, all scored by the fine stage's fitness."""

    front: list[Subset]  # the fine run's Pareto front
    best_by_size: dict[int, Subset]  # one subset of every size up to the limit
    subsets: list[Subset]  # both of those, each pool feature alone, and the coarse fronts' subsets within the pool


def build_decision_space(
    pool: FeaturePool, fine_run: SubsetSearchResult, coarse_fronts: Sequence[Sequence[Subset]]
) -> DecisionSpace:
    """Collect the candidates of both stages. A size that `fine_run` never evaluated gets the most frequent features."""
    front = [pool.to_input_subset(subset) for subset in fine_run.front]

    best_by_size = {}
    for size, top_subset in enumerate(pool.top_subsets, start=1):
        best_subset = fine_run.best_by_size.get(size) or evaluate_subset(pool.fitness, top_subset)
        best_by_size[size] = pool.to_input_subset(best_subset)

    subsets = [*front, *best_by_size.values()]
    single_features = {(feature,) for feature in pool.features.tolist()}
    coarse_features = {subset.features for coarse_front in coarse_fronts for subset in coarse_front}
    for features in sorted(single_features | coarse_features):
        if np.isin(features, pool.features).all():
            subset = evaluate_subset(pool.fitness, pool.to_pool_indices(features))
            subsets.append(pool.to_input_subset(subset))
    return DecisionSpace(front, best_by_size, subsets)
