"""A k-nearest-neighbours classifier on slide codes."""

import numpy as np

from evoslide.heads.inputs import HeadTrainingData
from evoslide.utils.arrays import ArrayDict, Floats
from evoslide.utils.neighbours import compute_vote_fractions, find_nearest

NEIGHBOUR_COUNT = 3
PROBABILITY_OFFSET = 1e-4  # keeps the logit of a class with no votes finite


def fit_head(name: str, data: HeadTrainingData) -> ArrayDict:
    """Store the training codes (cases, code size) and their class indices (cases,)."""
    return {"codes": data.codes, "labels": data.targets}


def compute_outputs(name: str, arrays: ArrayDict, codes: Floats) -> Floats:
    """Map `codes` (cases, code size) to the logarithm of each class's fraction of the votes (cases, classes)."""
    labels = arrays["labels"]
    neighbour_indices = find_nearest(codes, arrays["codes"], NEIGHBOUR_COUNT)
    vote_fractions = compute_vote_fractions(labels[neighbour_indices], labels.max() + 1)
    return np.log(vote_fractions + PROBABILITY_OFFSET)
