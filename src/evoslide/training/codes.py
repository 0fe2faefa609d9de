"""Fitting each method's code to labelled cases."""

from dataclasses import dataclass, replace

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.pooling.pooling import Pooling
from evoslide.reduction.baselines import BASELINE_REDUCERS
from evoslide.reduction.code import Code
from evoslide.reduction.evolved_matrix import ProjectionResult, evolve_projection
from evoslide.reduction.selection import SelectionResult, select_features
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.samples import create_slide_sample, create_tiled_sample, sample_tile_pool
from evoslide.utils.arrays import Floats
from evoslide.utils.seeds import create_rng


@dataclass(frozen=True)
class CodeFitResult:
    method: str
    code: Code
    selection: SelectionResult | None = None
    projection: ProjectionResult | None = None

    def get_code(self, size: int) -> Code | None:
        """Return the code of dimension `size` that the same fit supplies, if there is one."""
        if self.selection:
            subset = self.selection.best_by_size.get(size)
            return Code.from_support(subset.features) if subset else None
        return self.code.truncate(size) if self.code.matrix is not None and size <= self.code.size else None


def fit_pooled_code(
    method: str,
    cases: LabelledCaseTable,
    pooling: Pooling,
    config: TrainingConfig,
    seed: int,
    context: ExecutionContext,
) -> CodeFitResult:
    """Fit the code of `method` to `cases` under `pooling`, which was fitted on their training rows."""
    vectors = pooling.pool_for_code(cases.features)
    result = fit_code(method, cases, vectors, config, seed, context)
    detectors = pooling.get_detectors()
    if method != "project" or detectors is None or config.fits_on_tile_pool:
        return result
    return replace(result, code=result.code.blend_with(detectors, vectors[cases.train_mask]))


def fit_code(
    method: str, cases: LabelledCaseTable, vectors: Floats, config: TrainingConfig, seed: int, context: ExecutionContext
) -> CodeFitResult:
    """Fit the code of `method` to `cases`, whose pooled `vectors` are (cases, features)."""
    if method == "select":
        return _fit_selection(cases, vectors, config, seed, context)
    if config.fits_on_tile_pool and method != "full":
        sample, validation_mask = sample_tile_pool(cases, vectors, config, create_rng(seed, "pool"))
    elif method == "project" or config.tumour_only:
        sample, validation_mask = create_tiled_sample(cases, vectors, config), cases.validation_mask
    else:
        sample, validation_mask = create_slide_sample(cases, vectors), cases.validation_mask
    if method == "project":
        projection = evolve_projection(
            sample, validation_mask, config.projection, seed, context.on_progress, cases.task.fit_directions
        )
        return CodeFitResult(method, projection.code, projection=projection)
    if validation_mask is not None:
        sample = sample.take(~validation_mask)
    code = BASELINE_REDUCERS[method](sample, config.code_size, seed)
    context.on_progress(1)
    return CodeFitResult(method, code)


def _fit_selection(
    cases: LabelledCaseTable, vectors: Floats, config: TrainingConfig, seed: int, context: ExecutionContext
) -> CodeFitResult:
    selection_config = config.selection
    names = [cases.task.stratum_names[stratum].casefold() for stratum in np.unique(cases.strata)]
    if config.best_for and config.best_for.casefold() in names:
        selection_config = replace(selection_config, best_class=names.index(config.best_for.casefold()))
    selection = select_features(
        create_slide_sample(cases, vectors),
        cases.validation_mask,
        selection_config,
        seed,
        context.jobs,
        context.checkpoint_directory,
        context.on_progress,
    )
    return CodeFitResult("select", selection.code, selection=selection)


def fit_unsupervised_code(cases: LabelledCaseTable, vectors: Floats, config: TrainingConfig) -> CodeFitResult:
    """Fit PCA, for cases whose targets do not vary. The code then serves only search."""
    sample = create_slide_sample(cases, vectors)
    return CodeFitResult("pca", BASELINE_REDUCERS["pca"](sample, config.unsupervised_size, 0))
