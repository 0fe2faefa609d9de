"""`query`: each slide's predicted class, and the most similar archived cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evoslide import progress
from evoslide.commands.declarations import QUERY
from evoslide.commands.interface import implements
from evoslide.data.case_table import CaseTable
from evoslide.data.columns import SheetOptions
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.data.source import Source
from evoslide.extraction.config import ExtractionConfig
from evoslide.inference.answers import Answer, answer_queries
from evoslide.inference.model import Model
from evoslide.inference.session import InferenceSession
from evoslide.retrieval.search_space import SearchOptions
from evoslide.utils.errors import require_integers


@dataclass(frozen=True)
class QueryResult:
    answers: list[Answer]
    failures: dict[str, str]
    pages: list[Path]


@implements(QUERY)
def query(
    model: Model | Path,
    source: Path,
    top: int,
    organ: str | None,
    sheet: Path | None,
    output: Path | None,
    other_hospitals: bool,
    same_patient: bool,
    region: tuple[float, float, float, float] | None,
    explain: str | None,
    jobs: int | None,
    sheet_options: SheetOptions,
    extraction: ExtractionConfig,
) -> QueryResult:
    """Slides are extracted under the model's settings. Features that were extracted otherwise are refused.

    Returns
    -------
    QueryResult
        `answers` has an `Answer` for each slide, with the fields of `query --json`. `failures` maps slide ids to
        reasons, and `pages` lists the pages that were written.
    """
    require_integers(**{"--top": top})
    model = model if isinstance(model, Model) else Model.load(model)
    loader = CaseLoader(source, sheet, sheet_options, SlideScope.ALL, extraction.encoder)
    search_options = SearchOptions(top, other_hospitals, same_patient)
    pages = []
    with InferenceSession(model, extraction, jobs) as session, session.open_cases(loader, organ) as cases:
        batches = [
            (organ_cases, answer_queries(model, organ_name, organ_cases, search_options, region))
            for organ_name, organ_cases in cases.split_by_organ()
        ]
        answers = [answer for _, organ_answers in batches for answer in organ_answers]
        if output:
            _validate_pages(output, model, answers, explain)
            for organ_cases, organ_answers in batches:
                pages += _write_pages(output, session, loader.source, organ_cases, organ_answers, explain)
    positions = {slide_id: position for position, slide_id in enumerate(loader.slide_ids)}
    return QueryResult(sorted(answers, key=lambda answer: positions[answer.slide_id]), loader.failures, pages)


def _validate_pages(output_directory: Path, model: Model, answers: Sequence[Answer], class_name: str | None) -> None:
    """Raise any refusal before the first page is written."""
    from evoslide.inference.evidence import choose_explained_output
    from evoslide.report.query import require_page_writable

    for answer in answers:
        require_page_writable(output_directory, answer.slide_id)
        if answer.predicted is not None:
            choose_explained_output(model.classes(answer.organ), answer.predicted, class_name)


def _write_pages(
    output_directory: Path,
    session: InferenceSession,
    source: Source,
    cases: CaseTable,
    answers: Sequence[Answer],
    class_name: str | None,
) -> list[Path]:
    from evoslide.inference.evidence import explain_answer
    from evoslide.report.query import write_query_page

    pages = []
    with progress.track_progress("Drawing pages", len(answers) - 1) as on_progress:
        for index, answer in enumerate(answers):
            slide_path = source.discovered.files[answer.slide_id] if source.has_slides else None
            explanation = explain_answer(session, cases.get_case(index), answer, class_name, slide_path)
            predictor = None if answer.predicted is None else session.model.get_predictor(answer.organ)
            pages.append(write_query_page(output_directory, answer, predictor, explanation))
            on_progress(1)
    return pages
