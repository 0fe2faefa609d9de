"""Finding points that differ from a reference point only by numerical error, in near-linear time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.utils.arrays import Floats, Ints, Mask

# Tolerances, relative to a point's norm.
MIN_TOLERANCE = 1e-5  # float32 arithmetic
FLOAT16_TOLERANCE = 2**-11  # the largest error of a float16 round trip
ROUNDING_TOLERANCE = 2**-8  # the largest error of a bfloat16 round trip
MAX_TOLERANCE = 0.08

# Relative to the cohort's standard deviation. Inference in bfloat16 gives errors of 0.027.
DISTINCT_DISTANCE = 0.07  # at which two points are distinct slides, such as serial sections
DISTINCT_Z = 3.7  # standard errors of a measured distance by which the tolerance lies below `DISTINCT_DISTANCE`

MAX_CHANCE_MATCHES = 1e-3  # expected in a cohort; within `FLOAT16_TOLERANCE`, for each point
MAX_NEIGHBOUR_FRACTION = 0.2  # of the distance to the neighbour of rank `NEIGHBOUR_RANK`
NEIGHBOUR_RANK, MIN_EXTRAPOLATED_RANK = 8, 3
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE, PROBE_COUNT = 4, 2048, 128
KEY_SIZE = 8  # leading coordinates, whose distance is a lower bound that selects candidates
MAX_CANDIDATES = 16  # of each query, from the tree
MAX_SCANNED_QUERIES, MAX_SCANNED_PAIRS = 16, 2**24  # beyond both, a tree is faster than a scan
BLOCK_SIZE = 2**16

type PairFilter = Callable[[Ints, Ints], Mask]  # takes query indices and reference rows


@dataclass(frozen=True)
class PointSet:
    """The points `values[i] * scales[i]`. A point whose scale is NaN matches nothing."""

    values: NDArray[Any]  # (points, size)
    scales: Floats  # (points,)

    @cached_property
    def valid_rows(self) -> Ints:
        return np.flatnonzero(np.isfinite(self.scales))

    def get_points(self, rows: Ints, size: int | None = None) -> Floats:
        """Return the first `size` coordinates of `rows`, in float64."""
        return np.asarray(self.values[rows, :size] * self.scales[rows, None].astype(np.float64))

    def sample_points(self) -> Floats:
        return self.get_points(self.valid_rows[:: 1 + len(self.valid_rows) // MAX_SAMPLE_SIZE])


class DuplicateSearch:
    """Compares `queries` with `references`, under a tolerance that is estimated from the references."""

    def __init__(self, queries: PointSet, references: PointSet) -> None:
        self.queries, self.references = queries, references

    @cached_property
    def _tolerances(self) -> tuple[float, float]:
        sample = self.references.sample_points()
        if len(sample) < MIN_SAMPLE_SIZE:
            sample = np.concatenate([sample, self.queries.sample_points()])
        return estimate_tolerances(sample, max(len(sample), len(self.references.valid_rows)))

    def compare_pairs(self, query_indices: Ints, rows: Ints, is_strict: Mask | bool = False) -> Mask:
        """Return which pairs are duplicates. Pairs of `is_strict` may differ only by rounding."""
        if not (len(self.queries.valid_rows) and len(self.references.valid_rows)):
            return np.zeros(len(rows), bool)
        points = self.queries.get_points(query_indices)
        norms = np.linalg.norm(points, axis=1)
        tolerances = np.clip(np.where(is_strict, *self._tolerances), MIN_TOLERANCE * norms, MAX_TOLERANCE * norms)
        return np.asarray(np.linalg.norm(points - self.references.get_points(rows), axis=1) <= tolerances)

    def find_pairs(self, is_strict: PairFilter) -> Iterator[tuple[Ints, Ints]]:
        """Yield the query indices and reference rows of duplicates, in batches."""
        query_count, reference_count = len(self.queries.valid_rows), len(self.references.valid_rows)
        if not query_count or not reference_count:
            return
        is_small = query_count <= MAX_SCANNED_QUERIES or query_count * reference_count <= MAX_SCANNED_PAIRS
        for query_indices, rows in self._scan_candidates() if is_small else self._search_tree():
            is_match = self.compare_pairs(query_indices, rows, is_strict(query_indices, rows))
            yield query_indices[is_match], rows[is_match]

    def _get_radius(self, query_indices: Ints) -> float:
        max_norm = np.linalg.norm(self.queries.get_points(query_indices), axis=1).max()
        return max(self._tolerances[1], MIN_TOLERANCE * float(max_norm))

    def _scan_candidates(self) -> Iterator[tuple[Ints, Ints]]:
        query_indices = self.queries.valid_rows
        keys, radius = self.queries.get_points(query_indices, KEY_SIZE), self._get_radius(query_indices)
        first_coordinates = self.references.values[:, 0] * self.references.scales
        near_rows = np.flatnonzero(np.abs(first_coordinates - keys[:, 0].mean()) <= 2 * radius + np.ptp(keys[:, 0]))
        squared_norms, step = (keys**2).sum(axis=1)[:, None], 1 + BLOCK_SIZE // len(keys)
        for start in range(0, len(near_rows), step):
            rows = near_rows[start : start + step]
            block = self.references.get_points(rows, KEY_SIZE)
            squared_distances = squared_norms + np.einsum("ij,ij->i", block, block) - 2 * keys @ block.T
            query_positions, row_positions = np.nonzero(squared_distances <= radius**2)
            yield query_indices[query_positions], rows[row_positions]

    def _search_tree(self) -> Iterator[tuple[Ints, Ints]]:
        from scipy.spatial import KDTree

        rows = self.references.valid_rows
        tree = KDTree(self.references.get_points(rows, KEY_SIZE), leafsize=32, balanced_tree=False)
        for start in range(0, len(self.queries.valid_rows), BLOCK_SIZE):
            query_indices = self.queries.valid_rows[start : start + BLOCK_SIZE]
            keys, radius = self.queries.get_points(query_indices, KEY_SIZE), self._get_radius(query_indices)
            distances, positions = tree.query(keys, MAX_CANDIDATES, distance_upper_bound=radius)
            is_found = np.isfinite(distances)
            yield query_indices[np.nonzero(is_found)[0]], rows[positions[is_found]]


def estimate_tolerances(sample: Floats, point_count: int) -> tuple[float, float]:
    """Return the largest distance between duplicates that were rounded, and between any duplicates.

    Both are reduced where distinct points could be as close by chance, as in a large table of few features.

    Args:
        sample: Shape (points, size), from a cohort of `point_count` points.
        point_count: The size of the whole cohort.
    """
    norm = float(np.median(np.linalg.norm(sample, axis=1)))
    if len(sample) < MIN_SAMPLE_SIZE:
        return FLOAT16_TOLERANCE * norm, FLOAT16_TOLERANCE * norm
    centred = sample - sample.mean(axis=0)
    squared_norms, probes = (centred**2).sum(axis=1), slice(None, None, 1 + len(sample) // PROBE_COUNT)
    squared_distances = squared_norms[probes, None] + squared_norms - 2 * centred[probes] @ centred.T
    distance_by_rank = np.median(np.sqrt(np.sort(squared_distances).clip(0)), axis=0)
    rank = min(NEIGHBOUR_RANK, len(sample) // 2)
    neighbour_distance = float(distance_by_rank[rank])

    limit = MAX_NEIGHBOUR_FRACTION * neighbour_distance
    ranks = min(NEIGHBOUR_RANK, len(sample) // 6) * np.array([1, 2, 4])
    if ranks[0] >= MIN_EXTRAPOLATED_RANK and (distance := distance_by_rank[ranks[0]]):
        # The number of neighbours grows as distance ** dimension. Extrapolate that down to `MAX_CHANCE_MATCHES`.
        # Of two estimates, one may span the gap between clusters.
        inverse_dimension = np.diff(np.log2(distance_by_rank[ranks])).min()
        point_limit = distance * (MAX_CHANCE_MATCHES * len(sample) / (ranks[0] * point_count)) ** inverse_dimension
        cohort_limit = point_limit / point_count**inverse_dimension
        limit = min(limit, max(cohort_limit, min(point_limit, FLOAT16_TOLERANCE * norm)))

    # A distance in few dimensions is noisy. This is the Wilson-Hilferty quantile of the chi distribution.
    variance = 2 / (9 * max(1, int(sample.any(axis=0).sum())))
    noise_margin = max(0, 1 - variance - DISTINCT_Z * variance**0.5) ** 1.5
    std = min(float(squared_norms.mean()) ** 0.5, 2 * neighbour_distance)  # distant clusters must not inflate it
    rounding = ROUNDING_TOLERANCE * norm
    return min(limit, rounding), min(limit, max(rounding, DISTINCT_DISTANCE * noise_margin * std))
