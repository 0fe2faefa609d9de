"""Calibration of a head's outputs, and the predictions that evaluation scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from evoslide.utils.arrays import Floats, Ints, Mask

ABSENT_LOGIT = -1e4  # of a class that is absent from the training set


@dataclass(frozen=True)
class Calibration:
    """An invertible affine map of a head's outputs. The decision rule inverts it, so it changes no decision."""

    temperature: float = 1.0
    offsets: Floats | None = None  # (outputs,)
    matrix: Floats | None = None  # (outputs, outputs); only with `offsets`

    def apply(self, outputs: Floats) -> Floats:
        """Calibrate `outputs` (cases, outputs). Those that are `ABSENT_LOGIT` remain so."""
        scaled = outputs / self.temperature
        if self.offsets is None:
            return scaled
        if self.matrix is not None:
            scaled = scaled @ self.matrix
        return np.where(outputs == ABSENT_LOGIT, ABSENT_LOGIT, scaled + self.offsets)

    def invert(self, outputs: Floats) -> Floats:
        """Undo `apply`, apart from the temperature, on which no decision depends."""
        outputs = outputs if self.offsets is None else outputs - self.offsets
        return outputs if self.matrix is None else np.linalg.solve(self.matrix.T, outputs.T).T


@dataclass(frozen=True)
class Predictions:
    """One method's predictions of held-out cases."""

    values: Floats  # (cases, outputs), such as calibrated probabilities
    decision_scores: Floats  # (cases, outputs): the input of `Task.compute_decisions`
    folds: Ints  # (cases,): the index of the model that predicted the case

    @classmethod
    def from_values(cls, values: Floats, decision_scores: Floats | None = None) -> Self:
        """Wrap one model's `values`, which are also the default `decision_scores`."""
        return cls(values, values if decision_scores is None else decision_scores, np.zeros(len(values), np.int64))

    @classmethod
    def from_folds(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, each of which is from one model."""
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.decision_scores for part in parts]),
            np.repeat(np.arange(len(parts)), [len(part.values) for part in parts]),
        )

    def take(self, selector: Mask | Ints) -> Predictions:
        """Return the cases that a mask or an array of indices selects."""
        return Predictions(self.values[selector], self.decision_scores[selector], self.folds[selector])

    def average_groups(self, groups: Ints) -> Predictions:
        """Return the mean of each of `groups` (cases,), which are numbered without gaps and lie within one fold."""
        _, first_indices, sizes = np.unique(groups, return_index=True, return_counts=True)

        def average_rows(rows: Floats) -> Floats:
            # Averaging differences keeps equal rows exactly equal, so that rounding breaks no tie in a ranking.
            first_rows = rows[first_indices]
            sums = np.column_stack([np.bincount(groups, column) for column in (rows - first_rows[groups]).T])
            return np.asarray(first_rows + sums / sizes[:, None])

        return Predictions(average_rows(self.values), average_rows(self.decision_scores), self.folds[first_indices])
