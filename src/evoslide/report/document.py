"""The layout of every report: a verdict and warnings, then sections of paragraphs, tables and charts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evoslide.data.audit import NO_PATIENT_WARNING
from evoslide.report.charts import Chart
from evoslide.report.pages import write_page

REPORT_FILENAME = "report.html"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    highlighted_row: int | None = None


type Block = str | Table | Chart  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    heading: str
    blocks: Sequence[Block]


def write_document(
    output_directory: Path, title: str, verdict: Sequence[str], warnings: Sequence[str], sections: Sequence[Section]
) -> None:
    """Write report.html and the files of its charts to `output_directory`. Empty `sections` are omitted.

    The warning that there are no patient ids affects every score, so it precedes the title.
    """
    rendered_sections = []
    for section in sections:
        blocks = [block.save(output_directory) if isinstance(block, Chart) else block for block in section.blocks]
        if blocks:
            rendered_sections.append((section.heading, blocks))
    write_page(
        output_directory / REPORT_FILENAME,
        "document",
        title=title,
        banner=NO_PATIENT_WARNING if NO_PATIENT_WARNING in warnings else "",
        verdict=verdict,
        warnings=[warning for warning in warnings if warning != NO_PATIENT_WARNING],
        sections=rendered_sections,
    )
