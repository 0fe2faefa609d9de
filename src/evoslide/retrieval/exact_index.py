"""Exact nearest neighbours among many short codes.

One matrix product gives a lower bound of the distance to each block of rows. Only the few blocks that could hold a
neighbour are then measured exactly.
"""

from collections.abc import Callable

import numpy as np

from evoslide.utils.arrays import Floats, Ints, Mask
from evoslide.utils.workers import limit_blas_threads, thread_map

type RowFilter = Callable[[int, Ints], Mask]  # takes a query's index and rows; returns which rows may match

BLOCK_ROWS = 128
MAX_PRODUCTS = 2**17  # computed at once, so that they stay in the core's cache
QUERY_BATCH_SIZE = 256
ROUNDING_MARGIN = 1e-5  # relative to the largest squared norm: more than float32 can lose in a product
PADDING_NORM = 1e37  # keeps padding rows from lowering a block's bound


class ExactIndex:
    """An index of `points` (rows, size). A result holds at most one row of each of `groups` (rows,)."""

    def __init__(self, points: Floats, groups: Ints) -> None:
        self.points, self.groups = points, groups
        row_count, size = points.shape
        self._mean = points[:: 1 + row_count // 1024].mean(axis=0) if row_count else 0
        # Each centred row, then half its squared norm. The product with (-query, 1) orders rows by distance.
        block_count = -(-row_count // BLOCK_ROWS)
        self._augmented = np.zeros((block_count * BLOCK_ROWS, size + 1), np.float32)
        centred = np.subtract(points, self._mean, out=self._augmented[:row_count, :-1])
        half_norms = np.einsum("ij,ij->i", centred, centred) / 2
        self._augmented[:row_count, -1] = half_norms
        self._augmented[row_count:, -1] = PADDING_NORM
        self._max_half_norm = float(half_norms.max(initial=0))

    def search(
        self, queries: Floats, count: int, row_filter: RowFilter | None = None, jobs: int | None = None
    ) -> list[tuple[Ints, Floats]]:
        """Return up to `count` rows and their distances for each of `queries` (queries, size), nearest first."""

        def search_batch(start: int) -> list[tuple[Ints, Floats]]:
            batch_bounds = self._compute_bounds(queries[start : start + QUERY_BATCH_SIZE])
            return [
                self._search_blocks(queries[index], index, bounds, count, row_filter)
                for index, bounds in enumerate(batch_bounds, start)
            ]

        if len(queries) <= QUERY_BATCH_SIZE:
            return search_batch(0)
        with limit_blas_threads():
            batches = thread_map(search_batch, range(0, len(queries), QUERY_BATCH_SIZE), jobs)
        return [result for batch in batches for result in batch]

    def _compute_bounds(self, queries: Floats) -> Floats:
        """Return a lower bound of the squared distance from each query to each block: (queries, blocks)."""
        centred = (queries - self._mean).astype(np.float32)
        augmented_queries = np.vstack([-centred.T, np.ones(len(queries), np.float32)])
        minima = np.empty((len(self._augmented) // BLOCK_ROWS, len(queries)), np.float32)
        step = len(minima) + 1 if len(queries) == 1 else max(1, MAX_PRODUCTS // (BLOCK_ROWS * len(queries)))
        for start in range(0, len(minima), step):
            products = self._augmented[start * BLOCK_ROWS : (start + step) * BLOCK_ROWS] @ augmented_queries
            products.reshape(-1, BLOCK_ROWS, len(queries)).min(axis=1, out=minima[start : start + step])
        norms = (centred**2).sum(axis=1)
        margins = ROUNDING_MARGIN * (norms + 2 * self._max_half_norm)
        return np.ascontiguousarray((2 * minima + (norms - margins)).T)

    def _search_blocks(
        self, query: Floats, query_index: int, bounds: Floats, count: int, row_filter: RowFilter | None
    ) -> tuple[Ints, Floats]:
        """Measure the blocks with the lowest `bounds`, and more of them until `count` rows are certain."""
        block_count = count + 2
        while True:
            is_exhaustive = block_count >= len(bounds)
            blocks = np.arange(len(bounds)) if is_exhaustive else np.argpartition(bounds, block_count)
            rows = (blocks[:block_count, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).ravel()
            rows = rows[rows < len(self.points)]
            differences = self.points.take(rows, axis=0) - query
            squared_distances = np.einsum("ij,ij->i", differences, differences)
            # A row is certain if it is nearer than every block that was not measured.
            is_certain = squared_distances < (np.inf if is_exhaustive else bounds[blocks[block_count]])
            rows, squared_distances = rows[is_certain], squared_distances[is_certain]
            order = np.lexsort((rows, squared_distances))
            if row_filter:
                order = order[row_filter(query_index, rows[order])]
            _, first_of_group = np.unique(self.groups[rows[order]], return_index=True)
            order = order[np.sort(first_of_group)[:count]]
            if is_exhaustive or len(order) == count:
                return rows[order], np.sqrt(squared_distances[order])
            block_count *= 4
