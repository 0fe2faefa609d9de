"""Dispatch to a subset's fitness function by the type of its data, from Python or from a kernel."""

from typing import Any

from numba.extending import overload

from evoslide.evolution.knn_fitness import KnnFitness, compute_knn_error
from evoslide.evolution.separation_fitness import SeparationFitness, compute_overlap_error
from evoslide.utils.arrays import Floats, Ints

type SubsetFitness = KnnFitness | SeparationFitness

_ERROR_KERNELS: dict[type, Any] = {KnnFitness: compute_knn_error, SeparationFitness: compute_overlap_error}


def get_dimensions(fitness: SubsetFitness) -> tuple[int, int]:
    """Return the number of features and the number of classes."""
    if isinstance(fitness, KnnFitness):
        return len(fitness.queries), len(fitness.class_starts) - 1
    return len(fitness.class_means), fitness.class_means.shape[1]


def compute_subset_error(fitness: SubsetFitness, features: Ints, class_errors: Floats) -> float:
    """Return the error of `features`, from 0 to 1, and write each class's error to `class_errors` (classes,)."""
    return float(_ERROR_KERNELS[type(fitness)](fitness, features, class_errors))


@overload(compute_subset_error)
def _overload_compute_subset_error(fitness, features, class_errors):  # type: ignore[no-untyped-def]
    # Numba can cache a caller that dispatches on a type, but not one that takes the kernel as an argument.
    compute_error = _ERROR_KERNELS[fitness.instance_class]
    return lambda fitness, features, class_errors: compute_error(fitness, features, class_errors)
