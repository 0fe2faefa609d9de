"""The selection paper's KFV baseline, which compares slides by their bags of tile features."""

from collections.abc import Sequence

import numpy as np

from evoslide.utils.arrays import Floats

BLOCK_TILE_COUNT = 2**14  # the approximate number of reference tiles in one matrix product


def bag_distances(queries: Sequence[Floats], references: Sequence[Floats]) -> Floats:
    """Return the distance from each query bag to each reference bag: (queries, references).

    A bag is (tiles, features). The distance is the median, over the query's tiles, of the Euclidean distance to the
    nearest tile of the reference.
    """
    tile_counts = np.array([len(bag) for bag in references])
    block_numbers = np.cumsum(tile_counts) // BLOCK_TILE_COUNT
    distances = np.empty((len(queries), len(references)))
    for block_number in np.unique(block_numbers):
        bag_indices = np.flatnonzero(block_numbers == block_number)
        tiles = np.concatenate([references[index] for index in bag_indices.tolist()])
        squared_norms = (tiles**2).sum(axis=1)
        bag_starts = np.cumsum(tile_counts[bag_indices]) - tile_counts[bag_indices]
        for query_index, query in enumerate(queries):
            # |q - t|² = |t|² - 2 q·t + |q|², and the last term does not affect the minimum over t.
            minima = np.minimum.reduceat(squared_norms - 2 * query @ tiles.T, bag_starts, axis=1)
            squared_distances = minima + (query**2).sum(axis=1)[:, None]
            distances[query_index, bag_indices] = np.median(np.sqrt(squared_distances.clip(0)), axis=0)
    return distances
