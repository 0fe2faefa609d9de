"""The report that `fit` writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.results import CrossValidationResult
from evoslide.evaluation.schemes import SITE_SCHEME
from evoslide.evaluation.study import StudyResult
from evoslide.report import code_charts, evolution_charts, size_chart, tables
from evoslide.report.document import Block, Section, write_document
from evoslide.report.methods_text import describe_methods
from evoslide.report.task_charts import TASK_FIGURES, create_task_charts
from evoslide.report.verdict import SCHEME_PHRASES, choose_primary_scheme, summarize_study
from evoslide.training.config import TrainingConfig
from evoslide.training.options import TrainingOptions

CHART_NAMES = (size_chart.CHART_NAME, *TASK_FIGURES, *code_charts.CHART_NAMES, *evolution_charts.CHART_NAMES)


@dataclass(frozen=True)
class StudyReport:
    """Everything that the report of a finished study shows."""

    options: TrainingOptions
    config: TrainingConfig  # `options`, resolved
    seed: int
    cases_by_organ: Mapping[str, LabelledCaseTable]
    study: StudyResult
    comparison: pd.DataFrame  # the contents of comparison.csv
    summary: str  # of the cohort
    warnings: Sequence[str]
    exclusions: Sequence[str]  # sentences on the slides and rows that were excluded
    failures: Mapping[str, str]  # reasons, by slide id

    @property
    def primary_results(self) -> list[CrossValidationResult]:
        """Each organ's result under the primary scheme."""
        primary_scheme = choose_primary_scheme(self.study.results)
        return [result for result in self.study.results if result.scheme.name == primary_scheme]


def write_study_report(output_directory: Path, report: StudyReport) -> None:
    """Write report.html and figures/ to `output_directory`."""
    predictors = {organ: training.predictor for organ, training in report.study.final_trainings.items()}
    methods = describe_methods(report.options, report.config, report.seed, report.cases_by_organ, report.study)
    sections = [
        Section("Cohort", _create_cohort_blocks(report)),
        Section("Scores", _create_score_blocks(report)),
        Section("Search", _create_retrieval_blocks(report)),
        Section("Slide codes", code_charts.create_code_charts(report.cases_by_organ, predictors)),
        Section("Evolution", _create_evolution_blocks(report)),
        Section("Methods", methods),
    ]
    warnings = list(report.warnings)
    if report.failures:
        warnings.append(f"Slides that failed, and are in no score: {len(report.failures):,}.")
    verdict = summarize_study(report.study.results, report.comparison)
    write_document(output_directory, "Study report", verdict, warnings, sections)


def _drop_missing(*blocks: Block | None) -> list[Block]:
    return [block for block in blocks if block is not None]


def _create_cohort_blocks(report: StudyReport) -> list[Block]:
    table = tables.create_cohort_table(report.cases_by_organ)
    return [report.summary, table, *report.exclusions, "cohort.csv gives the status of every row and file."]


def _create_score_blocks(report: StudyReport) -> list[Block]:
    """Return the tables of every scheme, then the details of the primary one."""
    primary_results = report.primary_results
    if not primary_results:
        return []
    primary_scheme = primary_results[0].scheme.name
    blocks = []
    for scheme in dict.fromkeys([primary_scheme, *(result.scheme.name for result in report.study.results)]):
        blocks += _drop_missing(
            tables.create_method_table(report.comparison, scheme), tables.create_organ_table(report.comparison, scheme)
        )
    return [
        *blocks,
        *_drop_missing(tables.create_pooling_table(primary_results, report.study.final_trainings)),
        f"The rest of this section gives results {SCHEME_PHRASES[primary_scheme]}.",
        tables.create_class_table({result.organ: result.task_details["classes"] for result in primary_results}),
        size_chart.create_size_chart(primary_results),
        *create_task_charts({result.organ: result.tabulate_figures() for result in primary_results}),
    ]


def _create_retrieval_blocks(report: StudyReport) -> list[Block]:
    # A site-grouped split has no training slide of the query's site, so its site predictability is always 0.
    results = [result for result in report.study.results if result.scheme.name != SITE_SCHEME]
    return _drop_missing(tables.create_retrieval_table(results))


def _create_evolution_blocks(report: StudyReport) -> list[Block]:
    trainings, primary_results = report.study.final_trainings, report.primary_results
    selection_charts = evolution_charts.create_selection_charts(trainings)
    blocks = _drop_missing(
        *selection_charts,
        evolution_charts.create_stability_chart(primary_results),
        tables.create_stability_table(primary_results),
        evolution_charts.create_fitness_history_chart(trainings),
    )
    if not selection_charts:
        blocks.append("Only selection has a frequency histogram, fronts and a decision space: see --method select.")
    return blocks
