"""Choosing subsets of a slide's tiles: random samples, the most cellular, and exemplars."""

from typing import Any

import numpy as np

from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.seeds import create_rng

CELLULAR_RATIO = 5  # the cellular filter keeps one tile in this many
EXEMPLAR_COUNT = 6
MAX_EXEMPLAR_CANDIDATES = 128


def sample_indices(tile_count: int, sample_size: int) -> Ints:
    """Return the sorted indices of at most `sample_size` of `tile_count` tiles. The sample is deterministic."""
    return np.sort(create_rng(0, "tiles", tile_count).permutation(tile_count)[:sample_size])


def count_cellular_tiles(tile_count: int) -> int:
    """Return how many of `tile_count` tiles the cellular filter keeps."""
    return -(-tile_count // CELLULAR_RATIO)


def select_most_cellular(cellularities: Floats) -> Ints:
    """Return the sorted indices of the tiles that the cellular filter keeps."""
    ranking = np.argsort(-cellularities, kind="stable")
    return np.sort(ranking[: count_cellular_tiles(len(cellularities))])


def select_exemplars(features: Any) -> Ints:
    """Return the indices of a few representative tiles: greedy medoids of a sample of `features` (tiles, features)."""
    step = 1 + len(features) // MAX_EXEMPLAR_CANDIDATES
    sample = np.asarray(features[::step], np.float64)
    squared_norms = (sample**2).sum(axis=1)
    products = np.einsum("ij,kj->ik", sample, sample)
    distances = np.sqrt(np.abs(squared_norms[:, None] + squared_norms - 2 * products))

    medoids = []
    distance_to_medoids = np.full(len(sample), np.inf)
    for _ in range(min(EXEMPLAR_COUNT, len(sample))):
        medoid = np.minimum(distances, distance_to_medoids).sum(axis=1).argmin()
        medoids.append(medoid)
        distance_to_medoids = np.minimum(distance_to_medoids, distances[medoid])
    return np.unique(medoids) * step
