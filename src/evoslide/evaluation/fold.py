"""One outer fold: train on a split's training rows, and predict its test rows."""

from dataclasses import dataclass, replace

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.baselines import (
    CURVE_SIZES,
    MEAN_POOLING_NAME,
    MODEL_NAME,
    CodeProbe,
    MethodResult,
    get_probe_head,
    run_baselines,
)
from evoslide.evaluation.retrieval_metrics import measure_retrieval
from evoslide.evaluation.schemes import Split
from evoslide.heads.head import HEADS
from evoslide.pooling.mean import MeanPooling
from evoslide.tasks.predictions import Predictions
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.train import train
from evoslide.utils.arrays import ArrayDict, Floats, Ints, select_prefix
from evoslide.utils.workers import limit_blas_threads


@dataclass(frozen=True)
class FoldResult:
    methods: dict[str, MethodResult]  # the model, then the baselines
    chosen_method: str  # of the model's code
    chosen_pooling: str
    retrieval: dict[str, Floats]  # the rows of `measure_retrieval`, for the spaces "code" and "full"
    support: Ints | None  # the selected features, if the code is a selection
    evolved: bool | None  # whether the evolved matrix was kept, if the code is a projection and its search ran

    def to_arrays(self) -> ArrayDict:
        """Serialise the result as a checkpoint."""
        arrays: ArrayDict = {"method": np.array(self.chosen_method), "pooling": np.array(self.chosen_pooling)}
        for name, result in self.methods.items():
            arrays[f"p/{name}"] = result.predictions.values
            arrays[f"decision_scores/{name}"] = result.predictions.decision_scores
            arrays[f"size/{name}"] = np.array(result.code_size)
            arrays |= {f"curve/{name}/{size}": decisions for size, decisions in result.decisions_by_size.items()}
        arrays |= {f"search/{space}": rows for space, rows in self.retrieval.items()}
        if self.support is not None:
            arrays["support"] = self.support
        if self.evolved is not None:
            arrays["evolved"] = np.array(self.evolved)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> FoldResult:
        """Invert `to_arrays`."""
        methods = {}
        for name in dict.fromkeys([MODEL_NAME, *select_prefix(arrays, "p")]):
            curve = {int(size): decisions for size, decisions in select_prefix(arrays, f"curve/{name}").items()}
            predictions = Predictions.from_values(arrays[f"p/{name}"], arrays[f"decision_scores/{name}"])
            methods[name] = MethodResult(predictions, int(arrays[f"size/{name}"]), curve)
        return cls(
            methods=methods,
            chosen_method=str(arrays["method"]),
            chosen_pooling=str(arrays["pooling"]),
            retrieval=select_prefix(arrays, "search"),
            support=arrays.get("support"),
            evolved=bool(arrays["evolved"]) if "evolved" in arrays else None,
        )


def run_fold(
    cases: LabelledCaseTable, split: Split, config: TrainingConfig, seed: int, context: ExecutionContext
) -> FoldResult:
    """Train the model and the baselines on `split` of `cases`, and predict its test rows."""
    training = train(split.get_training_cases(cases), config, seed, context)
    predictor, head_name = training.predictor, get_probe_head(config)
    code, projection = predictor.code, training.code_fit.projection
    with limit_blas_threads():
        baselines = run_baselines(cases, split, code.size, head_name, seed)
        vectors = predictor.pooling.pool(cases.features)
        probe = CodeProbe(cases.take(split.train_mask), vectors[split.train_mask], vectors[split.test_mask])
        predictions = predictor.predict_for_scoring(cases.features.take(split.test_mask), probe.test_vectors)
        decisions_by_size = {}
        for size in CURVE_SIZES:
            if resized_code := training.code_fit.get_code(size):
                decisions_by_size[size] = probe.decide(resized_code, head_name)
        spaces = {"code": code.to_search_space(code.transform(vectors)), "full": cases.features.means}
        retrieval = {name: measure_retrieval(points, cases, split) for name, points in spaces.items()}
    methods = {MODEL_NAME: MethodResult(predictions, code.size, decisions_by_size)}
    if config.learns_pooling and cases.features.has_tiles:
        methods[MEAN_POOLING_NAME] = MethodResult(predictions, code.size)
        if predictor.pooling.name != MeanPooling.name or predictor.reads_tiles:
            methods[MEAN_POOLING_NAME] = _run_mean_pooling(cases, split, config, seed)
    return FoldResult(
        methods=methods | baselines,
        chosen_method=predictor.method,
        chosen_pooling=predictor.pooling.name,
        retrieval=retrieval,
        support=code.support,
        evolved=projection.evolved if projection and len(projection.history) else None,
    )


def _run_mean_pooling(cases: LabelledCaseTable, split: Split, config: TrainingConfig, seed: int) -> MethodResult:
    """Train the model again with mean pooling. The linear head substitutes for a network, which would pool tiles."""
    head = replace(config.head, name="logistic") if HEADS[config.head.name].reads_tiles else config.head
    config = replace(config, poolings=(MeanPooling.name,), head=head)
    predictor = train(split.get_training_cases(cases), config, seed).predictor
    return MethodResult(predictor.predict_for_scoring(cases.features.take(split.test_mask)), predictor.code.size)
