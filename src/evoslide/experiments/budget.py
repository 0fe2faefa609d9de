"""The computational budget of the experiments: the papers' own, or a reduced one."""

from dataclasses import dataclass, replace
from typing import Self

from evoslide.reduction.presets import PROJECTION_PRESETS, SELECTION_PRESETS
from evoslide.training.config import TRAINING_PRESETS
from evoslide.training.options import TrainingOptions


@dataclass(frozen=True, kw_only=True)
class Budget:
    runs: int  # this and the next four are the training options of the same names
    evaluations: int
    fine_evaluations: int
    generations: int
    epochs: int
    repeats: int  # of the selection experiment
    max_tiles: int | None  # extracted from each slide
    kfv_tile_count: int  # sampled from each bag for the KFV baseline
    max_splits: int | None  # of given splits that are scored one by one
    grid_generation_divisor: int

    def with_overrides(self, options: TrainingOptions, repeats: int | None, max_tiles: int | None) -> Self:
        """Return a copy with the values that the user set in `options`, `repeats` and `max_tiles`."""
        return replace(
            self,
            runs=options.runs or self.runs,
            evaluations=options.evaluations or self.evaluations,
            fine_evaluations=options.fine_evaluations or self.fine_evaluations,
            generations=options.generations or self.generations,
            epochs=options.epochs or self.epochs,
            repeats=repeats or self.repeats,
            max_tiles=max_tiles or self.max_tiles,
        )

    def apply_to(self, options: TrainingOptions) -> TrainingOptions:
        """Return `options` for the paper preset's projection under this budget."""
        return replace(
            options,
            preset="paper",
            method="project",
            runs=self.runs,
            evaluations=self.evaluations,
            fine_evaluations=self.fine_evaluations,
            generations=self.generations,
            epochs=self.epochs,
        )

    def describe(self, has_slides: bool) -> list[str]:
        """Return the report's opening paragraphs. `max_tiles` applies only if the input `has_slides`."""
        max_tiles = self.max_tiles if has_slides else None
        is_full = replace(self, repeats=min(self.repeats, FULL_BUDGET.repeats), max_tiles=max_tiles) == FULL_BUDGET
        tile_limit = f", on at most {max_tiles} tiles per slide" if max_tiles else ""
        return [
            "The papers' full budgets." if is_full else "A reduced budget: these are not the papers' settings in full.",
            f"Selection: {self.repeats} repeats of {self.runs} coarse runs of {self.evaluations:,} candidates and a "
            f"fine run of {self.fine_evaluations:,}. OKEN: {self.generations:,} generations and up to {self.epochs} "
            f"epochs{tile_limit}.",
        ]


FULL_BUDGET = Budget(
    runs=SELECTION_PRESETS["paper"].run_count,
    evaluations=SELECTION_PRESETS["paper"].min_evaluations,
    fine_evaluations=SELECTION_PRESETS["paper"].fine_evaluations,
    generations=PROJECTION_PRESETS["paper"].generations,
    epochs=TRAINING_PRESETS["paper"].head.max_epochs,
    repeats=31,
    max_tiles=None,
    kfv_tile_count=256,
    max_splits=None,
    grid_generation_divisor=1,
)
REDUCED_BUDGET = Budget(
    runs=3,
    evaluations=10_000,
    fine_evaluations=5_000,
    generations=1_000,
    epochs=15,
    repeats=7,
    max_tiles=32,
    kfv_tile_count=32,
    max_splits=3,
    grid_generation_divisor=100,
)
