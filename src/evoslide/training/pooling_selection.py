"""Choosing and fitting the pooling, by cross-validation inside the training set."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.pooling.mean import MeanPooling
from evoslide.pooling.pooling import Pooling, PoolingTrainingData
from evoslide.pooling.registry import POOLINGS
from evoslide.tasks.task import LinearModel
from evoslide.training.inner_validation import (
    Gain,
    compute_gain,
    compute_holdout_losses,
    create_fold_masks,
    split_cases,
)
from evoslide.training.probes import fit_probe
from evoslide.training.size_control import compute_control_outputs, is_size_confounded
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.seeds import create_rng, derive_seed

# The least z-score and mean gain of a pooling that refines the mean. It is shrunk towards the mean, so its gains are
# small, and choosing it wrongly costs little.
MIN_REFINEMENT_GAIN = 1.645, 0.002
# A gain over the mean that ends the cross-validation, of this pooling and of those after it.
DECISIVE_Z, DECISIVE_GAIN = 4.0, 0.02
NO_GAIN = Gain(0, 0)


@dataclass(frozen=True)
class PoolingChoice:
    pooling: Pooling  # fitted on all training rows
    inner_poolings: list[Pooling]  # of the same type, each fitted without one of the given hold-outs


@dataclass
class _Trial:
    """One pooling type's results on the folds so far."""

    pooling_type: type[Pooling]
    poolings: list[Pooling] = field(default_factory=list)
    outputs: list[Floats] = field(default_factory=list)
    control_outputs: list[Floats] = field(default_factory=list)  # empty unless slide size is confounded
    gain: Gain = NO_GAIN  # over the mean
    reads_tissue: bool = True  # clearly beats its size control, if it has one

    def is_clear(self, gain: Gain) -> bool:
        return gain.is_clear(*MIN_REFINEMENT_GAIN) if self.pooling_type.refines_mean else gain.is_clear()

    @property
    def is_winner(self) -> bool:
        return self.is_clear(self.gain) and self.reads_tissue

    @property
    def is_size_artefact(self) -> bool:
        return self.is_clear(self.gain) and not self.reads_tissue

    @property
    def is_decisive(self) -> bool:
        return self.is_winner and self.gain.is_clear(DECISIVE_Z, DECISIVE_GAIN)


def choose_pooling(
    cases: LabelledCaseTable, names: tuple[str, ...], holdout_masks: list[Mask], seed: int
) -> PoolingChoice:
    """Fit the best of the poolings `names`, where the mean is kept unless another clearly wins.

    A single name is always fitted, unless its gain is only that of slide size. `holdout_masks` are the first folds.
    """
    mean_choice = PoolingChoice(MeanPooling(), [MeanPooling()] * len(holdout_masks))
    trials = [_Trial(POOLINGS[name]) for name in names if name != MeanPooling.name]
    is_forced = MeanPooling.name not in names
    if not trials or not cases.features.has_tiles or not (holdout_masks or is_forced):
        return mean_choice

    is_unused = ~np.any([np.zeros(len(cases), bool), *holdout_masks], axis=0)
    fold_masks = holdout_masks + create_fold_masks(cases, is_unused, create_rng(seed, "pooling folds"))
    data = _create_training_data(cases, fold_masks)
    has_control = is_size_confounded(cases)
    winners = []
    for trial in trials:
        for fold, holdout_mask in enumerate(fold_masks):
            _run_fold(trial, cases, data, fold, holdout_mask, has_control, derive_seed(seed, "pooling", fold))
            _score_trial(trial, cases, data, fold_masks[: fold + 1])
            # A candidate that is behind after a quarter of the patients, or level after half, will not win clearly.
            is_futile = trial.gain.z_score < 2 * sum(mask.mean() for mask in fold_masks[: fold + 1]) - 1
            is_decided = trial.is_decisive or (is_forced and not has_control)
            if (is_futile and not is_forced) or (is_decided and fold + 1 >= len(holdout_masks)):
                break
        is_complete = len(trial.poolings) >= len(holdout_masks)
        if is_complete and (trial.is_winner or (is_forced and not trial.is_size_artefact)):
            winners.append(trial)
        if trial.is_decisive:
            break
    if not winners:
        return mean_choice
    best = max(winners, key=lambda trial: trial.gain.mean)
    fit = best.poolings[0].refit if best.poolings else best.pooling_type.fit
    pooling = fit(data.take(cases.train_mask), derive_seed(seed, "pooling"))
    return PoolingChoice(pooling, best.poolings[: len(holdout_masks)])


def _create_training_data(cases: LabelledCaseTable, fold_masks: list[Mask]) -> PoolingTrainingData:
    """Give each slide the probe of slide means that is fitted without its fold."""

    @cache
    def get_probe(fold: int) -> LinearModel:
        return fit_probe(split_cases(cases, fold_masks[fold])[0], MeanPooling())

    probe_indices = np.full(len(cases), -1)
    for fold, holdout_mask in enumerate(fold_masks):
        probe_indices[holdout_mask] = fold
    return PoolingTrainingData(cases.features, cases.task, cases.targets, get_probe, probe_indices)


def _run_fold(
    trial: _Trial,
    cases: LabelledCaseTable,
    data: PoolingTrainingData,
    fold: int,
    holdout_mask: Mask,
    has_control: bool,
    seed: int,
) -> None:
    """Fit the pooling of `trial` without `holdout_mask`, and record its outputs there."""
    train_cases, holdout = split_cases(cases, holdout_mask)
    pooling = trial.pooling_type.fit(data.take(cases.train_mask & ~holdout_mask), seed)
    probe = data.get_probe(fold) if pooling.refines_mean else fit_probe(train_cases, pooling)
    trial.poolings.append(pooling)
    trial.outputs.append(probe.compute_outputs(pooling.pool(holdout.features)))
    if has_control:
        trial.control_outputs.append(compute_control_outputs(holdout, pooling, probe, create_rng(seed, "control")))


def _score_trial(trial: _Trial, cases: LabelledCaseTable, data: PoolingTrainingData, fold_masks: list[Mask]) -> None:
    """Compare `trial` with the mean and with its size control, on the cases of `fold_masks`."""
    holdout = cases.take(np.concatenate([np.flatnonzero(mask) for mask in fold_masks]))
    losses = compute_holdout_losses(holdout, np.concatenate(trial.outputs))

    def compute_gain_over(outputs: list[Floats]) -> Gain:
        return compute_gain(holdout, compute_holdout_losses(holdout, np.concatenate(outputs)), losses)

    means = cases.features.means
    trial.gain = compute_gain_over(
        [data.get_probe(fold).compute_outputs(means[mask]) for fold, mask in enumerate(fold_masks)]
    )
    if trial.control_outputs:
        trial.reads_tissue = trial.is_clear(compute_gain_over(trial.control_outputs))
