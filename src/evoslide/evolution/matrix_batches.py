"""Sampling and projecting the batch of rows that one generation of matrices is scored on."""

from typing import NamedTuple

import numpy as np

from evoslide.evolution.jit import draw_index, fastmath_kernel, kernel
from evoslide.utils.arrays import Floats, Ints


class RowPool(NamedTuple):
    """The rows that batches are drawn from, sorted by label."""

    views: Floats  # (rows, views, features): contiguous float32
    labels: Ints  # (rows,)


def create_row_pool(views: Floats, labels: Ints) -> RowPool:
    """Sort `views` (rows, views, features) and `labels` by label."""
    order = np.argsort(labels, kind="stable")
    return RowPool(np.ascontiguousarray(views[order], np.float32), labels[order].astype(np.int64))


@kernel
def draw_batch(pool: RowPool, batch: Ints, class_starts: Ints, rng: np.random.Generator) -> None:
    """Draw rows without replacement, each in one random view. Knuth's Algorithm S keeps them sorted by label.

    Fill `batch` with indices into the flattened (rows * views) axis, and `class_starts` (classes + 1,) with the
    position at which each class starts in `batch`.
    """
    row_count, view_count = pool.views.shape[0], pool.views.shape[1]
    for label in range(len(class_starts)):
        class_starts[label] = 0
    drawn_count = 0
    for row in range(row_count):
        if rng.random() * (row_count - row) < len(batch) - drawn_count:
            view = draw_index(rng, view_count) if view_count > 1 else 0
            batch[drawn_count] = row * view_count + view
            class_starts[pool.labels[row] + 1] += 1
            drawn_count += 1
    for label in range(1, len(class_starts)):
        class_starts[label] += class_starts[label - 1]


@fastmath_kernel
def project_batch(rows: Floats, batch: Ints, axes: Floats, points: Floats) -> None:
    """Set `points[:, :len(batch)] = axes @ rows[batch].T`, without copying the rows.

    Each pass multiplies three rows (a, b, c) by two axes (u, v), so that six sums stay in registers. At the end of
    the batch or of the axes, a pass repeats the last one.
    """
    last = len(batch) - 1
    for i in range(0, len(batch), 3):
        j, k = min(i + 1, last), min(i + 2, last)
        a, b, c = rows[batch[i]], rows[batch[j]], rows[batch[k]]
        for first_axis in range(0, len(axes), 2):
            second_axis = min(first_axis + 1, len(axes) - 1)
            u, v = axes[first_axis], axes[second_axis]
            au = av = bu = bv = cu = cv = np.float32(0)
            for feature in range(len(u)):
                au, av = au + a[feature] * u[feature], av + a[feature] * v[feature]
                bu, bv = bu + b[feature] * u[feature], bv + b[feature] * v[feature]
                cu, cv = cu + c[feature] * u[feature], cv + c[feature] * v[feature]
            points[first_axis, i], points[first_axis, j], points[first_axis, k] = au, bu, cu
            points[second_axis, i], points[second_axis, j], points[second_axis, k] = av, bv, cv
