"""The state of a subset search, and its checkpoint files."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoslide.evolution.nsga3 import create_normalisation
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.cache import load_cache, save_cache

MAX_CACHE_BITS = 19

# The entries of `Population.counters`: the number of candidates so far, and that number when a size last improved.
EVALUATED, LAST_IMPROVEMENT = 0, 1


class Population(NamedTuple):
    """Everything that a run needs in order to resume, except its random generator. Kernels update it in place."""

    genes: Ints  # (2 * members, max_size): the members, then their offspring
    sizes: Ints  # (2 * members,)
    errors: Floats  # (2 * members,)
    hashes: NDArray[np.uint64]  # (2 * members,)
    best_genes: Ints  # (max_size + 1, max_size): the best subset evaluated at each size
    best_errors: Floats  # (max_size + 1,): infinite for a size that has not been evaluated
    cached_hashes: NDArray[np.uint64]  # a direct-mapped fitness cache, indexed by a hash's low bits
    cached_errors: Floats
    normalisation: Floats  # NSGA-III's ideal, worst and extreme points
    counters: Ints  # (2,)


def create_population(member_count: int, max_size: int, evaluations: int) -> Population:
    """Allocate an empty population, with a fitness cache sized for a budget of `evaluations`."""
    cache_size = 1 << min(MAX_CACHE_BITS, (2 * evaluations).bit_length())
    return Population(
        genes=np.zeros((2 * member_count, max_size), np.int64),
        sizes=np.zeros(2 * member_count, np.int64),
        errors=np.zeros(2 * member_count),
        hashes=np.zeros(2 * member_count, np.uint64),
        best_genes=np.zeros((max_size + 1, max_size), np.int64),
        best_errors=np.full(max_size + 1, np.inf),
        cached_hashes=np.zeros(cache_size, np.uint64),
        cached_errors=np.zeros(cache_size),
        normalisation=create_normalisation(),
        counters=np.zeros(2, np.int64),
    )


def save_checkpoint(path: Path, population: Population, rng: np.random.Generator) -> None:
    """Write `population` and the state of `rng` to `path`."""
    arrays = {
        "genes": population.genes,
        "sizes": population.sizes,
        "errors": population.errors,
        "keys": population.hashes,
        "best_genes": population.best_genes,
        "best_errors": population.best_errors,
        "seen_keys": population.cached_hashes,
        "seen_errors": population.cached_errors,
        "frame": population.normalisation,
        "counts": population.counters,
        "rng": np.array(json.dumps(rng.bit_generator.state)),
    }
    save_cache(path, arrays)


def load_checkpoint(path: Path, rng: np.random.Generator) -> Population | None:
    """Return the population at `path` and restore the state of `rng`. Return None for a missing or corrupt file."""
    arrays = load_cache(path)
    if not arrays:
        return None
    rng.bit_generator.state = json.loads(arrays["rng"].item())
    return Population(
        genes=arrays["genes"],
        sizes=arrays["sizes"],
        errors=arrays["errors"],
        hashes=arrays["keys"],
        best_genes=arrays["best_genes"],
        best_errors=arrays["best_errors"],
        cached_hashes=arrays["seen_keys"],
        cached_errors=arrays["seen_errors"],
        normalisation=arrays["frame"],
        counters=arrays["counts"],
    )
