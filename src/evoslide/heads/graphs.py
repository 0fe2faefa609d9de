"""OKEN's tile graph, in which each tile is connected to its nearest neighbour."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from evoslide.utils.arrays import Floats


def compute_normalised_adjacency(coords: Floats) -> sparse.coo_array:
    """Return D^-1/2 (A + I) D^-1/2 for the undirected nearest-neighbour graph A of `coords` (tiles, 2).

    The result (tiles, tiles) is symmetric, and its entries are sorted by row and then by column.
    """
    tile_count = len(coords)
    tile_indices = np.arange(tile_count)
    _, nearest = KDTree(coords).query(coords, min(2, tile_count))
    nearest = nearest.reshape(tile_count, -1)
    # A tile is its own first match, unless another tile has the same coordinates.
    neighbours = np.where(nearest[:, 0] == tile_indices, nearest[:, -1], nearest[:, 0])

    sources = np.concatenate([tile_indices, neighbours, tile_indices])
    destinations = np.concatenate([neighbours, tile_indices, tile_indices])
    rows, columns = np.divmod(np.unique(sources * tile_count + destinations), tile_count)
    inverse_sqrt_degrees = np.bincount(rows) ** -0.5
    weights = inverse_sqrt_degrees[rows] * inverse_sqrt_degrees[columns]
    return sparse.coo_array((weights, (rows, columns)), shape=(tile_count, tile_count))
