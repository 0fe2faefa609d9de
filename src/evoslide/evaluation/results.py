"""One organ's finished folds under one scheme, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.baselines import MODEL_NAME
from evoslide.evaluation.fold import FoldResult
from evoslide.evaluation.retrieval_metrics import summarize_retrieval
from evoslide.evaluation.schemes import Scheme
from evoslide.evaluation.scores import PredictionSet, bootstrap_primary_metric, compute_scores
from evoslide.reduction.stability import Stability, compute_stability
from evoslide.tasks.predictions import Predictions
from evoslide.tasks.task import Columns, Task
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.seeds import create_rng


@dataclass(frozen=True)
class CrossValidationResult:
    organ: str
    cases: LabelledCaseTable
    scheme: Scheme
    folds: list[FoldResult]  # one for each split of `scheme`
    final_code_size: int  # of the model that is trained on all of `cases`

    @property
    def task(self) -> Task:
        return self.cases.task

    def _group_folds(self) -> list[Sequence[int]]:
        """Return the indices of the folds that are scored as one."""
        fold_indices = range(len(self.folds))
        return [fold_indices] if self.scheme.pooled else [[index] for index in fold_indices]

    def _get_test_indices(self, fold_indices: Sequence[int]) -> Ints:
        return np.concatenate([np.flatnonzero(self.scheme.splits[index].test_mask) for index in fold_indices])

    def _pool_predictions(self, fold_indices: Sequence[int]) -> PredictionSet:
        test_indices = self._get_test_indices(fold_indices)
        predictions = {
            method: Predictions.from_folds([self.folds[index].methods[method].predictions for index in fold_indices])
            for method in self.folds[0].methods
        }
        return PredictionSet(self.cases.targets[test_indices], self.cases.groups[test_indices], predictions)

    @cached_property
    def _prediction_sets(self) -> list[PredictionSet]:
        return [self._pool_predictions(fold_indices) for fold_indices in self._group_folds()]

    @cached_property
    def _all_predictions(self) -> PredictionSet:
        return self._prediction_sets[0] if self.scheme.pooled else self._pool_predictions(range(len(self.folds)))

    @cached_property
    def resampled(self) -> dict[str, Floats]:
        """Each method's primary metric on the same bootstrap resamples: (2, resamples)."""
        return bootstrap_primary_metric(self.task, self._prediction_sets, create_rng(0, "bootstrap", self.organ))

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each method's code size and metrics.

        `fold_code_size` is the mean over folds. So is a baseline's `code_size`; the model's is that of the final model.
        """
        scores = {}
        for method in self.folds[0].methods:
            fold_code_size = float(np.mean([fold.methods[method].code_size for fold in self.folds]))
            code_size = float(self.final_code_size) if method == MODEL_NAME else fold_code_size
            metrics = compute_scores(self.task, self._prediction_sets, method)
            scores[method] = {"code_size": code_size, **metrics, "fold_code_size": fold_code_size}
        return scores

    @cached_property
    def task_details(self) -> dict[str, Any]:
        """The task's further scores of the model, such as those of each class."""
        pooled = self._all_predictions
        return self.task.compute_details(pooled.targets, pooled.predictions[MODEL_NAME])

    @cached_property
    def retrieval_scores(self) -> dict[str, dict[str, float]]:
        """The retrieval metrics, by search space."""
        return {
            space: summarize_retrieval(np.concatenate([fold.retrieval[space] for fold in self.folds]))
            for space in self.folds[0].retrieval
        }

    @property
    def largest_site_fraction(self) -> float | None:
        sites = self.cases.sites
        if sites is None:
            return None
        site_sizes = np.bincount(sites[sites >= 0])  # an unknown site is -1
        return float(site_sizes.max() / site_sizes.sum())

    @property
    def supports(self) -> list[Ints]:
        """The selected features of each fold whose code is a selection."""
        return [fold.support for fold in self.folds if fold.support is not None]

    @cached_property
    def stability(self) -> Stability | None:
        return compute_stability(self.supports, self.cases.features.feature_count)

    def details_to_json(self) -> dict[str, Any]:
        """Serialise the organ's entries of metrics.json, apart from `methods`."""
        return self.task_details | {
            "search": self.retrieval_scores,
            "largest_hospital_share": self.largest_site_fraction,
            "stability": self.stability and self.stability.to_json(),
            "chosen_methods": [fold.chosen_method for fold in self.folds],
            "chosen_poolings": [fold.chosen_pooling for fold in self.folds],
            "evolution_kept": [fold.evolved for fold in self.folds if fold.evolved is not None],
        }

    def tabulate_figures(self) -> dict[str, Columns]:
        """Return the data of the task's figures, from the model's held-out predictions."""
        pooled = self._all_predictions
        return self.task.tabulate_figures(pooled.targets, pooled.predictions[MODEL_NAME])

    def tabulate_predictions(self) -> pd.DataFrame:
        """Return the organ's rows of predictions.csv."""
        pooled, splits = self._all_predictions, self.scheme.splits
        test_counts = [split.test_mask.sum() for split in splits]
        columns = {
            "slide_id": self.cases.slide_ids[self._get_test_indices(range(len(splits)))],
            "organ": self.organ,
            "fold": np.repeat([split.name for split in splits], test_counts),
            "method": np.repeat([fold.chosen_method for fold in self.folds], test_counts),
            "code_size": np.repeat([fold.methods[MODEL_NAME].code_size for fold in self.folds], test_counts),
        }
        return pd.DataFrame(columns | self.task.tabulate_predictions(pooled.targets, pooled.predictions[MODEL_NAME]))

    def tabulate_size_curve(self) -> pd.DataFrame:
        """Return the primary metric by method and code size, for the sizes that every fold has."""
        rows = []
        for method in sorted(self.folds[0].methods):
            curves = [fold.methods[method].decisions_by_size for fold in self.folds]
            for size in sorted(set.intersection(*map(set, curves))):
                values = []
                for fold_indices, prediction_set in zip(self._group_folds(), self._prediction_sets, strict=True):
                    decisions = np.concatenate([curves[index][size] for index in fold_indices])
                    values.append(self.task.compute_primary_metric(prediction_set.targets, decisions))
                rows.append((self.organ, method, size, float(np.mean(values))))
        return pd.DataFrame(rows, columns=["organ", "method", "size", self.task.primary_metric])
