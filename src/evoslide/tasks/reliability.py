"""How well class probabilities agree with observed frequencies."""

import numpy as np

from evoslide.utils.arrays import Floats, Ints, Mask, encode_labels
from evoslide.utils.softmax_scaling import fit_softmax_scaling

BIN_COUNT = 10
MAX_SLOPE = 1000.0


def compute_calibration_bins(is_positive: Mask, probabilities: Floats) -> tuple[Floats, Floats, Ints]:
    """Bin the cases by one class's `probabilities` (cases,).

    Returns each non-empty bin's mean predicted probability, observed frequency of the class, and size.
    """
    bins = encode_labels(np.minimum(probabilities * BIN_COUNT, BIN_COUNT - 1).astype(int))
    sizes = np.bincount(bins)
    return np.bincount(bins, probabilities) / sizes, np.bincount(bins, is_positive) / sizes, sizes


def compute_calibration_errors(labels: Ints, probabilities: Floats) -> Floats:
    """Return each class's expected calibration error (classes,), from `probabilities` (cases, classes)."""
    errors = []
    for label, column in enumerate(probabilities.T):
        predicted, observed, sizes = compute_calibration_bins(labels == label, column)
        errors.append(np.abs(predicted - observed) @ sizes / len(labels))
    return np.array(errors)


def compute_calibration_slope(labels: Ints, probabilities: Floats, folds: Ints) -> float:
    """Regress `labels` on the logarithm of `probabilities` (cases, classes), with an intercept for each class.

    The slope is 1 for calibrated probabilities, and lower for overconfident ones. Cases whose class has probability 0
    are ignored. The result is NaN if the probabilities are constant within each of `folds`, or separate the classes.
    """
    usable = probabilities[np.arange(len(labels)), labels] > 0
    classes, labels = np.unique(labels[usable], return_inverse=True)
    probabilities = probabilities[usable][:, classes]
    _, first_indices, folds = np.unique(folds[usable], return_index=True, return_inverse=True)
    if len(classes) < 2 or np.array_equal(probabilities, probabilities[first_indices][folds]):
        return float("nan")
    is_possible = probabilities > 0
    logits = np.log(np.where(is_possible, probabilities, 1))
    slope, offsets = fit_softmax_scaling(logits, np.eye(len(classes))[labels], is_possible, (-MAX_SLOPE, MAX_SLOPE))
    is_separated = (np.where(is_possible, slope * logits + offsets, -np.inf).argmax(axis=1) == labels).all()
    return float("nan") if is_separated or abs(slope) == MAX_SLOPE else slope
