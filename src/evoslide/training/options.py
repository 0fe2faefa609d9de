"""The training options as a user gives them. The command line's help reads this module, so it must import quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from evoslide.reduction.presets import DEFAULT_CROSSOVER, DEFAULT_MUTATION, FITNESS_NAMES, PRESETS
from evoslide.utils.errors import EvoslideError, require_choice, require_integers
from evoslide.utils.options import define_option

METHODS = ("auto", "select", "project", "pca", "fscore", "lda", "full")
AUTO_POOLINGS = ("mean", "focal", "attention")
TUMOUR_METHODS = ("auto", "project", "pca", "lda")  # those that can be fitted on tumour tiles

_define = partial(define_option, section="Training")
_define_budget = partial(define_option, section="Budgets")


@dataclass(frozen=True)
class TrainingOptions:
    """None takes the preset's value. `TrainingConfig.from_options` resolves these."""

    method: str = _define("auto, select or project; or a baseline code: pca, fscore, lda or full.", "auto")
    preset: str = _define("default, or paper: the algorithm as published.", "default")
    pooling: str | None = _define("auto (default), or the weighting of tiles: mean, focal or attention.")
    max_size: int | None = _define("The maximum dimension of the slide code (16).")
    size: int | None = _define("The exact dimension of the slide code.")
    head: str | None = _define("logistic, knn, tree, forest, svm, xgboost, cnn1d, cnn2d, gcnn, mil, transmil or clam.")
    best_for: str | None = _define("Keep the feature subset that is best for this diagnosis.")
    pilot: bool = _define("Let an uncapped run set the maximum number of features.", False)
    fitness: str | None = _define(f"The fitness of a projection: {', '.join(FITNESS_NAMES)}.")
    population: int | None = _define("The number of matrices in a generation.")
    mutation: float = _define("A matrix's probability of mutation.", DEFAULT_MUTATION)
    crossover: float = _define("A matrix's probability of crossover.", DEFAULT_CROSSOVER)
    patience: int | None = _define("Stop a search after this many candidates or generations without a gain.")
    outlines: Path | None = _define("A directory of tumour annotations, named <slide id>.geojson.")
    tumour_classes: str | None = _define("The annotation classes that are tumour, separated by commas.")
    tumour: Path | None = _define("A tile classifier from `evoslide tumour`.")
    runs: int | None = _define_budget("The number of coarse runs of selection.")
    evaluations: int | None = _define_budget("The number of candidates in a coarse run.")
    fine_evaluations: int | None = _define_budget("The number of candidates in the fine run.")
    generations: int | None = _define_budget("The number of generations of the projection.")
    epochs: int | None = _define_budget("The maximum number of epochs of a neural head.")
    augment: bool = True  # use the bags' augmented views; only OKEN's ablation turns it off

    @property
    def requests_evolved_projection(self) -> bool:
        """Whether an option names the projection or sets its search."""
        has_default_rates = (self.mutation, self.crossover) == (DEFAULT_MUTATION, DEFAULT_CROSSOVER)
        settings = self.generations, self.population, self.fitness, self.patience
        return self.method == "project" or any(settings) or not has_default_rates

    def check(self) -> None:
        """Raise `EvoslideError` for an invalid value or combination."""
        from evoslide.heads.head import HEADS
        from evoslide.utils import extras

        require_choice("--method", self.method, METHODS)
        require_choice("--preset", self.preset, PRESETS)
        require_choice("--pooling", self.pooling or "auto", ("auto", *AUTO_POOLINGS))
        require_choice("--fitness", self.fitness or FITNESS_NAMES[0], FITNESS_NAMES)
        counts = {
            "--max-size": self.max_size,
            "--size": self.size,
            "--runs": self.runs,
            "--evaluations": self.evaluations,
            "--fine-evaluations": self.fine_evaluations,
            "--generations": self.generations,
            "--patience": self.patience,
            "--epochs": self.epochs,
        }
        require_integers(**counts)
        require_integers(2, **{"--population": self.population})
        if not (0 <= self.mutation <= 1 and 0 <= self.crossover <= 1):
            raise EvoslideError(
                f"--mutation and --crossover must be from 0 to 1; got {self.mutation:g} and {self.crossover:g}."
            )
        self._check_combinations()
        if self.head:
            require_choice("--head", self.head, HEADS)
            if library := HEADS[self.head].library:
                extras.require_library(library)

    def _check_combinations(self) -> None:
        if self.preset == "paper" and self.method == "auto":
            raise EvoslideError("--preset paper runs one paper. Add --method select or --method project.")
        if self.size and self.max_size and self.size > self.max_size:
            raise EvoslideError(f"--size {self.size} is above --max-size {self.max_size}. Give one of them.")
        if (self.best_for or self.pilot) and self.method != "select":
            raise EvoslideError("--best-for and --pilot apply only to selection. Add --method select.")
        if self.best_for and self.size:
            raise EvoslideError("--best-for and --size each pick a point of the Pareto front. Give one of them.")
        if self.tumour_classes and not self.outlines:
            raise EvoslideError("--tumour-classes names classes of annotations. Add --outlines.")
        if (self.outlines or self.tumour) and self.method not in TUMOUR_METHODS:
            raise EvoslideError("--outlines and --tumour choose the tiles of a projection. Use --method project.")

    def to_json(self, format_path: Callable[[Path], Any] = lambda path: path.name) -> dict[str, Any]:
        """Serialise the options, with each path as `format_path` gives it. Resume keys depend on this key order."""
        return {
            "method": self.method,
            "preset": self.preset,
            "max_size": self.max_size,
            "size": self.size,
            "head": self.head,
            "runs": self.runs,
            "evaluations": self.evaluations,
            "fine_evaluations": self.fine_evaluations,
            "best_for": self.best_for,
            "pilot": self.pilot,
            "generations": self.generations,
            "population": self.population,
            "fitness": self.fitness,
            "mutation": self.mutation,
            "crossover": self.crossover,
            "patience": self.patience,
            "epochs": self.epochs,
            "augment": self.augment,
            "outlines": self.outlines and format_path(self.outlines),
            "tumour": self.tumour and format_path(self.tumour),
            "pooling": self.pooling,
            **({"tumour_classes": self.tumour_classes} if self.tumour_classes else {}),
        }
