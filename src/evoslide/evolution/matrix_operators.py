"""Crossover and mutation of projection matrices, and the adaptation of the mutation step."""

import math

import numpy as np

from evoslide.evolution.config import EvolutionConfig
from evoslide.evolution.jit import fastmath_kernel, kernel
from evoslide.utils.arrays import Floats, Ints

TARGET_SUCCESS_RATE = 0.2
STEP_LEARNING_RATE = 0.3
MIN_STEP = 1e-5
MAX_STEP = 0.3


@fastmath_kernel
def _compute_dot_product(left: Floats, right: Floats) -> float:
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@kernel
def breed_matrix(
    child: Floats,
    first_parent: Floats,
    second_parent: Floats,
    step: float,
    config: EvolutionConfig,
    rng: np.random.Generator,
) -> None:
    """Overwrite `child` (dimensions, features): steps 4 and 5 of OKEN's Algorithm 1.

    Crossover averages the parents; without it, the child copies `first_parent`. Mutation adds Gaussian noise
    with the standard deviation `step`. With `config.adaptive`, the child is then scaled to unit Frobenius norm.
    """
    dimension_count, feature_count = child.shape
    if rng.random() >= config.crossover:
        second_parent = first_parent
    is_mutated = rng.random() < config.mutation
    squared_norm = 0.0
    for axis in range(dimension_count):
        # An axis and its negation separate classes equally well, but their average is 0.
        is_opposed = config.adaptive and _compute_dot_product(first_parent[axis], second_parent[axis]) < 0
        sign = np.float32(-1 if is_opposed else 1)
        for feature in range(feature_count):
            child[axis, feature] = (first_parent[axis, feature] + sign * second_parent[axis, feature]) * np.float32(0.5)
        if is_mutated:
            for feature in range(feature_count):
                child[axis, feature] += step * rng.standard_normal()
        if config.adaptive:
            squared_norm += _compute_dot_product(child[axis], child[axis])
    if squared_norm:
        for axis in range(dimension_count):
            for feature in range(feature_count):
                child[axis, feature] /= math.sqrt(squared_norm)


@kernel
def adapt_step(step: float, scores: Floats, best_parent: int, children: Ints) -> float:
    """Return the next mutation step by the one-fifth success rule. A child succeeds if it outscores `best_parent`."""
    success_count = 0
    for child in children:
        success_count += scores[child] > scores[best_parent]
    factor = math.exp(STEP_LEARNING_RATE * (success_count / len(children) - TARGET_SUCCESS_RATE))
    return min(max(step * factor, MIN_STEP), MAX_STEP)
