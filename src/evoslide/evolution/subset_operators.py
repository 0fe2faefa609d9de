"""Initialisation, crossover, mutation and repair of feature subsets.

A subset is stored in `genes[:size]` as ascending feature indices, not as the paper's bit mask, so an operator's
cost depends on the subset's size and not on `feature_count`. Each operator writes to `genes` and returns the new size.
"""

import math

import numpy as np

from evoslide.evolution.jit import draw_index, kernel
from evoslide.utils.arrays import Ints

# A local move draws a uniform number: below the first threshold it drops, below the second it swaps, else it adds.
DROP_THRESHOLD = 0.15
SWAP_THRESHOLD = 0.6
INHERIT_PROBABILITY = 0.25  # that a local move takes its new feature from the second parent


@kernel
def toggle_feature(genes: Ints, size: int, feature: int) -> int:
    """Remove `feature` if it is present, and insert it otherwise."""
    position = 0
    while position < size and genes[position] < feature:
        position += 1
    if position < size and genes[position] == feature:
        for index in range(position, size - 1):
            genes[index] = genes[index + 1]
        return size - 1
    for index in range(size, position, -1):
        genes[index] = genes[index - 1]
    genes[position] = feature
    return size + 1


@kernel
def add_random_feature(genes: Ints, size: int, feature_count: int, rng: np.random.Generator) -> int:
    """Insert a feature drawn uniformly from those that are absent."""
    feature = draw_index(rng, feature_count - size)
    for index in range(size):
        feature += genes[index] <= feature
    return toggle_feature(genes, size, feature)


@kernel
def drop_random_feature(genes: Ints, size: int, rng: np.random.Generator) -> int:
    """Remove a feature drawn uniformly from those that are present."""
    return toggle_feature(genes, size, genes[draw_index(rng, size)])


@kernel
def draw_subset(genes: Ints, feature_count: int, max_size: int, rng: np.random.Generator) -> int:
    """Draw a size uniformly from 1 to `max_size`, then that many features: the paper's constrained initialisation."""
    size = 1 + draw_index(rng, max_size)
    for current_size in range(size):
        add_random_feature(genes, current_size, feature_count, rng)
    return size


@kernel
def cross_over(genes: Ints, first_parent: Ints, second_parent: Ints, cut: int) -> int:
    """Join the features of `first_parent` below `cut` to those of `second_parent` from `cut` on."""
    size = 0
    for feature in first_parent:
        if feature < cut:
            genes[size] = feature
            size += 1
    for feature in second_parent:
        if feature >= cut:
            genes[size] = feature
            size += 1
    return size


@kernel
def flip_bits(genes: Ints, size: int, feature_count: int, rng: np.random.Generator) -> int:
    """Toggle each feature with probability 1 / `feature_count`, by drawing the geometric gaps between flips."""
    log_keep_probability = math.log1p(-1 / feature_count)
    feature = int(math.log1p(-rng.random()) / log_keep_probability)
    while feature < feature_count:
        size = toggle_feature(genes, size, feature)
        feature += 1 + int(math.log1p(-rng.random()) / log_keep_probability)
    return size


@kernel
def repair_subset(genes: Ints, size: int, feature_count: int, max_size: int, rng: np.random.Generator) -> int:
    """Add a feature to an empty subset, and reduce an oversized one to a random size from 1 to `max_size`."""
    if size == 0:
        return add_random_feature(genes, size, feature_count, rng)
    if size > max_size:
        target_size = 1 + draw_index(rng, max_size)
        while size > target_size:
            size = drop_random_feature(genes, size, rng)
    return size


@kernel
def breed_by_crossover(
    genes: Ints, first_parent: Ints, second_parent: Ints, feature_count: int, max_size: int, rng: np.random.Generator
) -> int:
    """Create a child with the paper's operators: one-point crossover, bit-flip mutation and repair."""
    size = cross_over(genes, first_parent, second_parent, 1 + draw_index(rng, feature_count - 1))
    size = flip_bits(genes, size, feature_count, rng)
    return repair_subset(genes, size, feature_count, max_size, rng)


@kernel
def breed_by_local_move(
    genes: Ints, first_parent: Ints, second_parent: Ints, feature_count: int, max_size: int, rng: np.random.Generator
) -> int:
    """Create a child by dropping, swapping or adding one feature of `first_parent`.

    Bit flips would almost always add a feature, because most bits are 0.
    """
    size = cross_over(genes, first_parent, second_parent, feature_count)  # this cut copies `first_parent`
    move = rng.random()
    if move < DROP_THRESHOLD and size > 1:
        return drop_random_feature(genes, size, rng)
    if move < SWAP_THRESHOLD or size == max_size:
        size = drop_random_feature(genes, size, rng)
    if rng.random() < INHERIT_PROBABILITY:
        inherited = second_parent[draw_index(rng, len(second_parent))]
        if toggle_feature(genes, size, inherited) > size:
            return size + 1
        toggle_feature(genes, size - 1, inherited)  # it was already present, so restore it
    return add_random_feature(genes, size, feature_count, rng)
