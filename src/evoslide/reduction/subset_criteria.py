"""Selection criteria: the fitness of the coarse and fine runs, and the rule that chooses a subset size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np

from evoslide.evolution.knn_fitness import create_knn_fitness
from evoslide.evolution.separation_fitness import SeparationFitness
from evoslide.evolution.subset_fitness import SubsetFitness
from evoslide.evolution.subset_search import SubsetSearchResult
from evoslide.reduction.presets import CriterionName
from evoslide.tasks.sample import Sample, compute_class_scatter, compute_mean_std, shrink_scatter
from evoslide.utils.arrays import Floats, Ints, Mask
from evoslide.utils.errors import EvoslideError
from evoslide.utils.metrics import compute_balanced_weights, compute_brier_losses, compute_gain_z_score, softmax
from evoslide.utils.seeds import create_rng
from evoslide.utils.splits import sample_holdout_mask

NEIGHBOUR_COUNT = 3  # fixed by the k-NN kernel
KNN_VALIDATION_FRACTION = 0.1  # of the patients, when no validation mask is given
SHRINKAGE = 0.01
HOLDOUT_FRACTION = 0.25  # of the patients, drawn separately for each coarse run
MIN_GAIN_Z = 2  # the standard errors by which a smaller size must beat the largest


class Criterion(Protocol):
    """What `select_features` optimises."""

    validation_mask: Mask

    def create_coarse_fitness(self, run_index: int) -> SubsetFitness:
        """Return the fitness of one coarse run, on all features."""

    def create_fine_fitness(self, features: Ints) -> SubsetFitness:
        """Return the fitness of the fine run, on the columns `features`."""

    def choose_size(self, coarse_runs: Sequence[SubsetSearchResult]) -> int | None:
        """Return the size to select, or None to select the fine front's lowest error."""


class KnnCriterion:
    """The paper's criterion: the macro-F1 of 3-NN, on the same validation set in every run."""

    def __init__(self, sample: Sample, validation_mask: Mask | None, seed: int) -> None:
        if validation_mask is None:
            rng = create_rng(seed, "validation")
            validation_mask = sample_holdout_mask(sample.labels, sample.patients, KNN_VALIDATION_FRACTION, rng)
        train_count, validation_count = (~validation_mask).sum(), validation_mask.sum()
        if train_count < NEIGHBOUR_COUNT or validation_count == 0:
            raise EvoslideError(
                f"The paper's 3-NN fitness needs at least three training slides and one validation slide; got "
                f"{train_count} and {validation_count}. Add patients, or use the default preset."
            )
        self.sample = sample
        self.validation_mask = validation_mask

    @cached_property
    def _coarse_fitness(self) -> SubsetFitness:
        return create_knn_fitness(self.sample.rows, self.sample.labels, self.validation_mask)

    def create_coarse_fitness(self, run_index: int) -> SubsetFitness:
        return self._coarse_fitness

    def create_fine_fitness(self, features: Ints) -> SubsetFitness:
        return create_knn_fitness(self.sample.rows[:, features], self.sample.labels, self.validation_mask)

    def choose_size(self, coarse_runs: Sequence[SubsetSearchResult]) -> None:
        return None


class SeparationCriterion:
    """The default criterion: Mahalanobis separation. Each coarse run holds out patients, who choose the size."""

    def __init__(self, sample: Sample, validation_mask: Mask | None, seed: int) -> None:
        self.validation_mask = np.zeros(len(sample.rows), bool) if validation_mask is None else validation_mask
        mean, std = compute_mean_std(sample.rows[~self.validation_mask])
        self.sample = sample.standardise(mean, std)
        self.seed = seed

    def create_coarse_fitness(self, run_index: int) -> SubsetFitness:
        return _create_separation_fitness(self.sample.take(~self._draw_holdout_mask(run_index)))

    def create_fine_fitness(self, features: Ints) -> SubsetFitness:
        return _create_separation_fitness(self._take_features(features).take(~self.validation_mask))

    def choose_size(self, coarse_runs: Sequence[SubsetSearchResult]) -> int | None:
        """Return the largest size, unless the size with the lowest held-out loss beats it by MIN_GAIN_Z.

        Choosing the smallest size that is not significantly worse costs a point of F1, and more at an unseen site.
        """
        sizes = sorted(set.intersection(*(set(run.best_by_size) for run in coarse_runs)))
        row_count = len(self.sample.rows)
        loss_sums, holdout_counts = np.zeros((len(sizes), row_count)), np.zeros(row_count)
        for run_index, run in enumerate(coarse_runs):
            holdout_mask = self._draw_holdout_mask(run_index)
            loss_sums[:, holdout_mask] += self._compute_holdout_losses(run, sizes, holdout_mask)
            holdout_counts += holdout_mask
        scored_mask = holdout_counts > 0
        if not sizes or not scored_mask.any():
            return None

        losses = loss_sums[:, scored_mask] / holdout_counts[scored_mask]
        weights = compute_balanced_weights(self.sample.labels[scored_mask])
        best_index = int(np.argmin(losses @ weights))
        gain_z_score = compute_gain_z_score(losses[-1] - losses[best_index], weights, self.sample.patients[scored_mask])
        return sizes[best_index] if gain_z_score > MIN_GAIN_Z else sizes[-1]

    def _draw_holdout_mask(self, run_index: int) -> Mask:
        """Return the rows that a coarse run does not fit on: the validation rows, and its random hold-out."""
        train_mask = ~self.validation_mask
        labels, patients = self.sample.labels[train_mask], self.sample.patients[train_mask]
        rng = create_rng(self.seed, "resample", run_index)
        holdout_mask = self.validation_mask.copy()
        holdout_mask[train_mask] = sample_holdout_mask(labels, patients, HOLDOUT_FRACTION, rng)
        return holdout_mask

    def _take_features(self, features: Ints) -> Sample:
        return replace(self.sample, rows=self.sample.rows[:, features])

    def _compute_holdout_losses(self, run: SubsetSearchResult, sizes: Sequence[int], holdout_mask: Mask) -> Floats:
        """Return the Brier losses (sizes, held-out rows) of LDA on the run's best subset of each size."""
        used_features = np.unique([feature for subset in run.best_by_size.values() for feature in subset.features])
        sample = self._take_features(used_features)
        class_means, scatter = _create_separation_fitness(sample.take(~holdout_mask))
        holdout_rows = np.flatnonzero(holdout_mask)
        losses = np.empty((len(sizes), len(holdout_rows)))
        for size_index, size in enumerate(sizes):
            columns = np.searchsorted(used_features, run.best_by_size[size].features)
            coefficients = np.linalg.solve(scatter[np.ix_(columns, columns)], class_means[columns])
            offsets = (coefficients * class_means[columns]).sum(axis=0) / 2
            logits = sample.rows[np.ix_(holdout_rows, columns)] @ coefficients - offsets
            losses[size_index] = compute_brier_losses(sample.labels[holdout_mask], softmax(logits))
        return losses


def _create_separation_fitness(sample: Sample) -> SeparationFitness:
    class_means, scatter = compute_class_scatter(sample)
    return SeparationFitness(np.ascontiguousarray(class_means.T, np.float64), shrink_scatter(scatter, SHRINKAGE))


CRITERIA: dict[CriterionName, Callable[[Sample, Mask | None, int], Criterion]] = {
    "knn": KnnCriterion,
    "separation": SeparationCriterion,
}
