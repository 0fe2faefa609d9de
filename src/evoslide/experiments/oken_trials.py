"""The trials that train one of OKEN's variants and predict a test set."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.schemes import Split
from evoslide.experiments.oken_variants import EXTERNAL_SET, MAIN_SET, CasesBySet, Variant
from evoslide.experiments.trials import Trial
from evoslide.tasks.predictions import Predictions
from evoslide.training.config import TrainingConfig
from evoslide.training.cost import estimate_training_seconds
from evoslide.training.options import TrainingOptions
from evoslide.training.train import train
from evoslide.utils.arrays import ArrayDict, Floats
from evoslide.utils.seeds import derive_seed

type SplitsByOrgan = Mapping[str, Sequence[Split]]

TIMED_PREDICTION_COUNT = 10
EXTERNAL_SPLIT_NAME = "\toutside"  # in trial keys; the tab distinguishes it from any given split


@dataclass(frozen=True)
class VariantResult:
    predictions: Predictions
    training_seconds: float
    prediction_seconds: Floats  # of each timed prediction of one slide; empty for UMAP

    def to_arrays(self) -> ArrayDict:
        """Serialise the result under its checkpoint keys."""
        return {
            "p": self.predictions.values,
            "decision_scores": self.predictions.decision_scores,
            "training_s": np.array(self.training_seconds),
            "answer_s": self.prediction_seconds,
        }

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> Self:
        predictions = Predictions.from_values(arrays["p"], arrays.get("decision_scores"))
        return cls(predictions, float(arrays["training_s"]), arrays["answer_s"])


def run_variant(
    train_cases: LabelledCaseTable, test_cases: LabelledCaseTable, config: TrainingConfig, seed: int
) -> VariantResult:
    """Train on `train_cases`, time the prediction of one slide, and predict all `test_cases`."""
    start = time.perf_counter()
    predictor = train(train_cases, config, seed).predictor
    training_seconds = time.perf_counter() - start

    durations = []
    if "umap" not in config.methods:
        first_case = test_cases.take(np.arange(len(test_cases)) == 0)
        predictor.predict(first_case.features)  # warm-up
        for _ in range(TIMED_PREDICTION_COUNT):
            start = time.perf_counter()
            predictor.predict(first_case.features)
            durations.append(time.perf_counter() - start)
    return VariantResult(predictor.predict_for_scoring(test_cases.features), training_seconds, np.array(durations))


def create_split_trials(
    variants: Sequence[Variant], cases_by_set: CasesBySet, splits: SplitsByOrgan, options: TrainingOptions, seed: int
) -> Iterator[Trial]:
    """Yield a trial for each variant, organ and split. All variants of a split share its seed."""
    for variant in variants:
        for organ, cases in cases_by_set[variant.feature_set].items():
            config = variant.create_config(options, cases.features.feature_count)
            estimated_seconds = estimate_training_seconds(cases, config)
            for split in splits[organ]:
                train_cases, test_cases = split.get_training_cases(cases), cases.take(split.test_mask)
                run = partial(run_variant, train_cases, test_cases, config, derive_seed(seed, organ, split.name))
                yield Trial(variant.get_trial_key(organ, split.name), run, estimated_seconds)


def create_external_trials(
    variants: Sequence[Variant], cases_by_set: CasesBySet, options: TrainingOptions, seed: int
) -> Iterator[Trial]:
    """Yield a trial for each variant and organ, which trains on the whole cohort and predicts the external one."""
    for variant in variants:
        for organ, test_cases in cases_by_set[EXTERNAL_SET].items():
            train_cases = cases_by_set[MAIN_SET][organ]
            config = variant.create_config(options, test_cases.features.feature_count)
            run = partial(run_variant, train_cases, test_cases, config, derive_seed(seed, organ))
            key = variant.get_trial_key(organ, EXTERNAL_SPLIT_NAME)
            yield Trial(key, run, estimate_training_seconds(train_cases, config))
