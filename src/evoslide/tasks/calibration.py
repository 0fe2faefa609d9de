"""Fitting the calibration of class probabilities to held-out logits."""

import numpy as np

from evoslide.tasks.matrix_scaling import CLASS_COUNT_BOUNDS, fit_logit_matrix
from evoslide.tasks.predictions import ABSENT_LOGIT, Calibration
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.softmax_scaling import fit_softmax_scaling

LOG_TEMPERATURE_BOUNDS = (-1.5, 4)
# These were chosen by the log loss and the calibration slope on new patients of simulated cohorts.
SMOOTHING_BOUNDS = (0.05, 0.5)  # patients of each class; the smaller the hold-out, the more
OFFSET_PRECISION = 2.0


def fit_temperature(labels: Ints, logits: Floats) -> float:
    """Return the divisor of `logits` (cases, classes) that minimises their cross-entropy.

    Cases whose class has `ABSENT_LOGIT` are ignored. The labels are smoothed as in Platt scaling, so that a few
    error-free predictions do not drive the temperature to zero.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    is_trained = logits > ABSENT_LOGIT
    usable = is_trained[np.arange(len(labels)), labels]
    logits, is_trained, labels = logits[usable], is_trained[usable], labels[usable]
    if not len(labels):
        return 1.0
    smoothing = 1 / (len(labels) + 2)
    one_hot = np.eye(logits.shape[1])[labels]
    smoothed = (1 - smoothing) * one_hot + smoothing * is_trained / is_trained.sum(axis=1, keepdims=True)

    def compute_cross_entropy(log_temperature: float) -> float:
        return -float((smoothed * log_softmax(logits / np.exp(log_temperature), axis=1)).sum())

    optimum = minimize_scalar(
        compute_cross_entropy, bounds=LOG_TEMPERATURE_BOUNDS, method="bounded", options={"xatol": 1e-3}
    )
    return float(np.exp(optimum.x))


def fit_calibration(
    labels: Ints, logits: Floats, groups: Ints, prevalences: Floats, class_balance: float | None = None
) -> Calibration:
    """Fit a temperature, an offset for each class and, for three classes or more, a matrix, by maximum likelihood.

    The cases are weighted so that each class's mean probability equals its prevalence, whatever the hold-out's is.

    Args:
        labels: Shape (cases,). Cases whose class has `ABSENT_LOGIT` are ignored.
        logits: Shape (cases, classes). Of held-out cases.
        groups: Shape (cases,). The patients.
        prevalences: Shape (classes,). Each class's fraction of the training set.
        class_balance: If given, `logits` are of a logistic regression that weighed a class of n cases by
            n ** -class_balance. The offsets are then shrunk towards those that undo this weighting.
    """
    is_trained = logits > ABSENT_LOGIT
    usable = is_trained[np.arange(len(labels)), labels]
    if not usable.any():
        return Calibration()
    logits, is_trained, labels = logits[usable], is_trained[usable], labels[usable]
    class_sizes = np.bincount(labels, minlength=len(prevalences))
    patient_count = len(np.unique(groups[usable]))
    targets = _create_smoothed_targets(prevalences, patient_count)[labels]
    # A class with no held-out case is given its prevalence in every case.
    unobserved = np.where(class_sizes == 0, prevalences, 0)
    targets = ((1 - unobserved.sum()) * targets * (class_sizes > 0) + unobserved) * is_trained
    weights = patient_count * prevalences[labels] / class_sizes[labels]
    targets *= (weights / targets.sum(axis=1))[:, None]
    max_slope, min_slope = np.exp(np.negative(LOG_TEMPERATURE_BOUNDS))
    head_log_priors, precision = np.zeros(len(prevalences)), 0.0
    if class_balance is not None:
        head_log_priors, precision = (1 - class_balance) * np.log(np.maximum(prevalences, 1e-12)), OFFSET_PRECISION
    # The prevalence is the only estimate for a class that no inner model was trained on.
    is_fitted, offsets = is_trained.any(axis=0), np.log(patient_count * np.maximum(prevalences, 1e-12))
    logits = (logits - head_log_priors)[:, is_fitted]
    targets, is_trained = targets[:, is_fitted], is_trained[:, is_fitted]
    slope, offsets[is_fitted] = fit_softmax_scaling(logits, targets, is_trained, (min_slope, max_slope), precision)
    matrix = None
    if is_trained.all() and CLASS_COUNT_BOUNDS[0] <= is_fitted.sum() <= CLASS_COUNT_BOUNDS[1]:
        fitted_matrix = fit_logit_matrix(slope * logits, targets, offsets[is_fitted], precision)
        matrix = np.eye(len(prevalences))
        matrix[np.ix_(is_fitted, is_fitted)] = fitted_matrix
        logits, head_log_priors = logits @ fitted_matrix, head_log_priors @ matrix
        slope, offsets[is_fitted] = fit_softmax_scaling(logits, targets, is_trained, (min_slope, max_slope), precision)
    offsets -= slope * head_log_priors
    return Calibration(1 / slope, np.where(prevalences > 0, offsets - offsets[is_fitted].mean(), 0), matrix)


def _create_smoothed_targets(prevalences: Floats, patient_count: int) -> Floats:
    """Return the target distribution of each true class: (classes, classes).

    Each class exchanges a fraction of a patient with the others, so that a few error-free predictions
    do not become certainties. The exchange is symmetric, and changes no prevalence.
    """
    patient_counts = prevalences * patient_count
    smoothing = np.clip(4 / patient_count, *SMOOTHING_BOUNDS)
    exchange_limits = smoothing * patient_counts / (patient_counts + 1)
    exchanged = np.minimum.outer(exchange_limits, exchange_limits) / max(1, np.count_nonzero(prevalences) - 1)
    targets = exchanged / np.maximum(patient_counts, 1e-12)[:, None]
    return targets + np.diag(1 - targets.sum(axis=1))
