"""Multinomial logistic regression with one shared slope and an offset for each class."""

from functools import partial

import numpy as np

from evoslide.utils.arrays import Floats, Mask

MAX_ITERATIONS = 60
MAX_STEP_HALVINGS = 30
MIN_DECREMENT = 1e-9  # Newton's method stops when it expects a smaller decrease of the loss
RIDGE = 1e-6  # of the Hessian, which is singular: a constant added to all offsets has no effect


def fit_softmax_scaling(
    logits: Floats, targets: Floats, is_possible: Mask, slope_bounds: tuple[float, float], offset_precision: float = 0
) -> tuple[float, Floats]:
    """Minimise the cross-entropy of `softmax(slope * logits + offsets)`.

    Args:
        logits: Shape (cases, classes).
        targets: Shape (cases, classes). Each row is a distribution, multiplied by the weight of its case.
        is_possible: Shape (cases, classes). Where it is False, the probability is 0, and `targets` must be 0.
        slope_bounds: The lowest and the highest slope.
        offset_precision: Of a Gaussian prior on the offsets, whose mean is the logarithm of the class frequencies.

    Returns:
        The slope, and the offsets (classes,). Without a prior, each class's total probability is its target's.
    """
    logits = np.where(is_possible, logits, 0).astype(np.float64)
    log_frequencies = np.log(targets.sum(axis=0) + RIDGE)
    minimise = partial(_minimise_loss, logits, targets, is_possible, offset_precision)
    parameters = minimise(np.append(0, log_frequencies), fit_slope=True)
    slope = float(np.clip(parameters[0], *slope_bounds))
    if slope != parameters[0]:  # the loss is convex, so the constrained optimum is on the bound
        parameters = minimise(np.append(slope, log_frequencies), fit_slope=False)
    return slope, parameters[1:]


def _minimise_loss(
    logits: Floats, targets: Floats, is_possible: Mask, offset_precision: float, start: Floats, fit_slope: bool
) -> Floats:
    """Run Newton's method with backtracking from `start`, the prior's mean: the slope, then the offsets."""
    case_weights, parameters = targets.sum(axis=1, keepdims=True), start
    precisions = np.append(0, np.full(logits.shape[1], offset_precision))

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        scaled = np.where(is_possible, parameters[0] * logits + parameters[1:], -np.inf)
        scaled -= scaled.max(axis=1, keepdims=True)
        exponentials = np.exp(scaled)
        totals = exponentials.sum(axis=1, keepdims=True)
        log_probabilities = np.where(is_possible, scaled - np.log(totals), 0)
        penalty = precisions @ (parameters - start) ** 2 / 2
        return float(penalty - (targets * log_probabilities).sum()), exponentials / totals

    loss, probabilities = compute_loss(parameters)
    for _ in range(MAX_ITERATIONS):
        expected = case_weights * probabilities
        centred = fit_slope * (logits - (probabilities * logits).sum(axis=1, keepdims=True))
        gradient = np.append(-(targets * centred).sum(), (expected - targets).sum(axis=0))
        gradient += precisions * (parameters - start)
        hessian = np.diag(np.append((expected * centred**2).sum(), expected.sum(axis=0)) + precisions + RIDGE)
        hessian[0, 1:] = hessian[1:, 0] = (expected * centred).sum(axis=0)
        hessian[1:, 1:] -= expected.T @ probabilities
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < MIN_DECREMENT:
            break
        for _ in range(MAX_STEP_HALVINGS):
            new_loss, probabilities = compute_loss(parameters - step)
            if new_loss < loss:
                break
            step /= 2
        else:
            break
        parameters, loss = parameters - step, new_loss
    return parameters
