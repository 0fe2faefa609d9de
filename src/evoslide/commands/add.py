"""`add`: new cases for a model's archive."""

from pathlib import Path

from evoslide import progress
from evoslide.commands.declarations import ADD
from evoslide.commands.interface import implements
from evoslide.data.columns import SheetOptions
from evoslide.data.feature_loading import format_failures
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.extraction.config import ExtractionConfig
from evoslide.inference.model import Model
from evoslide.inference.session import InferenceSession
from evoslide.retrieval.archive import AddResult
from evoslide.utils.errors import EvoslideError, format_list


@implements(ADD)
def add(
    model: Path,
    source: Path,
    sheet: Path | None,
    organ: str | None,
    jobs: int | None,
    sheet_options: SheetOptions,
    extraction: ExtractionConfig,
) -> AddResult:
    """With a sheet, slides that it does not list are left out. The model file is replaced atomically, under a lock.

    Returns
    -------
    AddResult
        `added` and `present` list slide ids, and `updated` those of `present` whose metadata changed. `failures`
        maps slide ids to reasons.
    """
    original = Model.load(model)
    original.close()  # only its settings are used, and its file is about to be replaced
    loader = CaseLoader(source, sheet, sheet_options, SlideScope.LISTED, extraction.encoder)
    # The lock is taken only after extraction, which can take hours.
    with (
        InferenceSession(original, extraction, jobs) as session,
        session.open_cases(loader, organ) as cases,
        Model.edit(model) as current,
    ):
        if current.metadata.study_key != original.metadata.study_key:
            raise EvoslideError(f"{model} was fitted again while the slides were being read. Run this again.")
        result = AddResult(failures=loader.failures)
        for organ_name, organ_cases in cases.split_by_organ():
            current.add_cases(organ_name, organ_cases, result)
        if not result.added and not result.present:
            raise EvoslideError(f"Nothing was added.{format_failures(result.failures)}")
    if result.updated:
        progress.log_message(f"Updated the label, patient or hospital of {format_list(result.updated)}.")
    return result
