"""The report that `evaluate` writes: a frozen model's results on an external cohort."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evoslide.data.case_table import DEFAULT_ORGAN
from evoslide.evaluation.external import ExternalValidationResult
from evoslide.report.document import Block, Section, Table, write_document
from evoslide.report.formatting import SECONDARY_METRIC_TITLES, format_macro_f1, format_metric, format_percent
from evoslide.report.tables import UNITS_CAPTION, create_class_table
from evoslide.report.task_charts import create_task_charts
from evoslide.utils.errors import format_list, pluralize

type OrganScores = Mapping[str, Any]  # as `ExternalValidationResult.to_json` returns them

METRIC_TITLES = {"macro_f1": "Macro-F1"} | SECONDARY_METRIC_TITLES


def summarize_external_validation(scores: Mapping[str, OrganScores], unfamiliar: float) -> list[str]:
    """Return the verdict on each organ's `scores`. `unfamiliar` is the fraction of slides out of distribution."""
    sentences = []
    for organ, organ_scores in scores.items():
        subject = "this cohort" if organ == DEFAULT_ORGAN else f"this cohort ({organ})"
        sentences.append(f"The frozen model's macro-F1 on {subject} is {format_macro_f1(organ_scores)}.")
        if organ_scores["unseen_labels"]:
            sentences.append(_describe_unseen_labels(organ_scores))
    sentences.append(
        f"Out of distribution: {100 * unfamiliar:.0f} % of the slides. "
        "About 4 % is expected of slides from the training distribution."
    )
    return sentences


def _describe_unseen_labels(scores: OrganScores) -> str:
    labels = format_list(f"{label} ({pluralize(count, 'slide')})" for label, count in scores["unseen_labels"].items())
    sentence = f"Labels that the model never saw count as errors: {labels}."
    if known_scores := scores["known_labels"]:
        sentence += f" Without them, macro-F1 is {format_percent(known_scores['macro_f1'])} %."
    return sentence


def write_external_report(
    output_directory: Path,
    results: Sequence[ExternalValidationResult],
    metrics: Mapping[str, Any],
    summary: str,
    exclusions: Sequence[str],
) -> None:
    """Write report.html and figures/ to `output_directory`.

    `metrics` is the contents of metrics.json. `summary` and `exclusions` describe the cohort.
    """
    scores_by_organ = metrics["organs"]
    rows = [
        (organ, *(format_metric(metric, scores[metric]) for metric in METRIC_TITLES))
        for organ, scores in scores_by_organ.items()
    ]
    score_blocks: list[Block] = [
        Table("By organ", ("Organ", *METRIC_TITLES.values()), rows, UNITS_CAPTION),
        create_class_table({organ: scores["classes"] for organ, scores in scores_by_organ.items()}),
        *create_task_charts({result.organ: result.tabulate_figures() for result in results}),
    ]
    sections = [Section("Cohort", [summary, *exclusions]), Section("Scores", score_blocks)]
    write_document(output_directory, "External validation", metrics["verdict"], metrics["doubts"], sections)
