"""A preset and the user's overrides, resolved into the concrete settings of each method."""

from dataclasses import dataclass, replace
from typing import Self

from evoslide.evolution.config import FITNESS_NAMES, EvolutionConfig, SubsetSearchConfig
from evoslide.reduction.presets import (
    DEFAULT_CROSSOVER,
    DEFAULT_MUTATION,
    PROJECTION_PRESETS,
    SELECTION_PRESETS,
    CriterionName,
    InitialisationName,
)

FINE_POOL_SIZE = 30  # the minimum number of frequent features that enter the fine stage: the paper's NFF
MAX_PILOT_EVALUATIONS = 20_000


@dataclass(frozen=True)
class PilotConfig:
    """The settings of the unconstrained run whose best subset sets `max_size`."""

    evaluations: int
    size_limit: int  # the largest `max_size` that the run may set


@dataclass(frozen=True, kw_only=True)
class SelectionConfig:
    """The resolved settings of `select_features`."""

    criterion: CriterionName  # the fitness, and the rule that chooses a size
    run_count: int  # the number of coarse runs
    coarse: SubsetSearchConfig
    fine: SubsetSearchConfig
    pilot: PilotConfig | None  # None skips the pilot run
    pool_size_factor: int  # the fine stage searches at least this many times `max_size` features
    warm_start: bool  # initialise the fine run with the most frequent features
    whiten: bool  # give the code a metric that whitens it within classes
    size: int | None  # select exactly this many features; None lets the criterion choose
    best_class: int | None  # minimise this class's error; None minimises the mean over classes

    @classmethod
    def from_preset(
        cls,
        preset: str,
        feature_count: int,
        *,
        max_size: int | None = None,
        size: int | None = None,
        runs: int | None = None,
        evaluations: int | None = None,
        fine_evaluations: int | None = None,
        patience: int | None = None,
        best_class: int | None = None,
        pilot: bool = False,
    ) -> Self:
        """Resolve `preset` for data with `feature_count` features. An option left at None takes the preset's value.

        An explicit budget disables the preset's early stopping: `evaluations` in both stages, and
        `fine_evaluations` in the fine stage. An explicit `patience` always applies.
        """
        defaults = SELECTION_PRESETS[preset]
        budget = evaluations or max(defaults.min_evaluations, defaults.evaluations_per_feature * feature_count)
        default_patience = None
        if defaults.patience_fraction and not evaluations:
            default_patience = int(defaults.patience_fraction * budget)
        coarse = SubsetSearchConfig(
            max_size=max(max_size or defaults.max_size, size or 1),
            evaluations=budget,
            patience=patience or default_patience,
            local_moves=defaults.local_moves,
        )
        fine = replace(
            coarse,
            evaluations=fine_evaluations or defaults.fine_evaluations,
            patience=patience if fine_evaluations else coarse.patience,
        )
        pilot_config = PilotConfig(
            evaluations=min(evaluations or MAX_PILOT_EVALUATIONS, MAX_PILOT_EVALUATIONS),
            size_limit=max_size or defaults.max_pilot_size or feature_count,
        )
        return cls(
            criterion=defaults.criterion,
            run_count=runs or defaults.run_count,
            coarse=coarse,
            fine=fine,
            pilot=pilot_config if pilot else None,
            pool_size_factor=defaults.pool_size_factor,
            warm_start=defaults.warm_start,
            whiten=defaults.whiten,
            size=size,
            best_class=best_class,
        )

    @property
    def pool_size(self) -> int:
        """The number of frequent features that enter the fine stage."""
        return max(FINE_POOL_SIZE, self.size or 0, self.pool_size_factor * self.coarse.max_size)

    @property
    def total_evaluations(self) -> int:
        """The budget of the coarse and fine stages together."""
        return self.run_count * self.coarse.evaluations + self.fine.evaluations

    def with_max_size(self, max_size: int) -> Self:
        """Return a copy in which both stages allow `max_size` features, or `size` if that is larger."""
        max_size = max(max_size, self.size or 1)
        return replace(self, coarse=replace(self.coarse, max_size=max_size), fine=replace(self.fine, max_size=max_size))


@dataclass(frozen=True, kw_only=True)
class ProjectionConfig:
    """The resolved settings of `evolve_projection`."""

    initialisation: InitialisationName  # evolve a mixture of closed-form directions, or whole random matrices
    size: int  # the number of output dimensions
    generations: int
    population: int
    batch_size: int  # the number of rows scored in each generation
    fitness: str  # one of FITNESS_NAMES
    patience: int | None  # stop after this many generations without a validation gain; None never stops early
    mutation: float  # a child's probability of mutation
    crossover: float  # a child's probability of crossover
    adaptive: bool  # normalise matrices, align the parents' signs, and tune the mutation step
    residual_weight: float  # the scale of the principal axes that follow the closed-form directions
    always_evolves: bool = True  # otherwise, only if the code has fewer dimensions than the closed form has axes

    @classmethod
    def from_preset(
        cls,
        preset: str,
        *,
        size: int,
        generations: int | None = None,
        population: int | None = None,
        batch_size: int | None = None,
        fitness: str | None = None,
        patience: int | None = None,
        mutation: float = DEFAULT_MUTATION,
        crossover: float = DEFAULT_CROSSOVER,
        residual_weight: float,
        always_evolves: bool = True,
    ) -> Self:
        """Resolve `preset`. An option left at None takes the preset's value.

        An explicit `generations` disables the preset's early stopping. An explicit `patience` always applies.
        """
        defaults = PROJECTION_PRESETS[preset]
        return cls(
            initialisation=defaults.initialisation,
            size=size,
            generations=generations or defaults.generations,
            population=population or defaults.population,
            batch_size=batch_size or defaults.batch_size,
            fitness=fitness or defaults.fitness,
            patience=patience or (None if generations else defaults.patience),
            mutation=mutation,
            crossover=crossover,
            adaptive=defaults.adaptive,
            residual_weight=residual_weight,
            always_evolves=always_evolves,
        )

    def to_evolution_config(self) -> EvolutionConfig:
        """Return the kernel's settings, as Python scalars so that Numba compiles one signature."""
        return EvolutionConfig(
            fitness_index=FITNESS_NAMES.index(self.fitness),
            batch_size=int(self.batch_size),
            crossover=float(self.crossover),
            mutation=float(self.mutation),
            adaptive=self.adaptive,
        )
