"""Inner splits of a training set, and the paired test by which one candidate replaces another."""

from dataclasses import dataclass

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.metrics import compute_gain_z_score
from evoslide.utils.seeds import create_rng
from evoslide.utils.splits import assign_grouped_folds, sample_holdout_mask

MAX_CROSS_VALIDATED_PATIENTS = 150  # a larger cohort gets one hold-out in place of inner folds
INNER_FOLD_COUNT = 3
HOLDOUT_FRACTION = 0.25
# Another candidate replaces the preferred one only if it gains this many standard errors, since several are tried,
# and this much mean loss.
MIN_GAIN_Z = 2.0
MIN_GAIN = 0.005
MIN_BALANCED_SIZE = 10  # held-out cases; a smaller stratum counts for less, or one case would decide the test


@dataclass(frozen=True)
class Gain:
    """The class-balanced reduction in held-out loss from one candidate to another."""

    mean: float
    z_score: float

    def is_clear(self, min_z_score: float = MIN_GAIN_Z, min_mean: float = MIN_GAIN) -> bool:
        return self.z_score > min_z_score and self.mean > min_mean


def compute_holdout_losses(holdout: LabelledCaseTable, outputs: Floats) -> Floats:
    """Return each case's loss. `outputs` are scaled first, but get no offsets, which the decision rule ignores."""
    task = holdout.task
    predictions = task.compute_predictions(outputs / task.fit_temperature(holdout.targets, outputs))
    return task.compute_losses(holdout.targets, predictions)


def compute_gain(holdout: LabelledCaseTable, reference_losses: Floats, losses: Floats) -> Gain:
    """Compare two results of `compute_holdout_losses`, patient by patient."""
    weights, gains = (
        1 / np.maximum(np.bincount(holdout.strata), MIN_BALANCED_SIZE)[holdout.strata],
        reference_losses - losses,
    )
    weights /= weights.sum()
    return Gain(float(gains @ weights), compute_gain_z_score(gains, weights, holdout.groups))


def create_holdout_masks(cases: LabelledCaseTable, seed: int) -> list[Mask]:
    """Return the disjoint held-out rows of each inner split. Given validation rows are the only hold-out."""
    rng = create_rng(seed, "inner")
    if cases.validation_mask is not None:
        masks = [cases.validation_mask]
    elif len(np.unique(cases.groups)) > MAX_CROSS_VALIDATED_PATIENTS:
        masks = [sample_holdout_mask(cases.strata, cases.groups, HOLDOUT_FRACTION, rng)]
    else:
        return create_fold_masks(cases, np.ones(len(cases), bool), rng)
    return [mask for mask in masks if _is_usable(cases, mask)]


def create_fold_masks(cases: LabelledCaseTable, mask: Mask, rng: np.random.Generator) -> list[Mask]:
    """Divide the rows of `mask` into up to `INNER_FOLD_COUNT` hold-outs that leave a learnable training set."""
    folds = np.full(len(cases), -1)
    if mask.any():
        folds[mask] = assign_grouped_folds(cases.strata[mask], cases.groups[mask], INNER_FOLD_COUNT, rng)
    return [folds == fold for fold in range(folds.max() + 1) if _is_usable(cases, folds == fold)]


def split_cases(cases: LabelledCaseTable, holdout_mask: Mask) -> tuple[LabelledCaseTable, LabelledCaseTable]:
    """Return the training and the held-out cases. Given validation rows never train."""
    return cases.take(cases.train_mask & ~holdout_mask).with_validation(None), cases.take(holdout_mask)


def _is_usable(cases: LabelledCaseTable, holdout_mask: Mask) -> bool:
    return bool(holdout_mask.any()) and cases.task.is_learnable(cases.targets[cases.train_mask & ~holdout_mask])
