"""From labelled cases to a predictor. Every choice is made here, on the given cases and no others."""

from dataclasses import dataclass, replace

from evoslide.data.case_table import LabelledCaseTable
from evoslide.heads.head import HEADS
from evoslide.heads.inputs import HeadConfig
from evoslide.pooling.mean import MeanPooling
from evoslide.tasks.predictions import Calibration
from evoslide.training.calibration import fit_calibration
from evoslide.training.codes import CodeFitResult, fit_pooled_code, fit_unsupervised_code
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.inner_validation import create_holdout_masks
from evoslide.training.model_selection import Candidate, choose_candidate
from evoslide.training.pooling_selection import choose_pooling
from evoslide.training.predictor import Predictor
from evoslide.training.stages import fit_head, fit_slide_head
from evoslide.utils.seeds import create_rng, derive_seed
from evoslide.utils.splits import sample_holdout_mask
from evoslide.utils.workers import limit_blas_threads

EARLY_STOPPING_FRACTION = 0.15  # of the patients, for a neural head


@dataclass(frozen=True)
class TrainingResult:
    predictor: Predictor
    code_fit: CodeFitResult


def train(
    cases: LabelledCaseTable, config: TrainingConfig, seed: int, context: ExecutionContext | None = None
) -> TrainingResult:
    """Fit pooling, code, head and calibration to `cases`. Folds and the final model both call this."""
    context = context or ExecutionContext()
    with limit_blas_threads():
        if cases.task.is_learnable(cases.targets[cases.train_mask]):
            return _train_supervised(cases, config, seed, context)
        return _train_unsupervised(cases, config, seed, context)


def _train_supervised(
    cases: LabelledCaseTable, config: TrainingConfig, seed: int, context: ExecutionContext
) -> TrainingResult:
    reads_tiles = HEADS[config.head.name].reads_tiles
    if reads_tiles and cases.validation_mask is None:
        # The early-stopping patients are set aside first, so that the code is not fitted on them either.
        rng = create_rng(seed, "stop")
        cases = cases.with_validation(sample_holdout_mask(cases.strata, cases.groups, EARLY_STOPPING_FRACTION, rng))
    choice_fraction, head_fraction = (0.1, 0.7) if reads_tiles else (0.6, 0.0)  # of the progress bar

    holdout_masks = create_holdout_masks(cases, seed)
    pooling_choice = choose_pooling(cases, config.poolings, holdout_masks, seed)
    if config.inner_validation:
        candidate, calibration = choose_candidate(
            cases, holdout_masks, pooling_choice.inner_poolings, config, seed, context.for_step(choice_fraction)
        )
    else:
        candidate, calibration, choice_fraction = Candidate(config.methods[0]), Calibration(), 0.0

    pooling = pooling_choice.pooling
    code_context = context.for_step(1 - choice_fraction - head_fraction)
    code_fit = fit_pooled_code(candidate.method, cases, pooling, config, derive_seed(seed, "code"), code_context)
    code = code_fit.code
    if candidate.head_size:
        code = replace(code, head_size=min(candidate.head_size, code.head_size))
    if reads_tiles and (directions := pooling.get_directions()) is not None:
        code = code.with_trailing_axes(directions, pooling.pool_for_head(cases.features)[cases.train_mask])
    head = fit_head(cases, pooling, code, config, seed, context.for_step(head_fraction))
    predictor = Predictor(cases.task, candidate.method, pooling, code, head)
    if reads_tiles and config.inner_validation:
        # A network is too costly to train again, so it is calibrated on its early-stopping patients.
        holdouts = [] if cases.validation_mask is None else [cases.take(cases.validation_mask)]
        outputs = [predictor.compute_outputs(holdout.features) for holdout in holdouts]
        calibration = fit_calibration(cases, holdouts, outputs, config.head, code.head_size)
    return TrainingResult(replace(predictor, calibration=calibration), code_fit)


def _train_unsupervised(
    cases: LabelledCaseTable, config: TrainingConfig, seed: int, context: ExecutionContext
) -> TrainingResult:
    """Fit a code for search, under a constant head."""
    pooling, vectors = MeanPooling(), cases.features.means
    code_fit = fit_unsupervised_code(cases, vectors, config)
    head = fit_slide_head(cases, vectors, code_fit.code, HeadConfig(), seed)
    context.on_progress(1)
    return TrainingResult(Predictor(cases.task, code_fit.method, pooling, code_fit.code, head), code_fit)
