"""`compare`: the two papers' experiments on a cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from evoslide import progress
from evoslide.commands.contact_sheets import save_contact_sheet
from evoslide.commands.declarations import COMPARE
from evoslide.commands.interface import implements
from evoslide.commands.output_directory import OutputDirectory
from evoslide.commands.study_keys import compute_inputs_key, compute_settings_key, compute_slides_key
from evoslide.data.columns import SheetOptions
from evoslide.data.given_folds import read_folds
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.evaluation.schemes import Scheme, plan_schemes
from evoslide.experiments.budget import FULL_BUDGET, REDUCED_BUDGET
from evoslide.experiments.document import write_experiment_report
from evoslide.experiments.feature_sets import FeatureSets
from evoslide.experiments.oken_variants import EXTERNAL_SET, MAIN_SET, VIM_SET
from evoslide.experiments.plan import ExperimentPlan, resolve_experiment_names
from evoslide.experiments.trials import run_trials
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.existing_bags import choose_paper_tiling
from evoslide.extraction.extractor import BagExtractor
from evoslide.io.tables import write_csv
from evoslide.training.config import TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.requirements import check_requirements
from evoslide.utils.errors import EvoslideError, require_integers
from evoslide.utils.files import lock_file
from evoslide.utils.seeds import compute_digest
from evoslide.utils.workers import resolve_worker_count

FILENAMES = ("cohort.csv", "report.html")


@dataclass(frozen=True)
class CompareResult:
    output_directory: Path
    tables: dict[str, pd.DataFrame]
    states: dict[str, str]  # "done", or what was skipped
    failures: dict[str, str]


@implements(COMPARE)
def compare(
    source: Path,
    sheet: Path,
    output: Path,
    full: bool,
    only: Sequence[str],
    repeats: int | None,
    outside: tuple[str | Path, str | Path] | None,
    vim: Path | None,
    folds: str | None,
    seed: int,
    allow_overlap: bool,
    jobs: int | None,
    overwrite: bool,
    training: TrainingOptions,
    sheet_options: SheetOptions,
    extraction: ExtractionConfig,
) -> CompareResult:
    """Each experiment writes a CSV file, a LaTeX table and a figure, and all share one report.

    Returns
    -------
    CompareResult
        `tables` holds each experiment's table, `states` says what was done or skipped, and `failures` maps slide ids
        to reasons.
    """
    require_integers(**{"--repeats": repeats})
    experiment_names, jobs = resolve_experiment_names(only), resolve_worker_count(jobs)
    budget = (FULL_BUDGET if full else REDUCED_BUDGET).with_overrides(training, repeats, extraction.max_tiles)
    training, extraction = (
        budget.apply_to(training),
        replace(extraction, max_tiles=budget.max_tiles, overwrite_bags=overwrite),
    )
    directory = OutputDirectory(output, "compare", FILENAMES, overwrite)
    settings_key = compute_settings_key(training, seed, full)
    directory.require_writable(settings_key, input_paths=(source, sheet))

    loader = CaseLoader(source, sheet, sheet_options, SlideScope.COHORT, extraction.encoder, output)
    loader.validate_targets()
    given_folds = read_folds(loader.sheet, folds) if folds else None
    slides_key = compute_slides_key(loader, extraction.slide_mpp)
    directory.require_writable(settings_key, slides_key=slides_key)
    extraction = replace(extraction, tiling=choose_paper_tiling(extraction, directory.bag_directory / MAIN_SET))
    with BagExtractor(extraction, jobs, save_contact_sheet) as extractor:
        cases = loader.load(extractor, directory.bag_directory / MAIN_SET)
    cases_by_organ = loader.create_tasks(cases)
    # The plan checks the requirements of each head, and skips the variants that lack them.
    config = TrainingConfig.from_options(replace(training, head="logistic"), cases.features.feature_count)
    check_requirements(config, cases, [], source)
    all_schemes = plan_schemes(loader, cases_by_organ, given_folds, seed, allow_overlap)
    schemes = {organ: organ_schemes[0] for organ, organ_schemes in all_schemes.items() if organ_schemes}
    if not schemes:
        raise EvoslideError(f"No organ in {sheet} has two diagnoses with several patients. Check --label.")

    cases_by_set = {MAIN_SET: {organ: cases_by_organ[organ] for organ in schemes}}
    feature_sets = FeatureSets(
        loader, cases, extraction, directory.bag_directory, jobs, save_contact_sheet, cases_by_set
    )
    if vim:
        feature_sets.add_vim_set(Path(vim))
    if outside:
        feature_sets.add_external_set(Path(outside[0]), Path(outside[1]), sheet_options, allow_overlap)
    for sentence in (*loader.roster.describe_exclusions(), loader.roster.summarize(), *loader.warnings):
        progress.log_message(sentence)

    inputs_key = _compute_comparison_key(feature_sets, schemes)
    directory.require_writable(settings_key, inputs_key)
    with lock_file(directory.manifest_path):
        directory.claim(settings_key, inputs_key, slides_key)
        plan = ExperimentPlan(feature_sets, schemes, training, budget, seed)
        for name in experiment_names:
            plan.add_experiment(name)
        # The checkpoints are kept, so that a later run can add experiments or repeats.
        results = plan.tabulate(run_trials(plan.trials, directory.checkpoint_directory, jobs, extraction.scheduler))
        cohort_summary = [loader.roster.summarize(), *loader.roster.describe_exclusions()]
        summary = budget.describe(loader.source.has_slides) + cohort_summary
        with directory.write_results() as staging_directory:
            write_csv(staging_directory / "cohort.csv", loader.roster.to_frame())
            write_experiment_report(staging_directory, results, summary, loader.warnings)
    return CompareResult(output, results.tables, results.describe_states(), loader.failures)


def _compute_comparison_key(feature_sets: FeatureSets, schemes: Mapping[str, Scheme]) -> str:
    """Digest the cohort, its splits, and any Vim features and external cohort."""
    arrays = []
    for name in (VIM_SET, EXTERNAL_SET):
        for cases in feature_sets.cases_by_set.get(name, {}).values():
            arrays += [cases.features.means, cases.targets]
    cohort_key = compute_inputs_key(feature_sets.cases, {organ: [scheme] for organ, scheme in schemes.items()})
    return compute_digest(cohort_key, *arrays)
