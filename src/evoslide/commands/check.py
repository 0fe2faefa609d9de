"""`check`: every row and file accounted for, with no pixel read and nothing written."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from evoslide.commands.declarations import CHECK
from evoslide.commands.interface import implements
from evoslide.data.columns import SheetOptions
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.extractor import BagExtractor
from evoslide.utils.errors import EvoslideError


@dataclass(frozen=True)
class CheckResult:
    summary: str
    exclusions: list[str]
    warnings: list[str]
    failures: dict[str, str]
    table: pd.DataFrame


@implements(CHECK)
def check(source: Path, sheet: Path, sheet_options: SheetOptions, extraction: ExtractionConfig) -> CheckResult:
    """It shows what `fit` would make of the cohort.

    Returns
    -------
    CheckResult
        `summary`, `exclusions` and `warnings` are sentences, `failures` maps slide ids to reasons, and `table` has
        the columns of a study's cohort.csv. `summary` names the classes, and counts their slides and missing values.
    """
    loader = CaseLoader(source, sheet, sheet_options, SlideScope.COHORT, extraction.encoder)
    loader.validate_targets()
    if loader.source.has_slides:
        _inspect_slides(loader, extraction)
    else:
        loader.load(BagExtractor(extraction, jobs=1), Path())  # features need no extraction, so nothing is written
    roster = loader.roster
    exclusions = roster.describe_exclusions()
    summary = " ".join([roster.summarize(), *roster.describe_classes(), *roster.describe_missing_values()])
    warnings = [*loader.warnings, *loader.describe_site_exclusions()]
    return CheckResult(summary, exclusions, warnings, loader.failures, roster.to_frame())


def _inspect_slides(loader: CaseLoader, config: ExtractionConfig) -> None:
    """Read each slide's header, and audit the cohort with duplicates found by file digest."""
    from evoslide.extraction.cache import compute_file_digest
    from evoslide.extraction.reader_process import ReaderProcess
    from evoslide.extraction.reading import describe_slide
    from evoslide.slides.scale import ScaleOverride

    discovered, slide_mpps = loader.source.discovered, loader.slide_mpps
    failures = {slide_id: reason for slide_id, (_, reason) in discovered.unreadable.items()}
    first_index_by_digest: dict[str, int] = {}
    original_indices: list[int] = []
    with closing(ReaderProcess()) as reader:
        for slide_id in loader.slide_ids:
            if slide_id in failures:
                continue
            path, scale = discovered.files[slide_id], ScaleOverride(config.slide_mpp, slide_mpps.get(slide_id))
            try:
                reader.call(describe_slide, path, (scale,), config.read_timeout)
                digest = compute_file_digest(path)
            except EvoslideError as error:
                failures[slide_id] = str(error)
            else:
                original_indices.append(first_index_by_digest.setdefault(digest, len(original_indices)))
    loader.record_failures(failures)
    loader.audit_metadata(np.array(original_indices, int))
