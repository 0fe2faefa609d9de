"""A regularised linear map of logits, for classes whose contrasts need different temperatures.

A head may be overconfident between two similar classes and underconfident about a distinct one.
"""

import numpy as np

from evoslide.utils.arrays import Floats

CLASS_COUNT_BOUNDS = (3, 50)  # two classes have one contrast, and many have too many parameters
MATRIX_PRECISION = 10.0  # of the Gaussian prior on each entry's difference from the identity
MIN_EIGENVALUE = 0.1


def fit_logit_matrix(logits: Floats, targets: Floats, offsets: Floats, offset_precision: float) -> Floats:
    """Return the matrix (classes, classes) that minimises the cross-entropy of `softmax(logits @ matrix + offsets)`.

    The offsets are fitted with it, around `offsets`. The other arguments are those of `fit_softmax_scaling`. The matrix
    is invertible, and preserves a constant that is added to all logits, so probabilities determine the original logits.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    class_count, case_weights = logits.shape[1], targets.sum(axis=1, keepdims=True)
    centred = logits - logits.mean(axis=1, keepdims=True)
    design = np.column_stack([centred, np.ones(len(logits))])
    precisions = np.append(np.full(class_count, MATRIX_PRECISION), offset_precision)[:, None]

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        changes = parameters.reshape(-1, class_count)
        log_probabilities = log_softmax(centred + offsets + design @ changes, axis=1)
        loss = (precisions * changes**2).sum() / 2 - (targets * log_probabilities).sum()
        gradient = design.T @ (case_weights * np.exp(log_probabilities) - targets) + precisions * changes
        return float(loss), gradient.ravel()

    optimum = minimize(compute_loss, np.zeros((class_count + 1) * class_count), jac=True, method="L-BFGS-B")
    centring = np.eye(class_count) - 1 / class_count
    change = centring @ optimum.x.reshape(-1, class_count)[:-1] @ centring
    largest_decrease = -np.linalg.eigvalsh((change + change.T) / 2)[0]
    return np.asarray(np.eye(class_count) + change / max(1, largest_decrease / (1 - MIN_EIGENVALUE)))
