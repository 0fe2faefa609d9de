"""The report that `compare` writes: for each experiment a CSV file, a LaTeX table and a chart, or what it needs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from evoslide.data.case_table import DEFAULT_ORGAN
from evoslide.experiments.catalogue import (
    COLUMN_TITLES,
    OKEN_EXPERIMENTS,
    OWN_EXPERIMENTS,
    SELECTION_EXPERIMENTS,
    Experiment,
)
from evoslide.experiments.plan import ExperimentResults
from evoslide.experiments.table_formats import format_cells, format_latex
from evoslide.io.tables import write_csv
from evoslide.report.charts import Chart
from evoslide.report.document import Block, Section, Table, write_document
from evoslide.utils.files import write_text

MAX_PAGE_ROWS = 80  # of each table
# Each section's title and experiments, by the prefix of its files.
SECTIONS = {
    "selection": ("The selection paper", SELECTION_EXPERIMENTS),
    "oken": ("OKEN", OKEN_EXPERIMENTS),
    "evoslide": ("Beyond the papers", OWN_EXPERIMENTS),
}


def write_experiment_report(
    output_directory: Path, results: ExperimentResults, summary: Sequence[str], warnings: Sequence[str]
) -> None:
    """Write report.html and each experiment's files.

    `summary` is the page's opening paragraphs.
    """
    sections = [
        Section(title, _write_section(output_directory, prefix, experiments, results))
        for prefix, (title, experiments) in SECTIONS.items()
    ]
    write_document(output_directory, "The papers' experiments", summary, warnings, sections)


def list_file_stems() -> list[str]:
    """Return the name, without a suffix, of each experiment's files."""
    return [f"{prefix}_{name}" for prefix, (_, experiments) in SECTIONS.items() for name in experiments]


def _write_section(
    output_directory: Path, prefix: str, experiments: Mapping[str, Experiment], results: ExperimentResults
) -> list[Block]:
    """Write the tables of `experiments` to files whose names start with `prefix`, and return their page blocks."""
    blocks: list[Block] = []
    for name, experiment in experiments.items():
        stem = f"{prefix}_{name}"
        csv_path, latex_path = output_directory / f"{stem}.csv", output_directory / f"{stem}.tex"
        if name in results.tables:
            table = results.tables[name]
            write_csv(csv_path, table)
            write_text(latex_path, format_latex(table))
            blocks += _create_blocks(stem, experiment, table)
        if name in results.notes:
            blocks.append(f"{experiment.title}: {results.notes[name]}.")
    return blocks


def _create_blocks(stem: str, experiment: Experiment, table: pd.DataFrame) -> Iterator[Block]:
    """Yield the page's table and chart. Only the first of them has the title and caption."""
    title, caption = experiment.title, experiment.caption
    if experiment.shows_table:
        if len(table) > MAX_PAGE_ROWS:
            caption += f" {stem}.csv has all the rows."
        has_only_default_organ = set(table.get("organ", ())) == {DEFAULT_ORGAN}
        page_table = table.drop(columns="organ") if has_only_default_organ else table
        header = [COLUMN_TITLES.get(column, column) for column in page_table.columns]
        yield Table(title, header, format_cells(page_table[:MAX_PAGE_ROWS]), caption)
        title = caption = ""
    if experiment.plot:
        panel_column = "organ"
        if not experiment.has_organ_panels:
            table, panel_column = table.assign(panel=DEFAULT_ORGAN), "panel"
        yield Chart(
            name=stem, title=title, caption=caption, table=table, plot=experiment.plot, panel_column=panel_column
        )
