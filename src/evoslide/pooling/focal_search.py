"""The evolutionary search for the tile scores that a focal pooling starts from.

The loss of a soft maximum has a local minimum at every rare kind of tile, and gradient descent stays in the one that it
starts in. A genome is a mixture of seed directions, with a temperature as its norm.
"""

from dataclasses import dataclass

import numpy as np

from evoslide.pooling.packed_tiles import PackedTiles, Segments
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.workers import raise_if_cancelled

OUTLIER_COUNT = 4  # of each slide, as candidates for the finding
OUTLIER_SEED_COUNT = 3  # the first seeds, which are class differences of outliers
MAX_SEARCH_SLIDES = 200  # on each side of the comparison
SEED_MUTATION = 0.5  # the largest weight of the seed that a mutation adds to a unit vector
TEMPERATURE_MUTATION = 0.3  # the standard deviation of its logarithm


@dataclass(frozen=True)
class FocalSearchConfig:
    tile_seed_count: int = 96
    generations: int = 12
    parent_count: int = 8
    child_count: int = 16


def search_starts(
    packed: PackedTiles, whitened_means: Floats, is_positive: Mask, config: FocalSearchConfig, rng: np.random.Generator
) -> Floats:
    """Return starts (starts, features) for a score of whitened tiles that detects the `is_positive` slides.

    The first is the direction whose log-mean-exp ranks those slides best. With many features and a faint finding, that
    ranking is overfitted, so the second is the average class difference of the outliers.
    """
    seeds = _create_seeds(packed, whitened_means, is_positive, config.tile_seed_count, rng)
    is_sampled = np.zeros(len(is_positive), bool)
    for side in (is_positive, ~is_positive):
        is_sampled[rng.permutation(np.flatnonzero(side))[:MAX_SEARCH_SLIDES]] = True
    segments, tile_mask = packed.segments.take(is_sampled)
    tiles, is_positive = packed.tiles[tile_mask], is_positive[is_sampled]

    directions, temperatures = seeds, np.ones(len(seeds), np.float32)
    fitness = compute_fitness(seeds @ tiles.T, segments, is_positive)
    for _ in range(config.generations):
        raise_if_cancelled()
        survivors = np.argsort(-fitness, kind="stable")[: config.parent_count]
        directions, temperatures, fitness = directions[survivors], temperatures[survivors], fitness[survivors]
        children, child_temperatures = _create_children(directions, temperatures, seeds, config.child_count, rng)
        child_fitness = compute_fitness(children * child_temperatures[:, None] @ tiles.T, segments, is_positive)
        directions = np.concatenate([directions, children])
        temperatures = np.concatenate([temperatures, child_temperatures])
        fitness = np.concatenate([fitness, child_fitness])
    best = directions[fitness.argmax()] * temperatures[fitness.argmax()]
    return np.stack([best, *_normalize(seeds[:OUTLIER_SEED_COUNT].sum(axis=0, keepdims=True))])


def compute_fitness(scores: Floats, segments: Segments, is_positive: Mask) -> Floats:
    """Return the AUROC (candidates,) of each slide's log-mean-exp of `scores` (candidates, tiles)."""
    from scipy.stats import rankdata

    ranks = rankdata(segments.compute_softmax(scores)[1], axis=1)
    return (ranks[:, is_positive].mean(axis=1) - (is_positive.sum() + 1) / 2) / (~is_positive).sum()


def _create_seeds(
    packed: PackedTiles, whitened_means: Floats, is_positive: Mask, tile_seed_count: int, rng: np.random.Generator
) -> Floats:
    """Return unit vectors: the class differences of outliers and of slide means, then single outliers of positives."""
    tiles, segments = packed.tiles, packed.segments
    order = np.lexsort((-np.einsum("ij,ij->i", tiles, tiles), segments.repeat(np.arange(len(is_positive)))))
    ranks = np.minimum(np.arange(OUTLIER_COUNT), segments.sizes[:, None] - 1)
    outliers = tiles[order[segments.starts[:, None] + ranks]]  # (slides, OUTLIER_COUNT, features)
    coreset_means = np.array([slide_tiles.mean(axis=0) for slide_tiles in np.split(tiles, segments.starts[1:])])
    summaries = (outliers[:, 0], outliers.mean(axis=1), coreset_means, whitened_means)
    differences = [rows[is_positive].mean(axis=0) - rows[~is_positive].mean(axis=0) for rows in summaries]
    single_tiles = rng.permutation(outliers[is_positive].reshape(-1, tiles.shape[1]))[:tile_seed_count]
    return _normalize(np.concatenate([differences, single_tiles]))


def _create_children(
    directions: Floats, temperatures: Floats, seeds: Floats, count: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Blend random pairs of parents, add a random seed to each blend, and perturb its temperature."""
    first, second = rng.integers(len(directions), size=(2, count))
    fractions, seed_weights = rng.random((2, count, 1))
    children = fractions * directions[first] + (1 - fractions) * directions[second]
    children += SEED_MUTATION * seed_weights * seeds[rng.integers(len(seeds), size=count)]
    factors = np.exp(TEMPERATURE_MUTATION * rng.standard_normal(count))
    return _normalize(children), (np.sqrt(temperatures[first] * temperatures[second]) * factors).astype(np.float32)


def _normalize(vectors: Floats) -> Floats:
    return (vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)).astype(np.float32)
