"""Removing from a model what would show who was in its training set.

A training slide lies closer than a new one to every mean and axis that was estimated from it. A shareable model
therefore keeps only the axes that its predictions need, and is refused if even those are estimated from too few
patients.
"""

import math
from dataclasses import replace

import numpy as np

from evoslide.data.case_table import DEFAULT_ORGAN
from evoslide.inference.out_of_distribution import OutOfDistributionDetector
from evoslide.reduction.code import Code
from evoslide.training.predictor import Predictor
from evoslide.utils.arrays import Ints
from evoslide.utils.errors import EvoslideError, pluralize

MIN_PATIENTS = 10  # the mean of fewer is nearly a case
MAX_MEMBER_SHIFT = 0.28  # in standard deviations of the squared distance to the span: an AUROC of 0.58
# From simulation. The weight is 0 for an axis that depends only on labels, and 2 for the first principal axis.
MIN_SELECTION_WEIGHT, MAX_SELECTION_WEIGHT = 0.75, 1.5
TYPICAL_CODE_SIZE = 16
MIN_PATIENTS_PER_ROOT_FEATURE = 15  # to keep each feature's mean and scale in the detector


def create_shareable_organ(
    organ: str, predictor: Predictor, detector: OutOfDistributionDetector, patient_keys: Ints
) -> tuple[Predictor, OutOfDistributionDetector]:
    """Return a predictor with the same predictions, and a coarser detector.

    `patient_keys` has an entry for each training slide. Raises `EvoslideError` if the predictor cannot be shared.
    """
    if predictor.head.spec.stores_cases:
        raise EvoslideError(
            f"The {predictor.head.name} head stores training cases, so it cannot be shared without them. "
            "Fit again with --head logistic."
        )
    feature_count = len(detector.mean)
    predictor, axis_count = _minimize_code(predictor, feature_count)
    if (directions := predictor.pooling.get_directions()) is not None:
        axis_count += len(directions)
    _, slide_counts = np.unique(patient_keys, return_counts=True)
    # Kish's effective sample size: patients with many slides weigh more in the estimates.
    effective_count = len(patient_keys) ** 2 / max(1, int((slide_counts**2).sum()))
    required_count = compute_required_patients(feature_count, axis_count)
    if effective_count < required_count:
        subject = "The model" if organ == DEFAULT_ORGAN else f"The organ {organ}"
        patients = pluralize(len(slide_counts), "training patient")
        if len(slide_counts) >= required_count:
            patients += f", worth {int(effective_count):,} because their slide counts differ"
        remedies = ["Fit on more patients"]
        if required_count > MIN_PATIENTS:
            option = "--method select" if predictor.head.name == "logistic" else "--head logistic"
            remedies.append(f"with {option}" + ("" if directions is None else " --pooling mean"))
        if organ != DEFAULT_ORGAN:
            remedies.append("export another --organ")
        raise EvoslideError(
            f"{subject} has {patients}, and would reveal who they are. --shareable needs {required_count:,} for this "
            f"predictor on {pluralize(feature_count, 'feature')}. {', or '.join(remedies)}."
        )
    per_feature = effective_count >= MIN_PATIENTS_PER_ROOT_FEATURE * math.sqrt(feature_count)
    return predictor, detector.coarsen(per_feature)


def compute_required_patients(feature_count: int, axis_count: int) -> int:
    """Return the patients that hide membership from the distance to the span of `axis_count` estimated axes.

    The bound is for independent features, the worst case. With r = features / patients, each axis takes
    r + weight * sqrt(r) more of a member's squared norm than of a new slide's. The weight is larger where the
    code is a smaller part of the feature space.
    """
    if not 0 < axis_count < feature_count:
        return MIN_PATIENTS
    max_shift = MAX_MEMBER_SHIFT * math.sqrt(2 * (feature_count - axis_count)) / axis_count
    weight = max(MIN_SELECTION_WEIGHT, MAX_SELECTION_WEIGHT * (1 - math.sqrt(TYPICAL_CODE_SIZE / feature_count)))
    root_ratio = math.sqrt(weight**2 / 4 + max_shift) - weight / 2
    return max(MIN_PATIENTS, math.ceil(feature_count / root_ratio**2))


def _minimize_code(predictor: Predictor, feature_count: int) -> tuple[Predictor, int]:
    """Drop the mean and the axes that predictions do not need. Also returns the number of estimated axes left."""
    code, head = predictor.code, predictor.head
    if code.support is not None:
        return predictor, 0
    if not head.arrays:
        return replace(predictor, code=Code.from_support((0,))), 0
    if head.name == "logistic":
        # The code becomes the head's own coefficients, and the means move into the intercepts.
        matrix = head.arrays["slopes"].astype(np.float64)
        intercepts = head.arrays["intercepts"] - matrix @ head.arrays["centre"]
        if code.matrix is not None and code.mean is not None:
            matrix = matrix @ code.matrix[: code.head_size]
            intercepts -= matrix @ code.mean
        size = len(matrix)
        head = replace(head, arrays={"centre": np.zeros(size), "slopes": np.eye(size), "intercepts": intercepts})
        code = Code(size, size, mean=np.zeros(feature_count), matrix=matrix)
        return replace(predictor, code=code, head=head), max(1, size - 1)
    if code.matrix is None or code.mean is None:  # the head may hold a mean of every feature
        return predictor, min(1, feature_count - 1)
    matrix = (code.matrix if head.spec.reads_tiles else code.matrix[: code.head_size]).astype(np.float64)
    mean_in_span = np.linalg.lstsq(matrix, matrix @ code.mean)[0]
    return replace(predictor, code=Code(len(matrix), code.head_size, mean=mean_in_span, matrix=matrix)), len(matrix)
