"""Limiting the influence of corrupt tiles on training."""

import numpy as np

from evoslide.utils.arrays import Floats

MAX_NORM_RATIO = 20  # to the median; no lesion lies this far out


def clip_norms_in_place(deviations: Floats) -> Floats:
    """Shrink the rows of `deviations` (rows, features) to at most `MAX_NORM_RATIO` median norms, and return them."""
    norms = np.sqrt(np.einsum("ij,ij->i", deviations, deviations, dtype=np.float64))
    if norms.any():
        max_norm = MAX_NORM_RATIO * np.median(norms[norms > 0])
        is_extreme = norms > max_norm
        deviations[is_extreme] *= (max_norm / norms[is_extreme])[:, None]
    return deviations
