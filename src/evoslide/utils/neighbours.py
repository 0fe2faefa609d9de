"""Exact nearest-neighbour search and voting."""

import numpy as np

from evoslide.utils.arrays import Floats, Ints

_MAX_BLOCK_DISTANCES = 4_000_000  # held in memory at once
_NEAREST_VOTE_WEIGHT = 1.001


def find_nearest(queries: Floats, references: Floats, count: int) -> Ints:
    """Find each query's nearest references by Euclidean distance. Ties go to the lower index.

    Args:
        queries: Shape (queries, features).
        references: Shape (references, features).
        count: The number of neighbours, capped at the number of references.

    Returns:
        Shape (queries, count): row indices of `references`, nearest first.
    """
    references = np.asarray(references, np.float64)
    half_squared_norms = np.einsum("ij,ij->i", references, references) / 2
    neighbours = np.empty((len(queries), min(count, len(references))), np.int64)
    block_size = max(1, _MAX_BLOCK_DISTANCES // len(references))
    for start in range(0, len(queries), block_size):
        rows = slice(start, start + block_size)
        # Half the squared distance, less a constant for each query, which does not affect the ranking.
        distances = half_squared_norms - np.asarray(queries[rows], np.float64) @ references.T
        for rank in range(neighbours.shape[1]):
            nearest = distances.argmin(axis=1)
            neighbours[rows, rank] = nearest
            distances[np.arange(len(distances)), nearest] = np.inf
    return neighbours


def compute_vote_fractions(neighbour_labels: Ints, class_count: int) -> Floats:
    """Return each class's fraction (queries, class_count) of the votes in `neighbour_labels` (queries, neighbours).

    The first column, the nearest neighbour, has a slightly higher weight, which breaks ties.
    """
    votes = np.eye(class_count)[neighbour_labels]
    votes[:, 0] *= _NEAREST_VOTE_WEIGHT
    return votes.sum(axis=1) / votes.sum(axis=(1, 2))[:, None]
