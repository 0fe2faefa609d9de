"""The selection paper's fitness: the macro-F1 of 3-NN, with validation rows as queries against training rows.

A class wins the vote if it has two of the three nearest neighbours; otherwise the nearest neighbour's class wins.
The two smallest distances to each class therefore decide the vote, and the inner loop tracks no indices.

That loop ranks references by a *score*, |q|^2 + |r|^2 / 2 - q.r for a centred query q and reference r. It equals
(|q - r|^2 + |q|^2) / 2, and costs one instruction per feature where the distance costs two. A query is searched again
by distance only if its vote depends on scores that are equal within rounding. The earlier row wins a tie.
"""

from typing import Any, NamedTuple

import numpy as np

from evoslide.evolution.jit import kernel
from evoslide.evolution.simd import (
    LANE_COUNT,
    add_product,
    add_squared_difference,
    broadcast,
    is_any_at_most,
    keep_two_smallest,
    load,
    load_broadcast,
    round_up,
    store,
    subtract,
    subtract_product,
)
from evoslide.utils.arrays import Floats, Ints, Mask

UNROLL = 4  # the number of references in one iteration of the distance loop
AMBIGUOUS = -1
# A score and the float32 distance that it replaces err by less than 12 * 2**-24 * (features + 4) of the score in all,
# and a comparison involves two scores.
ROUNDING_MARGIN = 32 * 2.0**-24
MIN_SCORE = np.float32(1e-30)  # added to every score, so that underflow stays within the margin


class KnnFitness(NamedTuple):
    """Queries and references in the kernels' layout. A *slot* is a column of `references`."""

    queries: Floats  # (features, queries padded to a multiple of LANE_COUNT)
    query_labels: Ints  # (queries,)
    references: Floats  # (features, slots padded to a multiple of LANE_COUNT): by class, each a multiple of UNROLL
    means: Floats  # (features,)
    class_starts: Ints  # (classes + 1,): each class's first slot, then the number of slots
    slot_rows: Ints  # (slots,): each slot's row index in the input
    slot_labels: Ints  # (slots,)
    slot_padding: Floats  # for each column of `references`: infinity if it is padding, else 0


def create_knn_fitness(rows: Floats, labels: Ints, validation_mask: Mask) -> KnnFitness:
    """Lay out `rows` (rows, features): those in `validation_mask` as queries, and the others as references."""
    row_count, feature_count = rows.shape
    class_rows = [np.flatnonzero(~validation_mask & (labels == label)) for label in range(labels.max() + 1)]
    slot_counts = np.array([round_up(len(indices), UNROLL) for indices in class_rows])
    class_starts = np.concatenate([[0], np.cumsum(slot_counts)])
    references = np.zeros((feature_count, round_up(class_starts[-1], LANE_COUNT)), np.float32)
    slot_padding = np.full(references.shape[1], np.inf, np.float32)
    slot_rows = np.full(class_starts[-1], row_count)
    for start, indices in zip(class_starts[:-1], class_rows, strict=True):
        references[:, start : start + len(indices)] = rows[indices].T
        slot_rows[start : start + len(indices)] = indices
        slot_padding[start : start + len(indices)] = 0

    query_count = int(validation_mask.sum())
    queries = np.zeros((feature_count, round_up(query_count, LANE_COUNT)), np.float32)
    queries[:, :query_count] = rows[validation_mask].T
    return KnnFitness(
        queries=queries,
        query_labels=labels[validation_mask].astype(np.int64),
        references=references,
        means=rows.mean(axis=0, dtype=np.float32),
        class_starts=class_starts,
        slot_rows=slot_rows,
        slot_labels=np.repeat(np.arange(len(class_rows)), slot_counts),
        slot_padding=slot_padding,
    )


@kernel
def _gather_block(rows: Floats, start: int, means: Floats, features: Ints, norms: Any, block: Floats) -> None:
    """Fill `block` (features + 1, LANE_COUNT) with centred columns of `rows` from `start`, then their squared norms.

    The vector `norms` is added to those.
    """
    for position, feature in enumerate(features):
        values = subtract(load(rows, feature * rows.shape[1] + start), load_broadcast(means, feature))
        store(block, position * LANE_COUNT, values)
        norms = add_product(norms, values, values)
    store(block, len(features) * LANE_COUNT, norms)


@kernel
def _find_two_nearest_per_class(fitness: KnnFitness, query_block: Floats, references: Floats, nearest: Floats) -> None:
    """Fill `nearest` (2 * classes, LANE_COUNT) with each query's two smallest scores in each class.

    `query_block`, and each block of `references`, is a result of `_gather_block`.
    """
    size = len(query_block) - 1
    half, norm_offset = broadcast(np.float32(0.5)), size * LANE_COUNT
    query_norms = load(query_block, norm_offset)
    for label in range(len(fitness.class_starts) - 1):
        first = second = broadcast(np.float32(np.inf))
        for slot in range(fitness.class_starts[label], fitness.class_starts[label + 1], UNROLL):
            start = slot + (slot & -LANE_COUNT) * size
            sum_0 = add_product(query_norms, half, load_broadcast(references, start + norm_offset))
            sum_1 = add_product(query_norms, half, load_broadcast(references, start + norm_offset + 1))
            sum_2 = add_product(query_norms, half, load_broadcast(references, start + norm_offset + 2))
            sum_3 = add_product(query_norms, half, load_broadcast(references, start + norm_offset + 3))
            for position in range(size):
                queries = load(query_block, position * LANE_COUNT)
                offset = start + position * LANE_COUNT
                sum_0 = subtract_product(sum_0, queries, load_broadcast(references, offset))
                sum_1 = subtract_product(sum_1, queries, load_broadcast(references, offset + 1))
                sum_2 = subtract_product(sum_2, queries, load_broadcast(references, offset + 2))
                sum_3 = subtract_product(sum_3, queries, load_broadcast(references, offset + 3))
            first, second = keep_two_smallest(first, second, sum_0)
            first, second = keep_two_smallest(first, second, sum_1)
            first, second = keep_two_smallest(first, second, sum_2)
            first, second = keep_two_smallest(first, second, sum_3)
        store(nearest, 2 * label * LANE_COUNT, first)
        store(nearest, (2 * label + 1) * LANE_COUNT, second)


@kernel
def _predict_from_scores(nearest: Floats, lane: int, margin: float) -> int:
    """Return the predicted class of the query in `lane`, or AMBIGUOUS if rounding or a tie could change it.

    Two scores are in a known order only if they differ by more than the factor `margin`.
    """
    nearest_label = 0  # the class with the nearest reference
    pair_label = 0  # the class whose second reference is nearest: the only one that can have two votes
    for label in range(1, len(nearest) // 2):
        if nearest[2 * label, lane] < nearest[2 * nearest_label, lane]:
            nearest_label = label
        if nearest[2 * label + 1, lane] < nearest[2 * pair_label + 1, lane]:
            pair_label = label
    nearest_score = nearest[2 * nearest_label, lane]
    pair_score = nearest[2 * pair_label + 1, lane]

    closer_than_pair = possibly_closer_than_pair = possibly_nearest = 0  # counts of other classes' references
    for entry in range(len(nearest)):
        score = nearest[entry, lane]
        closer_than_pair += entry // 2 != pair_label and score * margin < pair_score
        possibly_closer_than_pair += entry // 2 != pair_label and score <= pair_score * margin
        possibly_nearest += entry // 2 != nearest_label and score <= nearest_score * margin
    if possibly_closer_than_pair <= 1 and pair_score < np.inf:
        return pair_label
    return nearest_label if closer_than_pair > 1 and possibly_nearest == 0 else AMBIGUOUS


@kernel
def _predict_from_distances(fitness: KnnFitness, features: Ints, query_index: int, distances: Floats) -> int:
    """Return the predicted class of one query, ordering equal distances by row index. `distances` is scratch space."""
    first = second = third = (np.float32(np.inf), -1, -1)  # (distance, row, label)
    for start in range(0, len(fitness.slot_rows), LANE_COUNT):
        total = load(fitness.slot_padding, start)
        for feature in features:
            query = load_broadcast(fitness.queries, feature * fitness.queries.shape[1] + query_index)
            references = load(fitness.references, feature * fitness.references.shape[1] + start)
            total = add_squared_difference(total, query, references)
        if not is_any_at_most(total, third[0]):
            continue
        store(distances, 0, total)
        for lane in range(min(LANE_COUNT, len(fitness.slot_rows) - start)):
            if distances[lane] <= third[0]:
                neighbour = (distances[lane], fitness.slot_rows[start + lane], fitness.slot_labels[start + lane])
                if neighbour < first:
                    first, second, third = neighbour, first, second
                elif neighbour < second:
                    second, third = neighbour, second
                elif neighbour < third:
                    third = neighbour
    if second[2] == third[2] and second[2] >= 0:
        return second[2]
    return max(first[2], 0)


@kernel
def compute_knn_error(fitness: KnnFitness, features: Ints, class_errors: Floats) -> float:
    """Return 1 - macro-F1 on `features`, and write each class's 1 - F1 to `class_errors` (classes,).

    The mean is over the classes that are present among the queries or predicted.
    """
    size, class_count, query_count = len(features), len(class_errors), len(fitness.query_labels)
    references = np.empty((len(fitness.slot_padding) // LANE_COUNT, size + 1, LANE_COUNT), np.float32)
    for block_index in range(len(references)):
        start = block_index * LANE_COUNT
        norms = load(fitness.slot_padding, start)
        _gather_block(fitness.references, start, fitness.means, features, norms, references[block_index])

    margin = 1 + ROUNDING_MARGIN * (size + 4)
    query_block, distances = np.empty((size + 1, LANE_COUNT), np.float32), np.empty(LANE_COUNT, np.float32)
    nearest = np.empty((2 * class_count, LANE_COUNT), np.float32)
    true_positives, f1_denominators = np.zeros(class_count), np.zeros(class_count)
    for block_start in range(0, query_count, LANE_COUNT):
        _gather_block(fitness.queries, block_start, fitness.means, features, broadcast(MIN_SCORE), query_block)
        _find_two_nearest_per_class(fitness, query_block, references, nearest)
        for lane in range(min(LANE_COUNT, query_count - block_start)):
            predicted_label = _predict_from_scores(nearest, lane, margin)
            if predicted_label == AMBIGUOUS:
                predicted_label = _predict_from_distances(fitness, features, block_start + lane, distances)
            true_label = fitness.query_labels[block_start + lane]
            true_positives[true_label] += predicted_label == true_label
            f1_denominators[true_label] += 1
            f1_denominators[predicted_label] += 1

    total_error, scored_count = 0.0, 0
    for label in range(class_count):
        class_errors[label] = 1.0
        if f1_denominators[label]:
            class_errors[label] = 1 - 2 * true_positives[label] / f1_denominators[label]
            total_error += class_errors[label]
            scored_count += 1
    return total_error / scored_count
