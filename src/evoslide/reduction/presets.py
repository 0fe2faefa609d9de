"""The values of each preset. The command line's help reads this module, so it imports neither NumPy nor Numba."""

from dataclasses import dataclass
from typing import Literal

from evoslide.evolution.config import FITNESS_NAMES as FITNESS_NAMES

type CriterionName = Literal["separation", "knn"]
type InitialisationName = Literal["closed-form", "random"]

PRESETS = ("default", "paper")

DEFAULT_MUTATION = 0.8
DEFAULT_CROSSOVER = 0.4

# The standard deviation of a projection's residual principal axes, where a discriminant axis has about 1 within a
# class. The two defaults differ on purpose. A trained model's head reads only the discriminant axes, and its search
# needs the others at full scale. An estimator passes every axis to the next model, for which they are mostly noise.
TRAINING_RESIDUAL_WEIGHT = 1.0
ESTIMATOR_RESIDUAL_WEIGHT = 0.01


@dataclass(frozen=True, kw_only=True)
class SelectionPreset:
    """The defaults of feature selection. `SelectionConfig` documents the behaviours."""

    criterion: CriterionName
    max_size: int
    run_count: int
    min_evaluations: int  # a coarse run's budget is the larger of this and `evaluations_per_feature` * features
    evaluations_per_feature: int
    fine_evaluations: int
    patience_fraction: float | None  # of a coarse run's budget; None disables early stopping
    max_pilot_size: int | None  # the largest `max_size` that a pilot run may set; None sets no limit
    local_moves: bool
    pool_size_factor: int
    warm_start: bool
    whiten: bool


@dataclass(frozen=True, kw_only=True)
class ProjectionPreset:
    """The defaults of the evolved projection. `ProjectionConfig` documents the behaviours."""

    initialisation: InitialisationName
    generations: int
    population: int
    batch_size: int
    fitness: str
    patience: int | None  # None disables early stopping
    adaptive: bool


SELECTION_PRESETS = {
    "default": SelectionPreset(
        criterion="separation",
        max_size=16,
        run_count=6,
        min_evaluations=12_000,
        evaluations_per_feature=30,
        fine_evaluations=8_000,
        patience_fraction=0.25,
        max_pilot_size=64,  # the separation fitness is cubic in a subset's size
        local_moves=True,
        pool_size_factor=3,
        warm_start=True,
        whiten=True,
    ),
    "paper": SelectionPreset(
        criterion="knn",
        max_size=50,
        run_count=10,
        min_evaluations=512_000,
        evaluations_per_feature=0,
        fine_evaluations=30_000,
        patience_fraction=None,
        max_pilot_size=None,
        local_moves=False,
        pool_size_factor=0,
        warm_start=False,
        whiten=False,
    ),
}

PROJECTION_PRESETS = {
    "default": ProjectionPreset(
        initialisation="closed-form",
        generations=300,
        population=8,
        batch_size=512,
        fitness="margin",
        patience=100,
        adaptive=True,
    ),
    "paper": ProjectionPreset(
        initialisation="random",
        generations=30_000,
        population=5,
        batch_size=206,
        fitness="silhouette",
        patience=None,
        adaptive=False,
    ),
}
