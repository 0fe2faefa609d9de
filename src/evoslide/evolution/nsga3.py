"""NSGA-III's environmental selection (Deb and Jain, 2014) for two minimised objectives.

`points` is (points, 2) throughout. With two objectives, the n Das-Dennis reference directions are
(i, n - 1 - i) / (n - 1), and a *niche* is the index i.
"""

import math

import numpy as np

from evoslide.evolution.jit import draw_index, kernel
from evoslide.utils.arrays import Floats, Ints

# The rows of `normalisation` (4, 2). The extreme point of objective k is in row EXTREME + k.
IDEAL, WORST, EXTREME = 0, 1, 2


def create_normalisation() -> Floats:
    """Create the initial ideal, worst and extreme points, which persist across generations."""
    normalisation = np.full((4, 2), np.inf)
    normalisation[WORST] = -np.inf
    return normalisation


@kernel
def compute_ranks(points: Floats) -> Ints:
    """Return the index of each point's front, 0 being non-dominated. Equal points have the same rank."""
    # Insertion sort by the second objective, then by the first.
    order = np.empty(len(points), np.int64)
    for index in range(len(points)):
        position, sort_key = index, (points[index, 1], points[index, 0])
        while position and (points[order[position - 1], 1], points[order[position - 1], 0]) > sort_key:
            order[position] = order[position - 1]
            position -= 1
        order[position] = index

    ranks = np.empty(len(points), np.int64)
    front_minima = np.full(len(points), np.inf)  # each front's minimum of the first objective so far
    previous = -1
    for position in range(len(order)):
        index = order[position]
        if previous >= 0 and points[previous, 0] == points[index, 0] and points[previous, 1] == points[index, 1]:
            ranks[index] = ranks[previous]
        else:
            rank = 0
            while front_minima[rank] <= points[index, 0]:
                rank += 1
            ranks[index], front_minima[rank] = rank, points[index, 0]
        previous = index
    return ranks


@kernel
def _compute_achievement(x: float, y: float, normalisation: Floats, axis: int) -> float:
    """Return the achievement scalarising function of the point (x, y). The extreme point of `axis` minimises it."""
    x, y = x - normalisation[IDEAL, 0], y - normalisation[IDEAL, 1]
    x = 0.0 if x < 1e-3 else x
    y = 0.0 if y < 1e-3 else y
    return max(x, 1e6 * y) if axis == 0 else max(1e6 * x, y)


@kernel
def update_normalisation(points: Floats, ranks: Ints, normalisation: Floats) -> Floats:
    """Update `normalisation` in place, and return each objective's range from the ideal to the nadir point."""
    population_worst, front_worst = np.full(2, -np.inf), np.full(2, -np.inf)
    for index in range(len(points)):
        for axis in range(2):
            normalisation[IDEAL, axis] = min(normalisation[IDEAL, axis], points[index, axis])
            normalisation[WORST, axis] = max(normalisation[WORST, axis], points[index, axis])
            population_worst[axis] = max(population_worst[axis], points[index, axis])
            if ranks[index] == 0:
                front_worst[axis] = max(front_worst[axis], points[index, axis])

    # The candidates for an extreme point are the previous two (indices -2 and -1) and the first front.
    previous_extremes = (
        (normalisation[EXTREME, 0], normalisation[EXTREME, 1]),
        (normalisation[EXTREME + 1, 0], normalisation[EXTREME + 1, 1]),
    )
    for axis in range(2):
        min_achievement = np.inf
        for index in range(-2, len(points)):
            x, y = previous_extremes[index + 2] if index < 0 else (points[index, 0], points[index, 1])
            if (index < 0 or ranks[index] == 0) and _compute_achievement(x, y, normalisation, axis) < min_achievement:
                min_achievement = _compute_achievement(x, y, normalisation, axis)
                normalisation[EXTREME + axis, 0], normalisation[EXTREME + axis, 1] = x, y

    # The nadir point is where the line through the extreme points meets the axes, unless that line is degenerate.
    x_0 = normalisation[EXTREME, 0] - normalisation[IDEAL, 0]
    y_0 = normalisation[EXTREME, 1] - normalisation[IDEAL, 1]
    x_1 = normalisation[EXTREME + 1, 0] - normalisation[IDEAL, 0]
    y_1 = normalisation[EXTREME + 1, 1] - normalisation[IDEAL, 1]
    determinant = x_0 * y_1 - y_0 * x_1
    intercepts = (determinant / (y_1 - y_0), determinant / (x_0 - x_1))
    ranges = np.empty(2)
    for axis in range(2):
        if intercepts[0] > 1e-6 and intercepts[1] > 1e-6:
            ranges[axis] = min(intercepts[axis], normalisation[WORST, axis] - normalisation[IDEAL, axis])
        else:
            ranges[axis] = front_worst[axis] - normalisation[IDEAL, axis]
        if ranges[axis] <= 1e-6:
            ranges[axis] = max(population_worst[axis] - normalisation[IDEAL, axis], 1e-12)
    return ranges


@kernel
def assign_niches(points: Floats, normalisation: Floats, ranges: Floats, niche_count: int) -> tuple[Ints, Floats]:
    """Return each point's nearest reference direction, and its perpendicular distance from that direction."""
    niches, distances = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    last_niche = niche_count - 1
    for index in range(len(points)):
        x = (points[index, 0] - normalisation[IDEAL, 0]) / ranges[0]
        y = (points[index, 1] - normalisation[IDEAL, 1]) / ranges[1]
        # Only the two directions on either side of the point can be nearest.
        lower_niche = min(int(last_niche * x / (x + y)), last_niche - 1) if x + y > 0 else 0
        for niche in range(lower_niche, lower_niche + 2):
            distance = abs(x * (last_niche - niche) - y * niche) / math.sqrt(niche**2 + (last_niche - niche) ** 2)
            if distance < distances[index]:
                niches[index], distances[index] = niche, distance
    return niches, distances


@kernel
def select_survivors(points: Floats, count: int, normalisation: Floats, rng: np.random.Generator) -> Ints:
    """Return the indices of `count` points: whole fronts while they fit, then points of the least crowded niches."""
    niche_count = max(count, 2)
    ranks = compute_ranks(points)
    ranges = update_normalisation(points, ranks, normalisation)
    niches, distances = assign_niches(points, normalisation, ranges, niche_count)

    # Find the last front that contributes a survivor.
    front_sizes = np.zeros(len(points), np.int64)
    for rank in ranks:
        front_sizes[rank] += 1
    last_rank, remaining_count = 0, count
    while front_sizes[last_rank] < remaining_count:
        remaining_count -= front_sizes[last_rank]
        last_rank += 1

    # Accept the earlier fronts, and shuffle the last front into `candidates`.
    survivors, survivor_count = np.empty(count, np.int64), 0
    niche_sizes = np.zeros(niche_count, np.int64)
    candidates, candidate_count = np.empty(len(points), np.int64), 0
    for index in range(len(points)):
        if ranks[index] < last_rank:
            survivors[survivor_count] = index
            survivor_count += 1
            niche_sizes[niches[index]] += 1
        elif ranks[index] == last_rank:
            position = draw_index(rng, candidate_count + 1)
            candidates[candidate_count] = candidates[position]
            candidates[position] = index
            candidate_count += 1

    # Niching repeatedly adds to a least crowded niche. That equals visiting, in random order, the niches of size 0,
    # then those of size 1, and so on. An empty niche takes its nearest candidate, and any other a random one.
    niche_size = 0
    next_positions = np.full(niche_count, -1)  # each niche's next survivor, as a position in `candidates`
    open_niches = np.empty(niche_count, np.int64)
    while survivor_count < count:
        open_count = 0
        for position in range(candidate_count):
            index = candidates[position]  # -1 once accepted
            if index < 0 or niche_sizes[niches[index]] != niche_size:
                continue
            niche = niches[index]
            if next_positions[niche] < 0:
                next_positions[niche], open_niches[open_count] = position, niche
                open_count += 1
            elif niche_size == 0 and distances[index] < distances[candidates[next_positions[niche]]]:
                next_positions[niche] = position
        while open_count and survivor_count < count:
            drawn = draw_index(rng, open_count)
            niche = open_niches[drawn]
            open_count -= 1
            open_niches[drawn] = open_niches[open_count]
            survivors[survivor_count] = candidates[next_positions[niche]]
            survivor_count += 1
            candidates[next_positions[niche]] = -1
            next_positions[niche] = -1
            niche_sizes[niche] += 1
        niche_size += 1
    return survivors
