"""The bags that an output directory already holds: their settings are kept, and others' bags are not replaced."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import h5py

from evoslide import progress
from evoslide.extraction import cache
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.slide_record import SlideRecord
from evoslide.io import bag_format
from evoslide.io.feature_spec import GRID_TILING, LEGACY_TILING, FeatureSpec
from evoslide.slides.annotations import find_annotation_file
from evoslide.utils.errors import EvoslideError, format_list, pluralize

if TYPE_CHECKING:
    from evoslide.extraction.slide_extraction import SlideJob


@dataclass(frozen=True)
class BagHeader:
    spec: FeatureSpec
    record: SlideRecord
    view_count: int


def read_bag_header(path: Path) -> BagHeader | None:
    """Return what the bag at `path` states about its extraction, or None if it is not one of evoslide's bags."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            header = bag_format.read_header(file, path)
            view_count = file["views"].shape[1] if "views" in file else 0
            return BagHeader(
                FeatureSpec.from_json(header["recipe"]), SlideRecord.from_json(header["slide"]), view_count
            )
    except OSError, KeyError, ValueError:
        return None


def _find_any_header(bag_directory: Path) -> BagHeader | None:
    headers = (read_bag_header(path) for path in sorted(bag_directory.glob("*.h5")))
    return next(filter(None, headers), None)


def choose_paper_tiling(config: ExtractionConfig, bag_directory: Path) -> str:
    """Return the tiling of `config`, or else the papers' grid. Legacy bags in `bag_directory` have such a grid."""
    header = _find_any_header(bag_directory)
    return config.tiling or (LEGACY_TILING if header and header.spec.tiling == LEGACY_TILING else GRID_TILING)


def inherit_directory_settings(config: ExtractionConfig, bag_directory: Path) -> ExtractionConfig:
    """Fill the settings that `config` leaves open from the bags in `bag_directory`, if there are any.

    Nothing is inherited if `config` sets `overwrite_bags` and any extraction setting.
    """
    header = _find_any_header(bag_directory)
    if header is None or (config.overwrite_bags and config.has_bag_settings):
        return config
    inherited = config.inherit(header.spec, header.view_count)
    if not config.has_bag_settings:
        progress.log_message(f"Using the extraction settings of the bags in {bag_directory}.")
    return inherited


def require_replaceable(jobs: Sequence[SlideJob], spec: FeatureSpec, config: ExtractionConfig) -> None:
    """Refuse `jobs` if one would replace another slide's bag or other settings' bag, or if they would mix settings.

    A slide that changed at the same path may replace its own bag. `spec` is that of the bags to be written.
    """
    if config.overwrite_bags or not jobs:
        return
    directory, remedy = jobs[0].bag_path.parent, "Give -o another directory, or pass --overwrite to replace them."
    other_slide_ids = []
    for job, header in _iterate_headers(jobs):
        if differences := _list_setting_differences(header, spec, config):
            raise EvoslideError(
                f"{directory} holds bags with other extraction settings, such as {job.bag_path.name}: "
                f"{'; '.join(differences)}. {remedy}"
            )
        if not _is_same_slide(job, header, spec, config):
            other_slide_ids.append(job.slide_id)
    if other_slide_ids:
        raise EvoslideError(
            f"{directory} holds {pluralize(len(other_slide_ids), 'bag')} made from other files of the same name: "
            f"{format_list(other_slide_ids)}. {remedy}"
        )
    any_header = _find_any_header(directory)
    if any_header and (differences := spec.list_differences(any_header.spec)):
        raise EvoslideError(
            f"{directory} holds bags with other extraction settings: {'; '.join(differences)}. "
            "Give -o another directory."
        )


def _iterate_headers(jobs: Sequence[SlideJob]) -> Iterator[tuple[SlideJob, BagHeader]]:
    for job in jobs:
        if job.bag_path.exists() and (header := read_bag_header(job.bag_path)):
            yield job, header


def _list_setting_differences(header: BagHeader, spec: FeatureSpec, config: ExtractionConfig) -> list[str]:
    differences = spec.list_differences(header.spec)
    for flag, requested, stored in (
        ("--mask", config.mask_name, header.spec.provenance.get("mask")),
        ("--max-tiles", config.max_tiles, header.spec.provenance.get("max_tiles")),
        ("--views", config.views, header.view_count),
    ):
        if requested != stored:
            differences.append(f"{flag} {requested or 'none'} against {stored or 'none'}")
    return differences


def _is_same_slide(job: SlideJob, header: BagHeader, spec: FeatureSpec, config: ExtractionConfig) -> bool:
    """Return whether the bag was made from the slide of `job`: from the same path, or from the same contents."""
    if header.record.path_digest == cache.compute_path_digest(job.slide_path):
        return True
    mask = find_annotation_file(config.outlines, job.slide_id) if config.outlines else config.mask_name
    try:
        return mask is None or cache.compute_bag_key(spec, config, job.slide_path, mask) == header.record.cache_key
    except OSError:  # the slide will fail with this reason, and leave the bag as it is
        return True
