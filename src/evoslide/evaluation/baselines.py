"""What plain methods predict on the same split. They read each slide's mean vector."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.schemes import Split
from evoslide.heads.head import supports_task
from evoslide.heads.inputs import HeadConfig
from evoslide.reduction.baselines import BASELINE_REDUCERS
from evoslide.reduction.code import Code
from evoslide.tasks.predictions import Calibration, Predictions
from evoslide.training.calibration import fit_calibration
from evoslide.training.config import DEFAULT_CODE_SIZE, TrainingConfig
from evoslide.training.inner_validation import create_holdout_masks, split_cases
from evoslide.training.predictor import get_head_input
from evoslide.training.samples import create_slide_sample
from evoslide.training.stages import fit_slide_head
from evoslide.utils.arrays import Floats

MODEL_NAME = "evoslide"  # among the methods of comparison.csv
MEAN_POOLING_NAME = "mean_pooling"  # the model's own method on slide means
EQUAL_SIZE_BASELINES = ("pca", "fscore", "random", "lda")
CURVE_SIZES = (1, 2, 4, 8, 16, 32)
METHOD_TITLES = {
    MODEL_NAME: "This model",
    MEAN_POOLING_NAME: "Mean pooling",
    "majority": "Majority class",
    "hospital": "Hospital alone",
    "full_knn": "All features, 3-NN",
    "full_logistic": "All features, logistic",
    "pca": "PCA",
    "fscore": "Top F-scores",
    "random": "Random features",
    "lda": "Shrinkage LDA",
}


@dataclass(frozen=True)
class MethodResult:
    """One method's results on one split's test cases."""

    predictions: Predictions
    code_size: int
    decisions_by_size: dict[int, NDArray[Any]] = field(default_factory=dict)  # under the probe head


@dataclass(frozen=True)
class CodeProbe:
    """Scores codes with a simple head under its default config, whatever the model's own preset is."""

    train_cases: LabelledCaseTable
    train_vectors: Floats
    test_vectors: Floats

    def compute_outputs(self, code: Code, head_name: str) -> Floats:
        """Fit the head `head_name` on the training codes, and return its uncalibrated test outputs."""
        head = fit_slide_head(self.train_cases, self.train_vectors, code, HeadConfig(head_name), seed=0)
        return head.compute_outputs(get_head_input(code, head_name, code.transform(self.test_vectors)))

    def decide(self, code: Code, head_name: str) -> NDArray[Any]:
        """Return the decisions that follow from `compute_outputs`."""
        task = self.train_cases.task
        return task.compute_decisions(task.compute_predictions(self.compute_outputs(code, head_name)))


def get_probe_head(config: TrainingConfig) -> str:
    """Return the head under which codes of equal size are compared."""
    return "knn" if config.head.name == "knn" else "logistic"


def run_baselines(
    cases: LabelledCaseTable, split: Split, code_size: int, head_name: str, seed: int
) -> dict[str, MethodResult]:
    """Return each baseline's results on `split`. Baseline codes get the model's `code_size` and `head_name`."""
    task, train_cases, feature_count = cases.task, cases.take(split.train_mask), cases.features.feature_count
    train_sites = None if cases.sites is None else cases.sites[split.train_mask]
    test_sites = None if cases.sites is None else cases.sites[split.test_mask]
    featureless = task.predict_baselines(train_cases.targets, int(split.test_mask.sum()), train_sites, test_sites)
    results = {name: MethodResult(Predictions.from_values(values), 0) for name, values in featureless.items()}

    if code_size == feature_count:  # the model keeps all features
        code_size = min(code_size, CURVE_SIZES[-1])
    probe = CodeProbe(train_cases, train_cases.features.means, cases.features.means[split.test_mask])
    codes = _fit_codes(train_cases, code_size, seed)
    calibrations = _fit_calibrations(split.get_training_cases(cases), code_size, head_name, seed)
    for name, (code, probe_head) in _list_baselines(train_cases, codes, code_size, head_name).items():
        outputs, calibration = probe.compute_outputs(code, probe_head), calibrations[name]
        values = task.compute_predictions(calibration.apply(outputs))
        predictions = Predictions.from_values(values, task.compute_decision_scores(values, calibration))
        decisions_by_size = {}
        if name in codes:
            sizes = set(np.minimum(CURVE_SIZES, codes[name].size).tolist()) - {code.size}
            decisions_by_size = {size: probe.decide(codes[name].truncate(size), head_name) for size in sorted(sizes)}
            decisions_by_size[code.size] = task.compute_decisions(predictions.decision_scores)
        results[name] = MethodResult(predictions, code.size, decisions_by_size)
    return results


def _fit_codes(cases: LabelledCaseTable, code_size: int, seed: int) -> dict[str, Code]:
    """Fit each of `EQUAL_SIZE_BASELINES` to `cases`, with enough dimensions for `code_size` and the size curve."""
    size = max(code_size, min(DEFAULT_CODE_SIZE, cases.features.feature_count))
    sample = create_slide_sample(cases, cases.features.means)
    return {
        name: BASELINE_REDUCERS[name if sample.class_count > 1 else "pca"](sample, size, seed)
        for name in EQUAL_SIZE_BASELINES
    }


def _list_baselines(
    cases: LabelledCaseTable, codes: dict[str, Code], code_size: int, head_name: str
) -> dict[str, tuple[Code, str]]:
    """Return the code and the head's name of each baseline that reads features: all features, then `codes`."""
    identity = Code(cases.features.feature_count, cases.features.feature_count)
    full = {f"full_{name}": (identity, name) for name in ("knn", "logistic") if supports_task(name, cases.task.kind)}
    return full | {name: (code.truncate(min(code_size, code.size)), head_name) for name, code in codes.items()}


def _fit_calibrations(cases: LabelledCaseTable, code_size: int, head_name: str, seed: int) -> dict[str, Calibration]:
    """Calibrate each baseline as the model is calibrated, on inner splits of `cases`."""
    splits = [split_cases(cases, mask) for mask in create_holdout_masks(cases, seed)]
    outputs: dict[str, list[Floats]] = defaultdict(list)
    heads: dict[str, tuple[HeadConfig, int]] = {}
    for train_cases, holdout_cases in splits:
        probe = CodeProbe(train_cases, train_cases.features.means, holdout_cases.features.means)
        codes = _fit_codes(train_cases, code_size, seed)
        for name, (code, probe_head) in _list_baselines(train_cases, codes, code_size, head_name).items():
            heads[name] = HeadConfig(probe_head), code.head_size
            outputs[name].append(probe.compute_outputs(code, probe_head))
    holdouts = [holdout_cases for _, holdout_cases in splits]
    calibrations = {name: fit_calibration(cases, holdouts, outputs[name], *heads[name]) for name in outputs}
    return defaultdict(Calibration, calibrations)
