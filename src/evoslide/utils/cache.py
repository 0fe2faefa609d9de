"""An on-disk cache of named arrays. A corrupt entry is treated as a cache miss."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import evoslide
from evoslide.utils.arrays import ArrayDict
from evoslide.utils.files import atomic_write
from evoslide.utils.seeds import compute_digest

# A zip file has a checksum for each member but none for its member list, so each entry stores its array count.
_ARRAY_COUNT_KEY = "arrays"


def get_cache_path(directory: Path, key: Sequence[object]) -> Path:
    """Return the path in `directory` of the entry for `key`, whose items are hashed by `compute_digest`.

    The software's version is hashed too, so that no result mixes the work of two releases.
    """
    return directory / f"{compute_digest(evoslide.__version__, *key)[:32]}.npz"


def save_cache(path: Path, arrays: ArrayDict) -> None:
    """Atomically write `arrays` to the cache entry at `path`."""
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays, **{_ARRAY_COUNT_KEY: len(arrays)})  # type: ignore[arg-type]


def load_cache(path: Path) -> ArrayDict | None:
    """Read the cache entry at `path`. Return None if it is missing or corrupt."""
    try:
        with np.load(path) as npz_file:
            arrays = dict(npz_file)
        expected_count = arrays.pop(_ARRAY_COUNT_KEY)
        return arrays if len(arrays) == expected_count else None
    except Exception:  # zipfile and NumPy raise many exception types for a corrupt file
        return None


def get_or_compute(path: Path, compute: Callable[[], ArrayDict]) -> ArrayDict:
    """Return the cache entry at `path`. On a miss, call `compute()` and store its result there."""
    arrays = load_cache(path)
    if arrays is None:
        arrays = {name: np.asarray(value) for name, value in compute().items()}
        save_cache(path, arrays)
    return arrays
