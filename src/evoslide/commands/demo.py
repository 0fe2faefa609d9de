"""`demo`: the whole pipeline on slides that it draws itself."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evoslide import progress
from evoslide.commands.declarations import DEMO
from evoslide.commands.fit import FitResult, fit
from evoslide.commands.interface import implements
from evoslide.commands.query import QueryResult, query
from evoslide.slides.synthetic import PATTERNS, draw_tissue, write_slide
from evoslide.utils.errors import EvoslideError
from evoslide.utils.files import atomic_write, write_text

PATIENTS_PER_CLASS = 12
SITES = "ABCD"
QUERY_SEED = 1000
NOTICE_FILENAME = "SYNTHETIC.txt"
NOTICE = "These slides are synthetic: evoslide drew them. Their scores say nothing about real tissue."


@dataclass(frozen=True)
class DemoResult:
    study: FitResult
    query: QueryResult
    notice: str = NOTICE


@implements(DEMO)
def demo(output: Path, jobs: int | None) -> DemoResult:
    """It fits a study on three classes, and queries a new slide.

    Returns
    -------
    DemoResult
        The results of `fit` and `query`.
    """
    has_outputs = any((output / name).exists() for name in ("slides", "sheet.csv", "study", "query"))
    if has_outputs and not (output / NOTICE_FILENAME).exists():
        raise EvoslideError(f"{output} holds files that the demo would replace. Give -o another directory.")
    progress.log_message(NOTICE)
    write_text(output / NOTICE_FILENAME, NOTICE + "\n")
    _write_cohort(output / "slides", output / "sheet.csv")
    study = fit(output / "slides", output / "sheet.csv", output / "study", jobs=jobs)
    query_path = output / "query" / "synthetic-new.tif"
    _draw_slide(query_path, PATTERNS[0], QUERY_SEED)
    return DemoResult(study, query(study.output_directory, query_path, output=output / "query", jobs=jobs))


def _write_cohort(slide_directory: Path, sheet_path: Path) -> None:
    rows = ["slide_id,patient_id,diagnosis,hospital"]
    slide_count = PATIENTS_PER_CLASS * len(PATTERNS)
    with progress.track_progress("Drawing slides", slide_count) as on_progress:
        for index in range(slide_count):
            slide_id, pattern = f"synthetic-{index:02d}", PATTERNS[index % len(PATTERNS)]
            _draw_slide(slide_directory / f"{slide_id}.tif", pattern, seed=index)
            rows.append(f"{slide_id},P{index:02d},{pattern},site {SITES[index % len(SITES)]}")
            on_progress(1)
    write_text(sheet_path, "\n".join(rows) + "\n")


def _draw_slide(path: Path, pattern: str, seed: int) -> None:
    if not path.exists():
        with atomic_write(path) as temporary_path:
            write_slide(temporary_path, draw_tissue(pattern, 1120, 896, np.random.default_rng(seed)), 1.0)
