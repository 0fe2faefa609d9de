"""The projection's fitness functions, which measure how well classes separate. Higher is better.

The kernels share the layout that `sort_by_class` returns:

- `points` (dimensions, rows padded to a multiple of LANE_COUNT): float32, sorted by class.
- `class_starts` (classes + 1,): each class's first row, then the number of rows. A class may be empty.
"""

import math

import numpy as np

from evoslide.evolution.config import FITNESS_NAMES
from evoslide.evolution.jit import fastmath_kernel, kernel
from evoslide.evolution.simd import (
    LANE_COUNT,
    add_square_root,
    add_squared_difference,
    broadcast,
    load,
    load_broadcast,
    round_up,
    store,
)
from evoslide.utils.arrays import Floats, Ints

SILHOUETTE = FITNESS_NAMES.index("silhouette")
DAVIES_BOULDIN = FITNESS_NAMES.index("davies-bouldin")
FISHER = FITNESS_NAMES.index("fisher")


def sort_by_class(codes: Floats, labels: Ints) -> tuple[Floats, Ints]:
    """Convert `codes` (rows, dimensions) and their `labels` to `points` and `class_starts`."""
    row_count, dimension_count = codes.shape
    points = np.zeros((dimension_count, round_up(row_count, LANE_COUNT)), np.float32)
    points[:, :row_count] = codes[np.argsort(labels, kind="stable")].T
    return points, np.concatenate([[0], np.cumsum(np.bincount(labels))])


@kernel
def compute_silhouette(points: Floats, class_starts: Ints) -> float:
    """Return the mean silhouette: OKEN's equation 1. As in scikit-learn, a class's only row scores 0."""
    class_count, row_count, stride = len(class_starts) - 1, class_starts[-1], points.shape[1]
    distance_sums = np.empty((class_count, LANE_COUNT), np.float32)
    total, row_label = 0.0, 0
    for block_start in range(0, row_count, LANE_COUNT):
        # Sum the distances from each row of this block to the rows of each class.
        for label in range(class_count):
            distances = broadcast(np.float32(0))
            for other_row in range(class_starts[label], class_starts[label + 1]):
                squared = broadcast(np.float32(0))
                for offset in range(0, points.size, stride):
                    block = load(points, offset + block_start)
                    squared = add_squared_difference(squared, block, load_broadcast(points, offset + other_row))
                distances = add_square_root(distances, squared)
            store(distance_sums, label * LANE_COUNT, distances)

        for lane in range(min(LANE_COUNT, row_count - block_start)):
            while block_start + lane >= class_starts[row_label + 1]:
                row_label += 1
            between = np.inf  # the mean distance to the nearest other class
            for label in range(class_count):
                class_size = class_starts[label + 1] - class_starts[label]
                if label != row_label and class_size > 0:
                    between = min(between, distance_sums[label, lane] / class_size)
            same_class_count = class_starts[row_label + 1] - class_starts[row_label] - 1
            if same_class_count and between < np.inf:
                within = distance_sums[row_label, lane] / same_class_count
                total += (between - within) / max(between, within, 1e-30)
    return total / row_count


@fastmath_kernel
def _compute_squared_distances(points: Floats, class_starts: Ints) -> tuple[Floats, Floats]:
    """Return the squared distances from each class mean to each row (classes, rows) and mean (classes, classes)."""
    class_count = len(class_starts) - 1
    row_distances = np.zeros((class_count, class_starts[-1]), np.float32)
    mean_distances = np.zeros((class_count, class_count))
    means = np.empty(class_count, np.float32)
    for coordinates in points:
        for label in range(class_count):
            total = 0.0
            for value in coordinates[class_starts[label] : class_starts[label + 1]]:
                total += value
            means[label] = total / max(1, class_starts[label + 1] - class_starts[label])
        for label in range(class_count):
            mean = means[label]
            for row in range(class_starts[-1]):
                row_distances[label, row] += (coordinates[row] - mean) ** 2
            for other_label in range(class_count):
                mean_distances[label, other_label] += (means[other_label] - mean) ** 2
    return row_distances, mean_distances


@kernel
def _sum_within_class_squares(row_distances: Floats, class_starts: Ints) -> float:
    """Return the within-class sum of squares, kept above 0."""
    total = 1e-30
    for label in range(len(row_distances)):
        for row in range(class_starts[label], class_starts[label + 1]):
            total += row_distances[label, row]
    return total


@kernel
def _compute_davies_bouldin(row_distances: Floats, mean_distances: Floats, class_starts: Ints) -> float:
    """Return the negated Davies-Bouldin index of the non-empty classes."""
    class_count = len(row_distances)
    radii = np.zeros(class_count)
    for label in range(class_count):
        for row in range(class_starts[label], class_starts[label + 1]):
            radii[label] += math.sqrt(row_distances[label, row]) / (class_starts[label + 1] - class_starts[label])
    total, present_count = 0.0, 0
    for label in range(class_count):
        if class_starts[label + 1] > class_starts[label]:
            max_ratio = 0.0
            for other_label in range(class_count):
                if other_label != label and class_starts[other_label + 1] > class_starts[other_label]:
                    distance = math.sqrt(mean_distances[label, other_label] + 1e-30)
                    max_ratio = max(max_ratio, (radii[label] + radii[other_label]) / distance)
            total += max_ratio
            present_count += 1
    return -total / present_count


@kernel
def _compute_fisher_ratio(row_distances: Floats, mean_distances: Floats, class_starts: Ints) -> float:
    """Return the between-class sum of squares divided by the within-class sum of squares."""
    between = 0.0
    for label in range(len(row_distances)):
        class_size = class_starts[label + 1] - class_starts[label]
        for other_label in range(label):
            pair_count = class_size * (class_starts[other_label + 1] - class_starts[other_label])
            between += pair_count * mean_distances[label, other_label] / class_starts[-1]
    return between / _sum_within_class_squares(row_distances, class_starts)


@kernel
def _compute_margin(row_distances: Floats, class_starts: Ints, dimension_count: int) -> float:
    """Return 1 minus the Brier score of a nearest-mean classifier with the pooled within-class variance.

    A class of n rows has the weight sqrt(n), as in the logistic head.
    """
    class_count = len(row_distances)
    half_precision = class_starts[-1] * dimension_count / (2 * _sum_within_class_squares(row_distances, class_starts))
    priors, odds = np.empty(class_count), np.empty(class_count)
    for label in range(class_count):
        priors[label] = math.sqrt(class_starts[label + 1] - class_starts[label])
    loss = total_weight = 0.0
    for true_label in range(class_count):
        for row in range(class_starts[true_label], class_starts[true_label + 1]):
            min_distance = np.inf
            for label in range(class_count):
                if priors[label]:
                    min_distance = min(min_distance, row_distances[label, row])
            odds_sum = squared_odds_sum = 0.0
            for label in range(class_count):
                exponent = min(0.0, half_precision * (min_distance - row_distances[label, row]))
                odds[label] = priors[label] * math.exp(exponent)
                odds_sum += odds[label]
                squared_odds_sum += odds[label] ** 2
            squared_error = 1 - 2 * odds[true_label] / odds_sum + squared_odds_sum / odds_sum**2
            loss += squared_error / (2 * priors[true_label])
        total_weight += priors[true_label]
    return 1 - loss / total_weight


@kernel
def compute_cluster_fitness(fitness_index: int, points: Floats, class_starts: Ints) -> float:
    """Return the fitness named `FITNESS_NAMES[fitness_index]`."""
    if fitness_index == SILHOUETTE:
        return compute_silhouette(points, class_starts)
    row_distances, mean_distances = _compute_squared_distances(points, class_starts)
    if fitness_index == DAVIES_BOULDIN:
        return _compute_davies_bouldin(row_distances, mean_distances, class_starts)
    if fitness_index == FISHER:
        return _compute_fisher_ratio(row_distances, mean_distances, class_starts)
    return _compute_margin(row_distances, class_starts, len(points))
