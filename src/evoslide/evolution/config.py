"""Names and settings of the searches. This module imports neither NumPy nor Numba."""

from dataclasses import dataclass
from typing import NamedTuple

# The projection's fitness functions. Kernels identify each one by its index here.
FITNESS_NAMES = ("silhouette", "davies-bouldin", "fisher", "margin")


@dataclass(frozen=True)
class SubsetSearchConfig:
    """The settings of one NSGA-III run over feature subsets."""

    max_size: int  # the maximum number of features in a subset
    evaluations: int  # the maximum number of candidates, cached ones included
    population: int = 50
    patience: int | None = None  # stop after this many candidates that improve no size; None never stops early
    local_moves: bool = False  # add, drop or swap a feature and reject duplicates; False uses the paper's operators

    def to_cache_key(self) -> str:
        """Serialise the settings for a checkpoint's file name. Changing the format invalidates checkpoints."""
        return (
            f"Search(cap={self.max_size}, evaluations={self.evaluations}, population={self.population}, "
            f"patience={self.patience}, local_moves={self.local_moves})"
        )


class EvolutionConfig(NamedTuple):
    """The settings of the matrix search's kernel, which cannot take a dataclass."""

    fitness_index: int  # an index into FITNESS_NAMES
    batch_size: int
    crossover: float  # a child's probability of crossover
    mutation: float  # a child's probability of mutation
    adaptive: bool  # normalise matrices, align the parents' signs, and tune the step by the one-fifth success rule
