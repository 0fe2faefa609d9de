"""OKEN's experiments on the search itself: the hyperparameter grid, and the time per generation."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evolution.cluster_fitness import compute_silhouette, sort_by_class
from evoslide.experiments.trials import Checkpoints, Trial
from evoslide.reduction.baselines import fit_pca, fit_shrinkage_lda
from evoslide.reduction.config import ProjectionConfig
from evoslide.reduction.evolved_matrix import evolve_projection
from evoslide.tasks.sample import Sample
from evoslide.training.config import TRAINING_PRESETS, TrainingConfig
from evoslide.training.samples import sample_tile_pool
from evoslide.utils.arrays import ArrayDict, Mask
from evoslide.utils.seeds import create_rng, derive_seed
from evoslide.utils.splits import sample_holdout_mask

CODE_SIZE = TRAINING_PRESETS["paper"].code_size
GRID_POPULATIONS = (5, 10, 15)
GRID_GENERATIONS = (1000, 5000, 15_000, 30_000)
GRID_MUTATIONS = (0.5, 0.6, 0.7, 0.8)
GRID_CROSSOVERS = (0.4, 0.5, 0.6, 0.7)
VALIDATION_FRACTION = 0.25  # of the patients
MIN_GRID_TILES = 40
TIMED_GENERATIONS = 50


@dataclass(frozen=True)
class TilePool:
    sample: Sample
    validation_mask: Mask  # the tiles of held-out patients


@dataclass(frozen=True)
class GridResult:
    train_silhouette: float
    validation_silhouette: float

    def to_arrays(self) -> ArrayDict:
        """Serialise the result under its checkpoint key."""
        return {"silhouettes": np.array([self.train_silhouette, self.validation_silhouette])}

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> Self:
        train_silhouette, validation_silhouette = arrays["silhouettes"]
        return cls(train_silhouette, validation_silhouette)


def sample_tile_pools(
    cases_by_organ: Mapping[str, LabelledCaseTable], config: TrainingConfig, seed: int
) -> dict[str, TilePool]:
    """Return the tile pool of each organ that has enough patients to hold some out."""
    pools = {}
    for organ, cases in cases_by_organ.items():
        rng = create_rng(seed, organ, "grid")
        cases = cases.with_validation(sample_holdout_mask(cases.targets, cases.groups, VALIDATION_FRACTION, rng))
        sample, validation_mask = sample_tile_pool(cases, cases.features.means, config, rng)
        if validation_mask is not None and validation_mask.any():
            pools[organ] = TilePool(sample, validation_mask)
    return pools


def create_grid(generation_divisor: int) -> list[ProjectionConfig]:
    """Return the paper's grid, with its generations divided by `generation_divisor`. Trial keys index this list."""
    points = product(GRID_POPULATIONS, GRID_GENERATIONS, GRID_MUTATIONS, GRID_CROSSOVERS)
    return [
        ProjectionConfig.from_preset(
            "paper",
            size=CODE_SIZE,
            generations=generations // generation_divisor,
            population=population,
            mutation=mutation,
            crossover=crossover,
            residual_weight=0,
        )
        for population, generations, mutation, crossover in points
    ]


def run_grid_point(train_sample: Sample, validation_sample: Sample, config: ProjectionConfig, seed: int) -> GridResult:
    """Evolve a projection on `train_sample`, and return the silhouette of both samples' codes."""
    code = evolve_projection(train_sample, None, config, seed).code

    def score_sample(sample: Sample) -> float:
        return compute_silhouette(*sort_by_class(code.transform(sample.rows), sample.labels))

    return GridResult(score_sample(train_sample), score_sample(validation_sample))


def create_grid_trials(pools: Mapping[str, TilePool], grid: Sequence[ProjectionConfig], seed: int) -> Iterator[Trial]:
    """Yield a trial for each organ and point of `grid`, on a tenth of the organ's training tiles."""
    for organ, pool in pools.items():
        sample, mask = pool.sample, pool.validation_mask
        train_indices = create_rng(seed, organ, "tenth").permutation(np.flatnonzero(~mask))
        train_indices = train_indices[: max(MIN_GRID_TILES, len(train_indices) // 10)]
        train_sample = sample.take(np.isin(np.arange(len(mask)), train_indices))
        validation_sample = Sample(sample.rows[mask], sample.labels[mask], sample.patients[mask])
        seconds_per_evaluation = 3e-6 + sample.rows.shape[1] * 1.5e-8
        for index, config in enumerate(grid):
            run = partial(run_grid_point, train_sample, validation_sample, config, derive_seed(seed, organ))
            yield Trial(("grid", organ, index), run, config.generations * config.population * seconds_per_evaluation)


def tabulate_grid(organs: Sequence[str], grid: Sequence[ProjectionConfig], checkpoints: Checkpoints) -> pd.DataFrame:
    """Return the silhouettes of each organ at each point of `grid`."""
    rows = []
    for organ in organs:
        for index, config in enumerate(grid):
            result = GridResult.from_arrays(checkpoints["grid", organ, index])
            row = {
                "organ": organ,
                "population": config.population,
                "generations": config.generations,
                "mutation": config.mutation,
                "crossover": config.crossover,
                "training_silhouette": result.train_silhouette,
                "held_out_silhouette": result.validation_silhouette,
            }
            rows.append(row)
    return pd.DataFrame(rows)


def measure_generation_times(pools: Mapping[str, TilePool]) -> pd.DataFrame:
    """Time one generation, PCA and LDA on each organ's training tiles. Call this while no trial is running."""
    config = ProjectionConfig.from_preset("paper", size=CODE_SIZE, generations=TIMED_GENERATIONS, residual_weight=0)
    rows = []
    for organ, pool in pools.items():
        sample = pool.sample.take(~pool.validation_mask)
        seconds_by_variant = {
            "One generation": _time_call(partial(evolve_projection, sample, None, config, 0)) / TIMED_GENERATIONS,
            "PCA, whole": _time_call(partial(fit_pca, sample, CODE_SIZE, 0)),
            "LDA, whole": _time_call(partial(fit_shrinkage_lda, sample, CODE_SIZE, 0)),
        }
        rows += [{"organ": organ, "variant": name, "ms": 1e3 * seconds} for name, seconds in seconds_by_variant.items()]
    return pd.DataFrame(rows)


def _time_call(function: Callable[[], object]) -> float:
    """Return the seconds that `function` takes after one warm-up call."""
    function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
