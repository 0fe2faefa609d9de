"""Macro-F1 under a Bayesian bootstrap of patients, with a pseudo-patient for the outcomes that a sample lacks.

A plain bootstrap of a sample without errors has no errors, however small the sample is. So the lower bound comes from
resamples with an additional misclassified patient, and the upper bound from those with an additional correct one. For
a proportion, and one whole pseudo-patient, this is the Clopper-Pearson interval.
"""

import numpy as np
from scipy import sparse

from evoslide.tasks.task import Resampling
from evoslide.utils.arrays import Floats, Ints, Mask


def resample_macro_f1(labels: Ints, decisions: Ints, resampling: Resampling) -> Floats:
    """Return the pessimistic and the optimistic macro-F1 of each resample: (2, resamples)."""
    classes, indices = np.unique(np.concatenate([labels, decisions]), return_inverse=True)
    labels, decisions = np.split(indices, 2)
    shape = len(classes), len(resampling.weights)

    def count_by_patient(class_indices: Ints, mask: Mask) -> sparse.csr_array:
        return sparse.csr_array((mask.astype(np.float32), (class_indices, resampling.patients)), shape)

    is_correct = labels == decisions
    correct_counts = count_by_patient(labels, is_correct)
    error_counts = count_by_patient(labels, ~is_correct) + count_by_patient(decisions, ~is_correct)
    true_positives = (correct_counts @ resampling.weights).astype(np.float64)
    errors = (error_counts @ resampling.weights).astype(np.float64)
    pseudo_slides, pseudo_false_positives = _draw_pseudo_slides(labels, len(classes), resampling)

    def compute_macro_f1(true_positives: Floats, errors: Floats) -> Floats:
        return np.asarray((2 * true_positives / np.maximum(2 * true_positives + errors, 1e-30)).mean(axis=0))

    pessimistic = compute_macro_f1(true_positives, errors + pseudo_slides + pseudo_false_positives)
    optimistic = compute_macro_f1(true_positives + pseudo_slides, errors)
    # F1 is concave, so that of a small class is biased low, and its resamples are as much lower again. The bias does
    # not average out over many classes, although the variance does.
    estimate = compute_macro_f1(correct_counts.sum(axis=1), error_counts.sum(axis=1))
    bias = max(0.0, float(estimate - compute_macro_f1(true_positives, errors).mean()))
    return np.stack([pessimistic, np.minimum(optimistic + 2 * bias, 1)])


def _draw_pseudo_slides(labels: Ints, class_count: int, resampling: Resampling) -> tuple[Floats, Floats]:
    """Return the weight of the pseudo-patient's slides by true class, and by predicted class if they are misclassified.

    Both are (classes, resamples). Rare classes get more of the weight, since their slides move macro-F1 the most.
    """
    class_sizes = np.bincount(labels, minlength=class_count)
    present = np.flatnonzero(class_sizes)
    fractions = 1 / class_sizes[present] / (1 / class_sizes[present]).sum()
    shape = class_count, resampling.weights.shape[1]
    slides_per_patient = len(labels) / len(np.unique(resampling.patients))
    # Every method and set draws the same values, which keeps their resamples paired.
    rng = np.random.default_rng(resampling.seed)
    pseudo_slides, false_positives = np.zeros(shape), np.zeros(shape)
    mean_weight = resampling.pseudo_patient_weight * slides_per_patient
    pseudo_slides[present] = rng.gamma(fractions[:, None], mean_weight, (len(present), shape[1]))
    if len(present) > 1:
        false_positives[present] = (pseudo_slides.sum(axis=0) - pseudo_slides[present]) / (len(present) - 1)
    return pseudo_slides, false_positives
