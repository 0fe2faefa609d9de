"""The default fitness of a subset: the overlap of Gaussian classes with a shared covariance.

It is smooth and uses every training row, and its cost does not depend on the number of rows.
"""

import math
from typing import NamedTuple

import numpy as np

from evoslide.evolution.jit import fastmath_kernel
from evoslide.utils.arrays import Floats, Ints


class SeparationFitness(NamedTuple):
    """The class statistics of all features."""

    class_means: Floats  # (features, classes)
    scatter: Floats  # (features, features): within classes, positive definite


@fastmath_kernel
def compute_overlap_error(fitness: SeparationFitness, features: Ints, class_errors: Floats) -> float:
    """Return the mean overlap of all pairs of classes, and write each class's mean to `class_errors` (classes,).

    A pair's overlap is (1 + d^2 / 8)^-2, where d is the Mahalanobis distance between its means on `features`.
    This resembles the Bhattacharyya bound on the error, with a heavier tail: a well-separated pair still gains
    from a larger distance, which protects against the shift at an unseen site.
    """
    size, class_count = len(features), len(class_errors)

    # Compute the Cholesky factor row by row, with its diagonal inverted, and whiten the means by forward substitution.
    factor = np.empty((size, size))
    whitened_means = np.empty((size, class_count))
    for row in range(size):
        for column in range(row + 1):
            remainder = np.float64(fitness.scatter[features[row], features[column]])
            for inner in range(column):
                remainder -= factor[row, inner] * factor[column, inner]
            if column < row:
                factor[row, column] = remainder * factor[column, column]
            else:
                factor[row, column] = 1 / math.sqrt(max(remainder, 1e-12))
        for label in range(class_count):
            remainder = fitness.class_means[features[row], label]
            for inner in range(row):
                remainder -= factor[row, inner] * whitened_means[inner, label]
            whitened_means[row, label] = remainder * factor[row, row]

    for label in range(class_count):
        class_errors[label] = 0
    for label in range(class_count):
        for other_label in range(label):
            squared_distance = 0.0
            for row in range(size):
                squared_distance += (whitened_means[row, label] - whitened_means[row, other_label]) ** 2
            overlap = 1 / (1 + squared_distance / 8) ** 2
            class_errors[label] += overlap / (class_count - 1)
            class_errors[other_label] += overlap / (class_count - 1)
    total_error = 0.0
    for label in range(class_count):
        total_error += class_errors[label]
    return total_error / class_count
