"""Validation of the arguments that the two scikit-learn estimators share."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from evoslide.tasks.sample import Sample
from evoslide.utils import limits
from evoslide.utils.arrays import Ints, Mask, encode_labels
from evoslide.utils.errors import EvoslideError


def validate_fit_inputs(
    estimator: BaseEstimator, X: Any, y: Any, groups: Any, hospitals: Any, validation: Any
) -> tuple[Sample, Mask | None]:
    """Convert the arguments of `fit` to a sample and a validation mask, and set `estimator.n_features_in_`."""
    rows, y = validate_data(estimator, X, y, dtype=[np.float32, np.float64], ensure_min_samples=2)
    if max(rows.max(), -rows.min()) > limits.MAX_FEATURE_VALUE:
        raise EvoslideError(f"X has absolute values above {limits.MAX_FEATURE_VALUE:g}. Rescale it.")
    if y.dtype.kind == "f" and (y % 1).any():
        raise EvoslideError("Unknown label type: continuous. y must contain class labels.")
    labels = encode_labels(y)
    if not labels.any():
        raise EvoslideError("y must contain at least 2 classes; got 1 class.")
    for name, values in (("groups", groups), ("hospitals", hospitals), ("validation", validation)):
        if values is not None and np.shape(values) != labels.shape:
            raise EvoslideError(
                f"{name} must have one entry for each of the {len(labels)} rows of X; got shape {np.shape(values)}."
            )

    patients = np.arange(len(rows)) if groups is None else encode_labels(np.asarray(groups, str))
    sites = None if hospitals is None else _encode_sites(hospitals)
    sample = Sample(rows.astype(np.float32, copy=False), labels, patients, sites)
    if validation is None:
        return sample, None
    validation_mask = np.asarray(validation)
    _check_validation_mask(sample, validation_mask)
    return sample, validation_mask


def _check_validation_mask(sample: Sample, mask: Mask) -> None:
    if mask.dtype != bool or not mask.any():
        raise EvoslideError("validation must be a boolean mask with at least one true entry.")
    if len(np.unique(sample.labels[~mask])) < sample.class_count:
        raise EvoslideError("validation includes every row of a class. Each class needs at least one training row.")
    if np.isin(sample.patients[mask], sample.patients[~mask]).any():
        raise EvoslideError("validation splits a group. Rows with the same value of groups must be on the same side.")


def draw_seed(random_state: Any) -> int:
    """Draw an integer seed from `random_state`. None uses fresh entropy, not NumPy's global generator."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def _encode_sites(hospitals: Any) -> Ints:
    """Return each row's site index, or -1 where `hospitals` is blank, None or NaN."""
    names = np.asarray(hospitals, str)
    return np.where(np.isin(names, ["", "None", "nan", "<NA>"]), -1, encode_labels(names))
