"""Agreement between the subsets of repeated selections."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np


@dataclass(frozen=True)
class Stability:
    """Indices of agreement between feature subsets.

    Attributes
    ----------
    jaccard : float
        The mean Jaccard index of all pairs of subsets.
    chance : float
        The expected value of `jaccard` for random subsets of the same sizes.
    nogueira : float
        The index of Nogueira, Sechidis and Brown (2018): 0 by chance, and 1 for identical subsets.
    """

    jaccard: float
    chance: float
    nogueira: float

    def to_json(self) -> dict[str, float]:
        """Serialise the indices under their keys in metrics.json."""
        return {"jaccard": self.jaccard, "chance": self.chance, "nogueira": self.nogueira}


@cache
def compute_expected_jaccard(first_size: int, second_size: int, feature_count: int) -> float:
    """Return the expected Jaccard index of two uniformly random subsets of the given sizes."""
    from scipy.stats import hypergeom

    intersection_sizes = np.arange(min(first_size, second_size) + 1)
    probabilities = hypergeom.pmf(intersection_sizes, feature_count, first_size, second_size)
    union_sizes = first_size + second_size - intersection_sizes
    return float(probabilities @ (intersection_sizes / union_sizes))


def _compute_nogueira_index(subsets: Sequence[Collection[int]], feature_count: int) -> float:
    subset_count = len(subsets)
    occurrences = [feature for subset in subsets for feature in subset]
    frequencies = np.bincount(occurrences, minlength=feature_count) / subset_count
    variance = subset_count / (subset_count - 1) * np.mean(frequencies * (1 - frequencies))
    chance_variance = frequencies.mean() * (1 - frequencies.mean())
    return float(1 - variance / chance_variance) if chance_variance else 1.0


def compute_stability(subsets: Sequence[Collection[int]], feature_count: int) -> Stability | None:
    """Measure the agreement of `subsets` of feature indices. Return None if there are fewer than two."""
    pairs = list(combinations([set(subset) for subset in subsets], 2))
    if not pairs:
        return None
    jaccard = np.mean([len(first & second) / len(first | second) for first, second in pairs])
    chance = np.mean([compute_expected_jaccard(len(first), len(second), feature_count) for first, second in pairs])
    return Stability(float(jaccard), float(chance), _compute_nogueira_index(subsets, feature_count))
