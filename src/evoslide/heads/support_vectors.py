"""scikit-learn's default support vector classifier. Prediction needs only NumPy and the stored arrays."""

from itertools import combinations, pairwise

import numpy as np

from evoslide.heads.inputs import HeadTrainingData
from evoslide.utils.arrays import ArrayDict, Floats

MAX_KERNEL_VALUES = 2**22  # that are in memory at once


def fit_head(name: str, data: HeadTrainingData) -> ArrayDict:
    """Fit an SVM with an RBF kernel, and return its arrays in libsvm's one-versus-one layout."""
    from sklearn.svm import SVC

    variance = float(data.codes.var(dtype=np.float64)) or 1
    gamma = 1 / (data.codes.shape[1] * variance)  # scikit-learn's gamma="scale"
    model = SVC(gamma=gamma).fit(data.codes, data.targets)
    sign = -1 if data.task.output_count == 2 else 1  # for two classes, scikit-learn negates libsvm's coefficients
    return {
        "vectors": model.support_vectors_,  # (support vectors, code size), sorted by class
        "weights": sign * model.dual_coef_,  # (classes - 1, support vectors)
        "intercepts": sign * model.intercept_,  # (pairs of classes,)
        "counts": model.n_support_,  # (classes,): support vectors of each class
        "gamma": np.array([gamma]),
    }


def compute_outputs(name: str, arrays: ArrayDict, codes: Floats) -> Floats:
    """Map `codes` (cases, code size) to class scores (cases, classes)."""
    chunk_count = 1 + len(codes) * len(arrays["vectors"]) // MAX_KERNEL_VALUES
    chunks = np.array_split(codes.astype(np.float64), chunk_count)
    return np.concatenate([_compute_class_scores(arrays, chunk) for chunk in chunks])


def _compute_class_scores(arrays: ArrayDict, codes: Floats) -> Floats:
    """Return each class's one-versus-one votes, with ties broken by margins. For two classes, return the margins."""
    class_count = len(arrays["counts"])
    kernel = _compute_rbf_kernel(codes, arrays["vectors"], arrays["gamma"])
    class_offsets = [0, *np.cumsum(arrays["counts"])]
    # For each class, its support vectors' contribution (cases, classes - 1) to the margin against each other class.
    contributions = [kernel[:, start:end] @ arrays["weights"][:, start:end].T for start, end in pairwise(class_offsets)]

    votes = np.zeros((len(codes), class_count))
    margin_sums = np.zeros((len(codes), class_count))
    for (first, second), intercept in zip(combinations(range(class_count), 2), arrays["intercepts"], strict=True):
        margins = contributions[first][:, second - 1] + contributions[second][:, first] + intercept
        votes[:, first] += margins > 0
        votes[:, second] += margins <= 0
        margin_sums[:, first] += margins
        margin_sums[:, second] -= margins
    if class_count == 2:
        return margin_sums
    return votes + margin_sums / (3 * (np.abs(margin_sums) + 1))  # within 1/3, so it never outweighs a vote


def _compute_rbf_kernel(codes: Floats, support_vectors: Floats, gamma: Floats) -> Floats:
    """Return exp(-gamma * squared distance) for each pair: (cases, support vectors)."""
    squared_norm_sums = (codes**2).sum(axis=1)[:, None] + (support_vectors**2).sum(axis=1)
    return np.exp(-gamma * (squared_norm_sums - 2 * codes @ support_vectors.T))
