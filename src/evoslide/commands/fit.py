"""`fit`: from slides or features and a sheet to a model, its scores and a report."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evoslide import progress
from evoslide.commands.contact_sheets import save_contact_sheet
from evoslide.commands.declarations import FIT
from evoslide.commands.interface import implements
from evoslide.commands.output_directory import OutputDirectory
from evoslide.commands.study_keys import compute_inputs_key, compute_settings_key, compute_slides_key
from evoslide.data.case_table import CaseTable
from evoslide.data.columns import SheetOptions
from evoslide.data.given_folds import read_folds
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.evaluation.schemes import SITE_SCHEME, plan_schemes
from evoslide.evaluation.study import StudyResult, run_study
from evoslide.evaluation.tables import scores_to_json, tabulate_comparison, tabulate_predictions
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.existing_bags import choose_paper_tiling, inherit_directory_settings
from evoslide.extraction.extractor import BagExtractor
from evoslide.inference.model import Model
from evoslide.inference.model_file import MODEL_FILENAME, ModelMetadata
from evoslide.io.tables import write_csv
from evoslide.report.study import StudyReport, write_study_report
from evoslide.report.verdict import choose_primary_scheme, summarize_study
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.requirements import adapt_options, check_requirements, choose_head_device
from evoslide.utils.errors import EvoslideError, require_integers
from evoslide.utils.files import lock_file, write_json
from evoslide.utils.workers import resolve_worker_count

FILENAMES = ("predictions.csv", "comparison.csv", "cohort.csv", "metrics.json", MODEL_FILENAME, "report.html")
SITE_PREDICTIONS_FILENAME = "predictions_hospital.csv"


@dataclass(frozen=True)
class FitResult:
    output_directory: Path
    metrics: dict[str, Any] = field(repr=False)
    failures: dict[str, str]

    @property
    def model(self) -> Model:
        return Model.load(self.output_directory)

    @property
    def report(self) -> Path:
        return self.output_directory / "report.html"


@implements(FIT)
def fit(
    source: Path,
    sheet: Path,
    output: Path,
    folds: str | None,
    seed: int,
    allow_overlap: bool,
    jobs: int | None,
    overwrite: bool,
    training: TrainingOptions,
    sheet_options: SheetOptions,
    extraction: ExtractionConfig,
) -> FitResult:
    """Each fold runs the same training as the final model. An interrupted study resumes when it is run again.

    Returns
    -------
    FitResult
        `metrics` is the contents of metrics.json, `failures` maps slide ids to reasons, `model` loads the `Model`,
        and `report` is the path of report.html.
    """
    require_integers(0, **{"--seed": seed})
    jobs = resolve_worker_count(jobs)
    directory = OutputDirectory(output, "fit", FILENAMES, overwrite, [SITE_PREDICTIONS_FILENAME])
    settings_key = compute_settings_key(training, seed, folds is None)
    directory.require_writable(settings_key, input_paths=(source, sheet))

    loader = CaseLoader(source, sheet, sheet_options, SlideScope.COHORT, extraction.encoder, output)
    loader.validate_targets()
    given_folds = read_folds(loader.sheet, folds) if folds else None
    for sentence in loader.roster.describe_exclusions():
        progress.log_message(sentence)
    slides_key = compute_slides_key(loader, extraction.slide_mpp)
    directory.require_writable(settings_key, slides_key=slides_key)
    if loader.source.has_slides:
        paper_tiling = choose_paper_tiling(extraction, directory.bag_directory)
        extraction = inherit_directory_settings(replace(extraction, overwrite_bags=overwrite), directory.bag_directory)
        extraction = replace(extraction, tiling=paper_tiling) if training.preset == "paper" else extraction
    with BagExtractor(extraction, jobs, save_contact_sheet) as extractor:
        cases = loader.load(extractor, directory.bag_directory, directory.require_same_spec)
    cases_by_organ = loader.create_tasks(cases)

    training = adapt_options(training, loader, cases)
    config = TrainingConfig.from_options(training, cases.features.feature_count)
    check_requirements(config, cases, [organ_cases.task for organ_cases in cases_by_organ.values()], source)
    context = ExecutionContext(
        jobs, directory.checkpoint_directory, device=choose_head_device(config, extraction.device)
    )
    schemes = plan_schemes(loader, cases_by_organ, given_folds, seed, allow_overlap)
    for sentence in (loader.roster.summarize(), *loader.warnings):
        progress.log_message(sentence)

    inputs_key = compute_inputs_key(cases, schemes)
    directory.require_writable(settings_key, inputs_key)
    with lock_file(directory.manifest_path):
        if overwrite and (edits := directory.describe_archive_edits()):
            progress.log_message(f"Replacing the study.{edits}")
        if directory.claim(settings_key, inputs_key, slides_key):
            progress.log_message(f"{output} already holds this study.")
        else:
            study = run_study(cases_by_organ, schemes, config, seed, context)
            _save_model(directory, study, cases, ModelMetadata(training.to_json(), settings_key + inputs_key))
            report = StudyReport(
                options=training,
                config=config,
                seed=seed,
                cases_by_organ=cases_by_organ,
                study=study,
                comparison=tabulate_comparison(study.results),
                summary=loader.roster.summarize(),
                warnings=loader.warnings,
                exclusions=loader.roster.describe_exclusions(),
                failures=loader.failures,
            )
            with directory.write_results() as staging_directory:
                write_csv(staging_directory / "cohort.csv", loader.roster.to_frame())
                _write_results(staging_directory, report)
            directory.delete_checkpoints()
    return FitResult(output, json.loads((output / "metrics.json").read_bytes()), loader.failures)


def _save_model(directory: OutputDirectory, study: StudyResult, cases: CaseTable, metadata: ModelMetadata) -> None:
    """Write the model, unless this study's model is there: its archive may have been edited since."""
    with lock_file(directory.path.resolve() / MODEL_FILENAME):
        if directory.overwrite or _read_study_key(directory.model_path) != metadata.study_key:
            predictors = {organ: training.predictor for organ, training in study.final_trainings.items()}
            Model.from_predictors(predictors, cases, metadata).save(directory.model_path)


def _read_study_key(model_path: Path) -> str | None:
    try:
        return Model.load(model_path).metadata.study_key
    except EvoslideError:
        return None


def _write_results(output_directory: Path, report: StudyReport) -> None:
    results = report.study.results
    site_results = [result for result in results if result.scheme.name == SITE_SCHEME]
    other_results = [result for result in results if result.scheme.name != SITE_SCHEME]
    write_csv(output_directory / "predictions.csv", tabulate_predictions(other_results))
    if site_results:
        write_csv(output_directory / SITE_PREDICTIONS_FILENAME, tabulate_predictions(site_results))
    write_csv(output_directory / "comparison.csv", report.comparison)
    metrics = {
        "verdict": summarize_study(results, report.comparison),
        "doubts": report.warnings,
        "leading_scheme": choose_primary_scheme(results),
        "settings": report.options.to_json(),
        "schemes": scores_to_json(results, report.comparison),
    }
    write_json(output_directory / "metrics.json", metrics)
    progress.log_message("Drawing the report.")
    write_study_report(output_directory, report)
