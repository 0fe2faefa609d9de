"""Classification metrics. Labels are class indices from 0, and scores lie between 0 and 1."""

import numpy as np

from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.roc import compute_class_auroc


def compute_confusion_matrix(labels: Ints, predicted: Ints, class_count: int) -> Ints:
    """Count the pairs of true `labels` (rows,) and `predicted` labels (rows,).

    The result has shape (class_count, class_count), and is indexed by [true class, predicted class].
    """
    cell_indices = labels * class_count + predicted
    return np.bincount(cell_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_class_f1(confusion: Ints | Floats) -> Floats:
    """Compute each class's F1 (..., classes) from `confusion` matrices (..., classes, classes).

    The F1 of a class that is neither present nor predicted is NaN.
    """
    true_positives = np.diagonal(confusion, axis1=-2, axis2=-1)
    with np.errstate(invalid="ignore"):
        return 2 * true_positives / (confusion.sum(axis=-1) + confusion.sum(axis=-2))


def compute_macro_f1(confusion: Ints | Floats) -> Floats:
    """Average the F1 of the present or predicted classes, for each `confusion` matrix (..., classes, classes)."""
    return np.nanmean(compute_class_f1(confusion), axis=-1)


def compute_balanced_accuracy(confusion: Ints) -> float:
    """Average the recall of the classes that are present in a `confusion` matrix (classes, classes)."""
    class_sizes = confusion.sum(axis=1)
    is_present = class_sizes > 0
    return float((confusion.diagonal()[is_present] / class_sizes[is_present]).mean())


def compute_auroc(labels: Ints, probabilities: Floats, folds: Ints | None = None) -> float:
    """Average the one-versus-rest AUROC of `probabilities` (rows, classes) over the classes in `labels` (rows,).

    Rows are compared only within their `folds` (rows,). The result is NaN if no fold has two classes.
    """
    folds = np.zeros_like(labels) if folds is None else folds
    areas = [compute_class_auroc(labels == label, probabilities[:, label], folds) for label in np.unique(labels)]
    return float(np.nanmean(areas)) if np.isfinite(areas).any() else float("nan")


def compute_balanced_weights(labels: Ints) -> Floats:
    """Return sample weights (rows,) that sum to 1 and give each class in `labels` (rows,) the same total."""
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()


def compute_brier_losses(labels: Ints, probabilities: Floats) -> Floats:
    """Return half the squared error (rows,) of `probabilities` (rows, classes) against `labels` (rows,).

    The loss is smooth and lies between 0 and 1, so one outlier cannot dominate its mean.
    """
    one_hot = np.eye(probabilities.shape[1])[labels]
    return ((probabilities - one_hot) ** 2).sum(axis=1) / 2


def softmax(logits: Floats) -> Floats:
    """Convert `logits` (..., classes) to probabilities of the same shape."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def compute_gain_z_score(gains: Floats, weights: Floats, groups: Ints) -> float:
    """Divide the weighted mean of paired differences by its cluster-robust standard error.

    Args:
        gains: Shape (rows,). The paired differences.
        weights: Shape (rows,). Sample weights that sum to 1.
        groups: Shape (rows,). Group indices; the rows of one group need not be independent.
    """
    mean_gain = gains @ weights
    group_residuals = np.bincount(groups, weights * (gains - mean_gain))
    standard_error = np.sqrt((group_residuals**2).sum())
    return float(mean_gain / (standard_error + 1e-12))
