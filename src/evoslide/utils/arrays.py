"""Array type aliases, and small array operations that several packages share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Strings = NDArray[np.str_]
type Pixels = NDArray[np.uint8]
type ArrayDict = dict[str, NDArray[Any]]


def encode_labels(values: Any) -> Ints:
    """Replace each of `values` (rows,) with its index among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]


def compute_group_means(rows: Floats, groups: Ints) -> Floats:
    """Average the rows of each group.

    Args:
        rows: Shape (rows, features).
        groups: Shape (rows,). Group indices, from 0 with no gaps.

    Returns:
        Shape (groups, features), float64.
    """
    order = np.argsort(groups, kind="stable")
    boundaries = np.cumsum(np.bincount(groups))[:-1]
    return np.stack([rows[indices].mean(axis=0, dtype=np.float64) for indices in np.split(order, boundaries)])


def flatten_arrays(**arrays_by_prefix: ArrayDict) -> ArrayDict:
    """Merge the dictionaries of `arrays_by_prefix` into one, under keys of the form `prefix/name`."""
    return {f"{prefix}/{name}": array for prefix, arrays in arrays_by_prefix.items() for name, array in arrays.items()}


def select_prefix(arrays: Mapping[str, NDArray[Any]], prefix: str) -> ArrayDict:
    """Return the entries of `arrays` named `prefix/name`, keyed by `name`. This inverts `flatten_arrays`."""
    # Iterate over keys, not items: a lazy mapping then reads only the selected arrays.
    return {name.removeprefix(f"{prefix}/"): arrays[name] for name in arrays if name.startswith(f"{prefix}/")}
