"""`tumour`: a tile classifier for tumour, trained on annotations or on directories of labelled tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evoslide.commands.declarations import TUMOUR
from evoslide.commands.interface import implements
from evoslide.data.columns import SheetOptions
from evoslide.data.loader import CaseLoader, SlideScope
from evoslide.evaluation.dice import cross_validate_dice
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.extractor import BagExtractor
from evoslide.slides.annotations import find_annotation_file
from evoslide.training.tumour import TumourClassifier, check_tumour_annotations, fit_tumour_head
from evoslide.training.tumour_data import read_annotated_tiles, read_tile_directories
from evoslide.utils.errors import EvoslideError
from evoslide.utils.fingerprints import compute_fingerprints
from evoslide.utils.termination import create_temporary_directory


@dataclass(frozen=True)
class TumourResult:
    path: Path
    dice: float
    low: float
    high: float
    tile_count: int
    failures: dict[str, str]


@implements(TUMOUR)
def tumour(
    source: Path,
    output: Path,
    outlines: Path | None,
    tumour_classes: str | None,
    normal: Sequence[str],
    jobs: int | None,
    overwrite: bool,
    extraction: ExtractionConfig,
) -> TumourResult:
    """The classifier is logistic regression on tile features.

    Returns
    -------
    TumourResult
        `dice` is the Dice score on held-out slides or groups of tiles, with the 95 % CI `low` to `high`. `failures`
        maps slide ids to reasons.
    """
    if output.exists() and not overwrite:
        raise EvoslideError(f"{output} exists. Give -o a new file, or pass --overwrite.")
    with BagExtractor(extraction, jobs) as extractor, create_temporary_directory() as bag_directory:
        if outlines is None:
            tiles = read_tile_directories(source, normal, extractor)
            slide_ids, fingerprints, failures = [], compute_fingerprints(tiles.features[:0]), {}
        else:
            loader = _select_annotated_slides(source, outlines, extraction.encoder)
            check_tumour_annotations(outlines, loader.slide_ids, tumour_classes)
            cases = loader.load(extractor, bag_directory)
            if not cases.features.has_tiles:
                raise EvoslideError(f"{source} has only slide vectors. Give slides, or bags with coordinates.")
            tiles = read_annotated_tiles(cases, outlines, tumour_classes)
            slide_ids, fingerprints, failures = loader.slide_ids, cases.fingerprints, loader.failures
    head_arrays = fit_tumour_head(tiles.features, tiles.is_tumour)
    TumourClassifier(tiles.spec, head_arrays, slide_ids, fingerprints).save(output)
    dice, low, high = cross_validate_dice(tiles.features, tiles.is_tumour, tiles.groups, tiles.slide_indices)
    return TumourResult(output, dice, low, high, len(tiles.features), failures)


def _select_annotated_slides(source: Path, annotations: Path, encoder: str | None) -> CaseLoader:
    loader = CaseLoader(source, None, SheetOptions(), SlideScope.ALL, encoder)
    loader.restrict_to_slides([name for name in loader.slide_ids if find_annotation_file(annotations, name)])
    if not loader.slide_ids:
        raise EvoslideError(f"{annotations} has annotations for no slide in {source}. Name them <slide id>.geojson.")
    return loader
