"""The interface that each kind of prediction endpoint implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from evoslide.tasks.predictions import Calibration, Predictions
from evoslide.utils.arrays import Floats, Ints, Strings

if TYPE_CHECKING:
    from evoslide.tasks.sample import Sample

type Targets = NDArray[Any]  # (cases, ...), as `Task.encode_targets` returns them
type Columns = dict[str, Any]  # column name to values, as pandas.DataFrame takes them

LABEL_TARGET = "label"


@dataclass(frozen=True)
class Task(ABC):
    """One target of one organ, with everything that training and evaluation need to know about its type.

    A head's raw *outputs*, (cases, output_count), become *predictions* of the same shape, such as probabilities.
    A *decision* is the single value that is reported for a case, such as a class index. It is computed from
    *decision scores*, which are the predictions with their calibration inverted.
    """

    kind: ClassVar[str]  # stored in model files
    primary_metric: ClassVar[str]  # the key of `compute_metrics` that gets confidence intervals; higher is better

    target: str

    # Targets

    @classmethod
    @abstractmethod
    def from_values(cls, target: str, values: Strings) -> Self:
        """Create the task from the sheet's non-missing `values` of the column `target`."""

    @classmethod
    @abstractmethod
    def validate_values(cls, values: Strings, description: str) -> None:
        """Raise `EvoslideError` if `values` cannot be this kind of target. `description` names their column."""

    def normalize_values(self, values: Strings) -> Strings:
        """Spell another cohort's `values` as the training cohort did."""
        return values

    def extend(self, values: Strings) -> Self:
        """Return a task that can also encode another cohort's `values`. Any new outputs come last."""
        return self

    @abstractmethod
    def encode_targets(self, values: Strings) -> Targets:
        """Parse the sheet's `values`, one for each case."""

    @abstractmethod
    def get_strata(self, targets: Targets) -> Ints:
        """Return each case's stratum: an index into `stratum_names`.

        Splits balance the strata, and the evolutionary searches separate them.
        """

    @property
    @abstractmethod
    def stratum_names(self) -> tuple[str, ...]:
        """The display name of each stratum."""

    @property
    @abstractmethod
    def output_names(self) -> tuple[str, ...]:
        """The name of each value that a head computes for a case."""

    @property
    def output_count(self) -> int:
        return len(self.output_names)

    def is_learnable(self, targets: Targets) -> bool:
        """Return whether `targets` vary enough to fit a supervised model."""
        return len(np.unique(self.get_strata(targets))) > 1

    def restrict_outputs(self, targets: Targets) -> tuple[Self, Targets, Ints]:
        """Drop the outputs that `targets` cannot train.

        Returns the reduced task, `targets` encoded for it, and the indices of the outputs that remain.
        """
        return self, targets, np.arange(self.output_count)

    # Training

    @abstractmethod
    def fit_directions(self, sample: Sample) -> Floats:
        """Estimate the directions that a projection starts from: (estimates, directions, features)."""

    @abstractmethod
    def fit_linear_model(self, rows: Floats, targets: Targets, weights: Floats, inverse_penalty: float) -> LinearModel:
        """Fit an L2-regularised linear model to standardised `rows` (cases, features), with one weight a case."""

    @abstractmethod
    def compute_predictions(self, outputs: Floats) -> Floats:
        """Convert a head's outputs to predictions."""

    @abstractmethod
    def compute_losses(self, targets: Targets, predictions: Floats) -> Floats:
        """Return each case's loss, on a scale of about 0 to 1. Model selection minimises its mean."""

    @abstractmethod
    def compute_training_loss(self, targets: Targets, outputs: Floats, weights: Floats) -> tuple[float, Floats]:
        """Return the loss that `fit_linear_model` minimises, summed with `weights`, and its gradient by `outputs`."""

    def fit_temperature(self, targets: Targets, outputs: Floats) -> float:
        """Return the divisor that puts held-out `outputs` on the scale at which candidates' losses are compared."""
        return 1.0

    def fit_calibration(
        self, targets: Targets, outputs: Floats, groups: Ints, train_targets: Targets, class_balance: float | None
    ) -> Calibration:
        """Fit the calibration to the `outputs` of held-out cases, for a population like that of `train_targets`.

        `class_balance` is that of `HeadConfig` if `outputs` are of the linear head on a compact code, or else None.
        """
        return Calibration()

    def compute_decision_scores(self, predictions: Floats, calibration: Calibration) -> Floats:
        """Return the input of `compute_decisions`, for `predictions` that were made under `calibration`."""
        return calibration.invert(predictions)

    # Evaluation

    @abstractmethod
    def compute_decisions(self, decision_scores: Floats) -> NDArray[Any]:
        """Return each case's decision: (cases,)."""

    def decode_decisions(self, decisions: NDArray[Any]) -> NDArray[Any]:
        """Convert `decisions` to the values that users see, such as class names."""
        return decisions

    @abstractmethod
    def compute_metrics(self, targets: Targets, predictions: Predictions) -> dict[str, float]:
        """Return every metric by its key in metrics.json."""

    @abstractmethod
    def compute_primary_metric(self, targets: Targets, decisions: NDArray[Any]) -> float:
        """Return the metric that `primary_metric` names."""

    def draw_patient_weights(self, patient_count: int, resample_count: int, rng: np.random.Generator) -> Floats:
        """Return `Resampling.weights` for `resample_primary_metric`: by default, each patient's number of draws."""
        counts = rng.multinomial(patient_count, np.full(patient_count, 1 / patient_count), resample_count)
        return counts.T.astype(np.float32)

    def resample_primary_metric(self, targets: Targets, decisions: NDArray[Any], resampling: Resampling) -> Floats:
        """Return a pessimistic and an optimistic primary metric for each resample: (2, resamples).

        They give an interval's lower and upper bound. By default they are equal, which is the percentile bootstrap.
        """
        case_indices = np.arange(len(targets))
        resamples = (np.repeat(case_indices, draws[resampling.patients].astype(int)) for draws in resampling.weights.T)
        values = [self.compute_primary_metric(targets[indices], decisions[indices]) for indices in resamples]
        return np.array([values, values])

    def compute_details(self, targets: Targets, predictions: Predictions) -> dict[str, Any]:
        """Return further entries for metrics.json, such as the scores of each class."""
        return {}

    @abstractmethod
    def predict_baselines(
        self, train_targets: Targets, test_count: int, train_sites: Ints | None, test_sites: Ints | None
    ) -> dict[str, Floats]:
        """Return the test predictions of each baseline that reads no features, by the baseline's name."""

    @abstractmethod
    def tabulate_predictions(self, targets: Targets, predictions: Predictions) -> Columns:
        """Return this task's columns of predictions.csv, one of which is `predicted`."""

    @abstractmethod
    def tabulate_figures(self, targets: Targets, predictions: Predictions) -> dict[str, Columns]:
        """Return the data of each figure of held-out predictions, by the figure's name."""

    # Storage

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Serialise the task into a predictor's entry of the model header."""

    @classmethod
    @abstractmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_json`."""


@dataclass(frozen=True)
class Resampling:
    """The bootstrap resamples of one set of cases, which all methods share."""

    patients: Ints  # (cases,): row indices of `weights`
    weights: Floats  # (patients, resamples)
    pseudo_patient_weight: float  # the mean weight of the outcomes that the cases may lack; a patient's is 1
    seed: int  # of the pseudo-patient's weights


@dataclass(frozen=True)
class LinearModel:
    coefficients: Floats  # (outputs, features)
    intercepts: Floats  # (outputs,)

    def compute_outputs(self, rows: Floats) -> Floats:
        """Map `rows` (cases, features) to outputs (cases, outputs)."""
        return rows @ self.coefficients.T + self.intercepts
