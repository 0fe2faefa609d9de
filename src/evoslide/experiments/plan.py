"""Which experiments can run, their trials, and how their tables are then computed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import pandas as pd

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.schemes import GIVEN_SCHEME, Scheme
from evoslide.experiments import oken_search, oken_tables, oken_trials
from evoslide.experiments.budget import Budget
from evoslide.experiments.catalogue import OKEN_EXPERIMENTS, OWN_EXPERIMENTS, SELECTION_EXPERIMENTS
from evoslide.experiments.feature_sets import FeatureSets
from evoslide.experiments.oken_variants import EXTERNAL_SET, MAIN_SET, Variant, find_missing_requirement, list_variants
from evoslide.experiments.selection_tables import MIN_SIGNIFICANT_REPEATS, tabulate_selection
from evoslide.experiments.selection_trials import RepeatResult, create_repeat_trial
from evoslide.experiments.trials import Checkpoints, Trial, TrialKey
from evoslide.training.config import TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.utils import extras
from evoslide.utils.errors import require_choice
from evoslide.utils.workers import limit_blas_threads

SELECTION_GROUP, OKEN_GROUP = "selection", "oken"  # values of --only that stand for a whole paper
MIN_VARIANT_COUNTS = {"backbones": 2, "magnifications": 2, "regression": 4}  # any other experiment needs one


def resolve_experiment_names(only: Sequence[str]) -> list[str]:
    """Return the experiments that the values `only` of --only request. Selection's are one, `SELECTION_GROUP`."""
    for name in only:
        require_choice("--only", name, (SELECTION_GROUP, OKEN_GROUP, *OKEN_EXPERIMENTS, *OWN_EXPERIMENTS))
    requested = set(only or (SELECTION_GROUP, OKEN_GROUP, *OWN_EXPERIMENTS))
    if OKEN_GROUP in requested:
        requested.update(OKEN_EXPERIMENTS)
    return [name for name in (*OKEN_EXPERIMENTS, *OWN_EXPERIMENTS, SELECTION_GROUP) if name in requested]


@dataclass(frozen=True)
class ExperimentResults:
    tables: dict[str, pd.DataFrame]  # by experiment; none is empty
    notes: dict[str, str]  # by experiment: what was skipped, and why

    def describe_states(self) -> dict[str, str]:
        """Return "done", the note or both, for each experiment that has a table or a note."""
        states = {}
        for name in (*SELECTION_EXPERIMENTS, *OKEN_EXPERIMENTS, *OWN_EXPERIMENTS):
            parts = ["done"] if name in self.tables else []
            if name in self.notes:
                parts.append(self.notes[name])
            if parts:
                states[name] = "; ".join(parts)
        return states


@dataclass
class ExperimentPlan:
    """Call `add_experiment` for each experiment, run `trials`, and pass their checkpoints to `tabulate`."""

    feature_sets: FeatureSets
    schemes: Mapping[str, Scheme]  # by organ
    options: TrainingOptions  # with `budget` applied
    budget: Budget
    seed: int
    trials: list[Trial] = field(default_factory=list, init=False)
    _notes: dict[str, str] = field(default_factory=dict, init=False)
    _oken_tabulators: dict[str, Callable[[Checkpoints], pd.DataFrame | None]] = field(default_factory=dict, init=False)
    _repeat_keys: dict[str, list[TrialKey]] = field(default_factory=dict, init=False)  # by organ

    def add_experiment(self, name: str) -> None:
        """Add the trials of `name`, a result of `resolve_experiment_names`. This may extract further feature sets."""
        if name == SELECTION_GROUP:
            self._add_selection()
        elif name == "grid":
            grid = oken_search.create_grid(self.budget.grid_generation_divisor)
            self.trials += oken_search.create_grid_trials(self._tile_pools, grid, self.seed)
            self._oken_tabulators[name] = partial(oken_search.tabulate_grid, list(self._tile_pools), grid)
        elif name == "generation_time":
            pools = self._tile_pools
            self._oken_tabulators[name] = lambda checkpoints: oken_search.measure_generation_times(pools)
        elif name == "outside":
            self._add_external_validation(name)
        elif name == "regression" and not extras.is_installed("statsmodels"):
            self._notes[name] = "skipped: needs statsmodels (the compare extra)"
        else:
            self._add_variant_comparison(name)

    def tabulate(self, checkpoints: Checkpoints) -> ExperimentResults:
        """Compute the tables of the added experiments from the `checkpoints` of `trials`."""
        with limit_blas_threads():
            tables = {name: tabulate(checkpoints) for name, tabulate in self._oken_tabulators.items()}
        notes = dict(self._notes)
        if "regression" in tables and tables["regression"] is None:
            notes["regression"] = "skipped: needs correct and incorrect predictions from each model and magnification"
        if self._repeat_keys:
            repeats_by_organ = {
                organ: [RepeatResult.from_arrays(checkpoints[key]) for key in keys]
                for organ, keys in self._repeat_keys.items()
            }
            tables |= tabulate_selection(self._main_cases, repeats_by_organ)
        return ExperimentResults(
            {name: table for name, table in tables.items() if table is not None and len(table)}, notes
        )

    @property
    def _main_cases(self) -> Mapping[str, LabelledCaseTable]:
        return self.feature_sets.cases_by_set[MAIN_SET]

    def _create_config(self, options: TrainingOptions) -> TrainingConfig:
        return TrainingConfig.from_options(options, self.feature_sets.cases.features.feature_count)

    @cached_property
    def _tile_pools(self) -> dict[str, oken_search.TilePool]:
        return oken_search.sample_tile_pools(self._main_cases, self._create_config(self.options), self.seed)

    def _add_selection(self) -> None:
        config = self._create_config(replace(self.options, method="select", outlines=None, tumour=None))
        for organ, cases in self._main_cases.items():
            given_scheme = self.schemes[organ] if self.schemes[organ].name == GIVEN_SCHEME else None
            trials = [
                create_repeat_trial(organ, repeat, cases, given_scheme, config, self.budget.kfv_tile_count, self.seed)
                for repeat in range(self.budget.repeats)
            ]
            self.trials += trials
            self._repeat_keys[organ] = [trial.key for trial in trials]
        if not self.feature_sets.cases.features.has_tiles:
            self._notes["table_2"] = "KFV skipped: needs tiles"
        if self.budget.repeats < MIN_SIGNIFICANT_REPEATS:
            self._notes["wins"] = f"with fewer than {MIN_SIGNIFICANT_REPEATS} repeats, every test is a tie"
        if self.budget.repeats < 2:
            self._notes["table_5"] = "skipped: needs two repeats"

    def _add_external_validation(self, name: str) -> None:
        cases_by_set = self.feature_sets.cases_by_set
        if EXTERNAL_SET not in cases_by_set:
            self._notes[name] = "skipped: needs an external cohort (--outside)"
        elif variants := self._select_variants(name):
            self.trials += oken_trials.create_external_trials(variants, cases_by_set, self.options, self.seed)
            external_cases = cases_by_set[EXTERNAL_SET]
            self._oken_tabulators[name] = partial(oken_tables.tabulate_external_scores, variants, external_cases)

    def _add_variant_comparison(self, name: str) -> None:
        variants = self._select_variants(name)
        if not variants:
            return
        pooled = all(scheme.pooled for scheme in self.schemes.values())
        max_splits = None if pooled else self.budget.max_splits
        splits = {organ: scheme.splits[:max_splits] for organ, scheme in self.schemes.items()}
        cases_by_set = self.feature_sets.cases_by_set
        self.trials += oken_trials.create_split_trials(variants, cases_by_set, splits, self.options, self.seed)
        if name == "regression":
            self._oken_tabulators[name] = partial(oken_tables.tabulate_regression, variants, self._main_cases, splits)
        elif name == "inference":
            seconds = {
                variant.feature_set: self.feature_sets.measure_extraction_seconds(variant.feature_set)
                for variant in variants
                if self.feature_sets.is_from_slides(variant.feature_set)
            }
            self._oken_tabulators[name] = partial(oken_tables.tabulate_inference_times, variants, splits, seconds)
        else:
            self._oken_tabulators[name] = partial(
                oken_tables.tabulate_scores, variants, self._main_cases, splits, pooled
            )

    def _select_variants(self, name: str) -> list[Variant]:
        """Return the variants of the experiment `name` that can run, or none if too few can. Note those skipped."""
        runnable: list[Variant] = []
        skipped_names: dict[str, list[str]] = {}  # by missing requirement
        for variant in list_variants(self.feature_sets.cases.features)[name]:
            self.feature_sets.extract_set(variant.feature_set)
            extraction_error = self.feature_sets.extraction_errors.get(variant.feature_set)
            if requirement := extraction_error or find_missing_requirement(variant, self.feature_sets.cases_by_set):
                skipped_names.setdefault(requirement, []).append(variant.name)
            else:
                runnable.append(variant)
        if len(runnable) < MIN_VARIANT_COUNTS.get(name, 1):
            runnable = []
        notes = []
        for requirement, names in skipped_names.items():
            subject = f"{', '.join(dict.fromkeys(names))} " if runnable else ""
            notes.append(f"{subject}skipped: needs {requirement}")
        if notes:
            self._notes[name] = "; ".join(notes)
        return runnable
