"""Stratified splits that never divide a group, such as a patient or a site."""

import numpy as np

from evoslide.utils.arrays import Ints, Mask, encode_labels


def assign_grouped_folds(labels: Ints, groups: Ints, fold_count: int, rng: np.random.Generator) -> Ints:
    """Assign each group, largest first, to the fold that has the least of the group's classes.

    Args:
        labels: Shape (rows,). The class of each row.
        groups: Shape (rows,). The group of each row.
        fold_count: The number of folds, capped at the number of groups.
        rng: Orders groups of equal size.

    Returns:
        Shape (rows,): fold indices.
    """
    groups = encode_labels(groups)
    counts = _count_classes_by_group(encode_labels(labels), groups)
    group_count, class_count = counts.shape
    group_fractions = counts / counts.sum(axis=0)  # of each class's rows
    order = rng.permutation(group_count)
    order = order[np.argsort(-group_fractions[order].max(axis=1), kind="stable")]
    fold_fractions = np.zeros((min(fold_count, group_count), class_count))
    group_folds = np.empty(group_count, np.int64)
    for group in order:
        # The second term breaks ties in favour of the smallest fold.
        fold = np.argmin(fold_fractions @ group_fractions[group] + 1e-12 * fold_fractions.sum(axis=1))
        group_folds[group] = fold
        fold_fractions[fold] += group_fractions[group]
    return group_folds[groups]


def sample_holdout_mask(labels: Ints, groups: Ints, fraction: float, rng: np.random.Generator) -> Mask:
    """Hold out a random fraction of each class's groups: at least one where possible, and never all.

    Args:
        labels: Shape (rows,). The class of each row.
        groups: Shape (rows,). The group of each row.
        fraction: The approximate fraction of groups to hold out.
        rng: Chooses the groups.

    Returns:
        Shape (rows,): True for a held-out row.
    """
    groups = encode_labels(groups)
    counts = _count_classes_by_group(encode_labels(labels), groups)
    group_count, class_count = counts.shape
    # A group with several classes is stratified by the rarest of them.
    strata = np.where(counts > 0, counts.sum(axis=0), np.inf).argmin(axis=1)
    order = rng.permutation(group_count)
    is_held_out = np.zeros(group_count, bool)
    for label in range(class_count):
        members = order[strata[order] == label]
        if len(members) > 1:
            holdout_count = np.clip(round(fraction * len(members)), 1, len(members) - 1)
            is_held_out[members[:holdout_count]] = True
    # Restore the groups of any class that has no training rows left.
    is_class_missing = counts[~is_held_out].sum(axis=0) == 0
    is_held_out[counts[:, is_class_missing].any(axis=1)] = False
    return is_held_out[groups]


def merge_groups(first: Ints, second: Ints) -> Ints:
    """Return group indices (rows,) that join the rows sharing a group in `first` (rows,) or in `second` (rows,)."""
    from scipy.sparse import coo_array, csgraph

    # In this bipartite graph, each row is an edge between its two groups.
    row_count = len(first)
    first_nodes = encode_labels(first)
    second_nodes = encode_labels(second) + row_count
    graph = coo_array((np.ones(row_count), (first_nodes, second_nodes)), shape=(2 * row_count, 2 * row_count))
    _, components = csgraph.connected_components(graph, directed=False)
    return encode_labels(components[first_nodes])


def _count_classes_by_group(labels: Ints, groups: Ints) -> Ints:
    """Return row counts of shape (groups, classes)."""
    counts = np.zeros((groups.max() + 1, labels.max() + 1), np.int64)
    np.add.at(counts, (groups, labels), 1)
    return counts
