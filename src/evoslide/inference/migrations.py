"""Reading the organs of a model file of an earlier format version. Saving writes the current version.

Version 2 added signatures, the keys of removed cases, feature names and organs without a predictor, and derives
patient and site keys from normalised ids.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.data.overlap import hash_ids
from evoslide.retrieval.case_store import unpack_strings
from evoslide.utils.fingerprints import FingerprintColumns

type ArrayLoader = Callable[[str], NDArray[Any]]  # takes a name without the organ's prefix


def migrate_organ(load_stored: ArrayLoader, version: int) -> ArrayLoader:
    """Return a loader of one organ's arrays under the current format, given that of a file of `version`."""
    return _migrate_version_1(load_stored) if version == 1 else load_stored


def _migrate_version_1(load_stored: ArrayLoader) -> ArrayLoader:
    def compute_keys(column: str) -> NDArray[Any]:
        """Hash the ids of `column` again. A blank one keeps its key."""
        packed, keys = load_stored(column), load_stored(f"{column}_key").copy()
        rows = np.flatnonzero(packed[:, 0])
        _, first_positions, indices = np.unique(keys[rows], return_index=True, return_inverse=True)
        keys[rows] = hash_ids(unpack_strings(packed[rows[first_positions]]))[indices]
        return keys

    def load_array(name: str) -> NDArray[Any]:
        match name:
            case "archive/patient_key" | "archive/hospital_key":
                return compute_keys(name.removesuffix("_key"))
            case "archive/signature":
                return FingerprintColumns.from_sketches(load_stored("archive/origin")).signatures
            case "archive/signature_scale":
                return FingerprintColumns.from_sketches(load_stored("archive/origin")).scales
            case "removed/fingerprints":
                return FingerprintColumns.from_sketches(load_stored("forgotten")).to_rows()
            case "removed/slide_keys" | "removed/patient_keys":
                return np.empty(0, np.int64)
        return load_stored(name)

    return load_array
