"""Classification: a class for each case."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from evoslide.tasks import reliability
from evoslide.tasks.calibration import fit_calibration, fit_temperature
from evoslide.tasks.predictions import Calibration, Predictions
from evoslide.tasks.task import LABEL_TARGET, Columns, LinearModel, Resampling, Task
from evoslide.utils import limits, metrics, roc
from evoslide.utils.arrays import Floats, Ints, Strings
from evoslide.utils.errors import EvoslideError
from evoslide.utils.logistic import fit_logistic_path

if TYPE_CHECKING:
    from evoslide.tasks.sample import Sample

TIE_TOLERANCE = 1e-9  # relative; applying and inverting a calibration rounds decision scores that were equal


@dataclass(frozen=True)
class Classification(Task):
    """Targets and decisions are indices into `classes`, outputs are logits, and predictions are probabilities."""

    kind = "classification"
    primary_metric = "macro_f1"

    classes: tuple[str, ...]

    @classmethod
    def from_values(cls, target: str, values: Strings) -> Self:
        return cls(target, tuple(np.unique(values).tolist()))

    @classmethod
    def validate_values(cls, values: Strings, description: str) -> None:
        class_count, remedy = len(np.unique(values)), "Name the column of diagnoses with --label."
        limits.require_within(description, class_count, limits.MAX_CLASSES, "classes", remedy)
        if class_count > max(4, len(values) * 0.8):
            raise EvoslideError(f"{description} has nearly a class for each slide. {remedy}")

    def extend(self, values: Strings) -> Self:
        return replace(self, classes=(*self.classes, *sorted(set(values.tolist()) - set(self.classes))))

    def encode_targets(self, values: Strings) -> Ints:
        class_indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([class_indices[value] for value in values.tolist()], np.int64)

    def normalize_values(self, values: Strings) -> Strings:
        """Replace each value that differs from a class only in letter case by that class."""
        spellings = {name.casefold(): name for name in self.classes}
        return np.array([spellings.get(value.casefold(), value) for value in values.tolist()], str)

    def get_strata(self, targets: Ints) -> Ints:
        return targets

    @property
    def stratum_names(self) -> tuple[str, ...]:
        return self.classes

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.classes

    def restrict_outputs(self, targets: Ints) -> tuple[Self, Ints, Ints]:
        present, compact_targets = np.unique(targets, return_inverse=True)
        return replace(self, classes=tuple(self.classes[index] for index in present)), compact_targets, present

    def fit_directions(self, sample: Sample) -> Floats:
        from evoslide.tasks.discriminants import fit_discriminants

        return fit_discriminants(sample)

    def fit_linear_model(self, rows: Floats, targets: Ints, weights: Floats, inverse_penalty: float) -> LinearModel:
        [(coefficients, intercepts)] = fit_logistic_path(rows, targets, weights, [inverse_penalty])
        return LinearModel(coefficients, intercepts)

    def compute_predictions(self, outputs: Floats) -> Floats:
        return metrics.softmax(outputs)

    def compute_losses(self, targets: Ints, predictions: Floats) -> Floats:
        return metrics.compute_brier_losses(targets, predictions)

    def compute_training_loss(self, targets: Ints, outputs: Floats, weights: Floats) -> tuple[float, Floats]:
        from scipy.special import log_softmax

        log_probabilities, one_hot = log_softmax(outputs, axis=1), np.eye(len(self.classes))[targets]
        loss = -weights @ (log_probabilities * one_hot).sum(axis=1)
        return float(loss), weights[:, None] * (np.exp(log_probabilities) - one_hot)

    def fit_temperature(self, targets: Ints, outputs: Floats) -> float:
        return fit_temperature(targets, outputs)

    def fit_calibration(
        self, targets: Ints, outputs: Floats, groups: Ints, train_targets: Ints, class_balance: float | None
    ) -> Calibration:
        prevalences = np.bincount(train_targets, minlength=len(self.classes)) / len(train_targets)
        return fit_calibration(targets, outputs, groups, prevalences, class_balance)

    def compute_decision_scores(self, predictions: Floats, calibration: Calibration) -> Floats:
        if calibration.offsets is None:
            return predictions
        log_probabilities = np.log(np.maximum(predictions, np.finfo(np.float64).tiny))
        return metrics.softmax(calibration.invert(log_probabilities))

    def compute_decisions(self, decision_scores: Floats) -> Ints:
        """Return the first class with the highest score."""
        thresholds = (1 - TIE_TOLERANCE) * decision_scores.max(axis=1, keepdims=True)
        return np.asarray((decision_scores >= thresholds).argmax(axis=1))

    def decode_decisions(self, decisions: Ints) -> Strings:
        return np.array(self.classes)[decisions]

    def _compute_confusion(self, targets: Ints, predictions: Predictions) -> Ints:
        decisions = self.compute_decisions(predictions.decision_scores)
        return metrics.compute_confusion_matrix(targets, decisions, len(self.classes))

    def compute_metrics(self, targets: Ints, predictions: Predictions) -> dict[str, float]:
        """`calibration_error` is that of the worst class, so that many calibrated classes cannot hide one."""
        confusion, probabilities = self._compute_confusion(targets, predictions), predictions.values
        return {
            "macro_f1": float(metrics.compute_macro_f1(confusion)),
            "accuracy": float(confusion.trace() / confusion.sum()),
            "balanced_accuracy": metrics.compute_balanced_accuracy(confusion),
            "auc": metrics.compute_auroc(targets, probabilities, predictions.folds),
            "brier": float(self.compute_losses(targets, probabilities).mean()),
            "calibration_error": float(reliability.compute_calibration_errors(targets, probabilities).max()),
            "calibration_slope": reliability.compute_calibration_slope(targets, probabilities, predictions.folds),
        }

    def compute_primary_metric(self, targets: Ints, decisions: Ints) -> float:
        return float(metrics.compute_macro_f1(metrics.compute_confusion_matrix(targets, decisions, len(self.classes))))

    def draw_patient_weights(self, patient_count: int, resample_count: int, rng: np.random.Generator) -> Floats:
        """Draw the weights of a Bayesian bootstrap, under which no resample lacks a rare class."""
        return rng.standard_exponential((patient_count, resample_count), np.float32)

    def resample_primary_metric(self, targets: Ints, decisions: Ints, resampling: Resampling) -> Floats:
        from evoslide.tasks.f1_resampling import resample_macro_f1

        return resample_macro_f1(targets, decisions, resampling)

    def compute_details(self, targets: Ints, predictions: Predictions) -> dict[str, Any]:
        confusion = self._compute_confusion(targets, predictions)
        f1 = metrics.compute_class_f1(confusion)
        with np.errstate(invalid="ignore"):
            precision = confusion.diagonal() / confusion.sum(axis=0)
            recall = confusion.diagonal() / confusion.sum(axis=1)
        calibration_errors = reliability.compute_calibration_errors(targets, predictions.values)
        class_scores = {}
        for index, name in enumerate(self.classes):
            class_scores[name] = {
                "f1": float(f1[index]),
                "precision": float(precision[index]),
                "recall": float(recall[index]),
                "auc": roc.compute_class_auroc(targets == index, predictions.values[:, index], predictions.folds),
                "prevalence": float((targets == index).mean()),
                "mean_probability": float(predictions.values[:, index].mean()),
                "calibration_error": float(calibration_errors[index]),
            }
        return {"classes": class_scores}

    def predict_baselines(
        self, train_targets: Ints, test_count: int, train_sites: Ints | None, test_sites: Ints | None
    ) -> dict[str, Floats]:
        """Predict the class frequencies of all training cases, and those of the test case's site."""
        prior = np.bincount(train_targets, minlength=len(self.classes)) / len(train_targets)
        baselines: dict[str, Floats] = {"majority": np.tile(prior, (test_count, 1))}
        if train_sites is not None and test_sites is not None:
            site_counts = np.tile(prior, (max(train_sites.max(), test_sites.max()) + 2, 1))
            is_known = train_sites >= 0  # an unknown site is -1, which indexes the last row: the prior
            np.add.at(site_counts, (train_sites[is_known], train_targets[is_known]), 1)
            baselines["hospital"] = (site_counts / site_counts.sum(axis=1, keepdims=True))[test_sites]
        return baselines

    def tabulate_predictions(self, targets: Ints, predictions: Predictions) -> Columns:
        decisions = self.compute_decisions(predictions.decision_scores)
        columns = {"label": self.decode_decisions(targets), "predicted": self.decode_decisions(decisions)}
        return columns | {f"p_{name}": column for name, column in zip(self.classes, predictions.values.T, strict=True)}

    def tabulate_figures(self, targets: Ints, predictions: Predictions) -> dict[str, Columns]:
        class_count = len(self.classes)
        figures: dict[str, Columns] = {}
        figures["confusion"] = {
            "label": np.repeat(self.classes, class_count),
            "predicted": np.tile(self.classes, class_count),
            "slides": self._compute_confusion(targets, predictions).ravel(),
        }
        if (roc_curves := self._tabulate_roc_curves(targets, predictions))["class"]:
            figures["roc"] = roc_curves
        figures["calibration"] = self._tabulate_calibration_curves(targets, predictions.values)
        return figures

    def _tabulate_roc_curves(self, targets: Ints, predictions: Predictions) -> Columns:
        columns: Columns = {"class": [], "false_positive": [], "true_positive": []}
        for index in np.unique(targets):
            curve = roc.compute_roc_curve(targets == index, predictions.values[:, index], predictions.folds)
            false_positive_rates, true_positive_rates = curve
            columns["class"] += [self.classes[index]] * len(false_positive_rates)
            columns["false_positive"] += false_positive_rates.tolist()
            columns["true_positive"] += true_positive_rates.tolist()
        return columns

    def _tabulate_calibration_curves(self, targets: Ints, probabilities: Floats) -> Columns:
        columns: Columns = {"confidence": [], "share_right": [], "slides": [], "class": []}
        for index, name in enumerate(self.classes):
            predicted, observed, sizes = reliability.compute_calibration_bins(targets == index, probabilities[:, index])
            columns["confidence"] += predicted.tolist()
            columns["share_right"] += observed.tolist()
            columns["slides"] += sizes.tolist()
            columns["class"] += [name] * len(sizes)
        return columns

    def to_json(self) -> dict[str, Any]:
        return {"classes": list(self.classes)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(LABEL_TARGET, tuple(stored["classes"]))
