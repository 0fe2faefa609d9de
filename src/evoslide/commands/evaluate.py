"""`evaluate`: a frozen model on an external cohort."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from evoslide import progress
from evoslide.commands.contact_sheets import save_contact_sheet
from evoslide.commands.declarations import EVALUATE
from evoslide.commands.interface import implements
from evoslide.commands.output_directory import OutputDirectory
from evoslide.commands.study_keys import compute_slides_key, pack_strings
from evoslide.data.case_table import CaseTable
from evoslide.data.columns import SheetOptions
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.evaluation.external import ExternalValidationResult
from evoslide.evaluation.retrieval_metrics import SEARCH_DEPTH
from evoslide.extraction.config import ExtractionConfig
from evoslide.inference.model import Model
from evoslide.inference.session import InferenceSession
from evoslide.io.tables import write_csv
from evoslide.report.external import summarize_external_validation, write_external_report
from evoslide.retrieval.search_space import SearchOptions
from evoslide.utils.errors import EvoslideError, format_list, pluralize
from evoslide.utils.files import lock_file, write_json
from evoslide.utils.seeds import compute_digest

FILENAMES = ("predictions.csv", "cohort.csv", "metrics.json", "report.html")


@dataclass(frozen=True)
class EvaluateResult:
    output_directory: Path
    metrics: dict[str, Any] = field(repr=False)
    failures: dict[str, str]


@implements(EVALUATE)
def evaluate(
    model: Model | Path,
    source: Path,
    sheet: Path,
    output: Path,
    organ: str | None,
    allow_overlap: bool,
    jobs: int | None,
    overwrite: bool,
    sheet_options: SheetOptions,
    extraction: ExtractionConfig,
) -> EvaluateResult:
    """A cohort that shares an id, a patient or a feature vector with the training set is refused.

    Returns
    -------
    EvaluateResult
        `metrics` is the contents of metrics.json, and `failures` maps slide ids to reasons.
    """
    model = model if isinstance(model, Model) else Model.load(model)
    if organ and organ.casefold() not in map(str.casefold, model.organs):  # it names a column
        sheet_options, organ = replace(sheet_options, organ=organ), None
    directory = OutputDirectory(output, "evaluate", FILENAMES, overwrite)
    directory.require_writable(None, input_paths=(source, sheet))

    loader = CaseLoader(source, sheet, sheet_options, SlideScope.COHORT, extraction.encoder, output)
    if organ and loader.has_organ_column:
        loader.restrict_to_organ(organ)
    model_key, slides_key = compute_digest(model.metadata.study_key), compute_slides_key(loader, extraction.slide_mpp)
    directory.require_writable(model_key, slides_key=slides_key)
    with InferenceSession(model, replace(extraction, overwrite_bags=overwrite), jobs, save_contact_sheet) as session:
        session.assign_organs(loader, organ)
        cases = session.load_cases(loader, directory.bag_directory)
    loader.warnings += _check_overlap(model, cases, allow_overlap)
    results = [_validate_organ(model, name, organ_cases) for name, organ_cases in loader.create_tasks(cases).items()]

    predictions = pd.concat([result.tabulate_predictions() for result in results], ignore_index=True).fillna(0.0)
    labels = pack_strings(predictions["slide_id"].to_numpy(), predictions["label"].to_numpy())
    keys = model_key, compute_digest(labels, cases.features.means)
    scores = {result.organ: result.to_json() for result in results}
    verdict = summarize_external_validation(scores, float(predictions["unfamiliar"].mean()))
    metrics = {"verdict": verdict, "doubts": loader.warnings, "organs": scores}
    exclusions = loader.roster.describe_exclusions()
    for sentence in (*exclusions, *loader.warnings):
        progress.log_message(sentence)
    directory.require_writable(*keys)
    with lock_file(directory.manifest_path):
        directory.claim(*keys, slides_key)
        with directory.write_results() as staging_directory:
            write_csv(staging_directory / "predictions.csv", predictions)
            write_csv(staging_directory / "cohort.csv", loader.roster.to_frame())
            write_json(staging_directory / "metrics.json", metrics)
            write_external_report(staging_directory, results, metrics, loader.roster.summarize(), exclusions)
    return EvaluateResult(output, metrics, loader.failures)


def _check_overlap(model: Model, cases: CaseTable, allow_overlap: bool) -> list[str]:
    """Refuse `cases` that overlap the training set, unless `allow_overlap`. Returns any warnings."""
    warnings = []
    if model.metadata.is_shareable:
        warnings.append("This model holds no cases, so an overlap with its training set cannot be ruled out.")
    is_shared = model.archive.find_training_overlap(cases)
    if is_shared.any():
        overlap = (
            f"The cohort overlaps the training set in {pluralize(int(is_shared.sum()), 'slide')}, by id, patient or "
            f"vector: {format_list(cases.slide_ids[is_shared])}."
        )
        if not allow_overlap:
            raise EvoslideError(
                f"{overlap} Leave those out of the sheet, or pass --allow-overlap. If other people only share an id, "
                "prefix it with their hospital."
            )
        warnings.append(f"{overlap} That inflates the scores.")
    return warnings


def _validate_organ(model: Model, organ: str, cases: CaseTable) -> ExternalValidationResult:
    search_results = model.archive.spaces[organ].search_cases(cases, SearchOptions(SEARCH_DEPTH))
    return ExternalValidationResult.from_predictor(
        organ,
        model.get_predictor(organ),
        cases,
        is_unfamiliar=model.detectors[organ].detect(cases.features.means),
        neighbours=[result.neighbours for result in search_results],
    )
