"""Choosing the method, the head's input size and the calibration, on inner held-out patients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.heads.head import HEADS
from evoslide.pooling.pooling import Pooling
from evoslide.tasks.predictions import Calibration
from evoslide.training.calibration import fit_calibration
from evoslide.training.codes import fit_pooled_code
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.inner_validation import compute_gain, compute_holdout_losses, split_cases
from evoslide.training.predictor import Predictor
from evoslide.training.stages import fit_slide_head
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.seeds import derive_seed

TRUNCATED_SIZES = (1, 2, 4, 8)  # of a projection, tried as the head's input


@dataclass(frozen=True)
class Candidate:
    method: str
    head_size: int | None = None  # the leading axes that the head reads; None keeps the code's value


def choose_candidate(
    cases: LabelledCaseTable,
    holdout_masks: Sequence[Mask],
    poolings: Sequence[Pooling],
    config: TrainingConfig,
    seed: int,
    context: ExecutionContext,
) -> tuple[Candidate, Calibration]:
    """Return the best candidate among `config.methods` on the held-out rows of `cases`, and its calibration.

    Each of `poolings` was fitted without the matching one of `holdout_masks`. A linear head substitutes for one that
    reads tiles, so the calibration does not apply to the latter.
    """
    if not holdout_masks:
        context.on_progress(1)
        return Candidate(config.methods[0]), Calibration()
    head_config = replace(config.head, name="logistic") if HEADS[config.head.name].reads_tiles else config.head
    direction_count = min(len(np.unique(cases.strata)) - 1, config.code_size)
    truncated_sizes = [size for size in TRUNCATED_SIZES if size < direction_count]
    step_context = context.for_step(1 / (len(holdout_masks) * len(config.methods)))

    outputs: dict[Candidate, list[Floats]] = defaultdict(list)
    input_sizes: dict[Candidate, int] = {}
    for split_index, (holdout_mask, pooling) in enumerate(zip(holdout_masks, poolings, strict=True)):
        train_cases, holdout_cases = split_cases(cases, holdout_mask)
        split_seed = derive_seed(seed, "inner", split_index)
        train_vectors = pooling.pool_for_head(train_cases.features)
        holdout_vectors = pooling.pool(holdout_cases.features)
        for method in config.methods:
            full_code = fit_pooled_code(method, train_cases, pooling, config, split_seed, step_context).code
            codes = {Candidate(method): full_code}
            if method == "project":
                codes |= {Candidate(method, size): full_code.truncate(size) for size in truncated_sizes}
            for candidate, code in codes.items():
                input_sizes[candidate] = code.head_size
                head = fit_slide_head(train_cases, train_vectors, code, head_config, seed)
                predictor = Predictor(cases.task, method, pooling, code, head)
                outputs[candidate].append(predictor.compute_outputs(holdout_cases.features, holdout_vectors))

    holdout = cases.take(np.concatenate([np.flatnonzero(mask) for mask in holdout_masks]))
    chosen = compare_candidates(holdout, {candidate: np.concatenate(parts) for candidate, parts in outputs.items()})
    holdouts = [cases.take(mask) for mask in holdout_masks]
    return chosen, fit_calibration(cases, holdouts, outputs[chosen], head_config, input_sizes[chosen])


def compare_candidates(holdout: LabelledCaseTable, outputs: dict[Candidate, Floats]) -> Candidate:
    """Return the first candidate, unless another's `outputs` (cases, outputs) on `holdout` are clearly better."""
    losses = {candidate: compute_holdout_losses(holdout, values) for candidate, values in outputs.items()}
    preferred = next(iter(losses))
    gains = {candidate: compute_gain(holdout, losses[preferred], losses[candidate]) for candidate in losses}
    best = max(gains, key=lambda candidate: gains[candidate].mean)
    return best if gains[best].is_clear() else preferred
