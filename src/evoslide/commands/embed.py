"""`embed`: a bag for each slide, and a contact sheet."""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from evoslide import progress
from evoslide.commands.contact_sheets import save_contact_sheet
from evoslide.commands.declarations import EMBED
from evoslide.commands.interface import implements
from evoslide.data.columns import SheetOptions
from evoslide.data.discovery import discover_files
from evoslide.extraction.batch import measure_tile_rate
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.engine import ExtractionEngine
from evoslide.extraction.existing_bags import inherit_directory_settings
from evoslide.extraction.extractor import extract_bags
from evoslide.extraction.slide_extraction import AUGMENTED_TILE_COUNT, SlideJob, SlideResult
from evoslide.utils.errors import EvoslideError, format_list, pluralize
from evoslide.utils.files import sanitize_filename

IMAGE_BYTES_PER_BAG = 150_000
METADATA_BYTES_PER_TILE = 25  # two int64 coordinates, a flag, a tissue fraction and a weight


@dataclass(frozen=True)
class CostEstimate:
    tile_count: int
    seconds: float
    disk_bytes: int


@dataclass(frozen=True)
class EmbedResult:
    output_directory: Path
    slides: list[SlideResult]  # sorted by slide id
    estimate: CostEstimate | None = None  # of a dry run

    @property
    def bags(self) -> dict[str, Path]:
        """The path of each bag that is up to date, by slide id."""
        return {slide.job.slide_id: slide.job.bag_path for slide in self.slides if slide.status in ("embedded", "kept")}

    @property
    def failures(self) -> dict[str, str]:
        """The reason for each failure, by slide id."""
        return {slide.job.slide_id: slide.warnings[0] for slide in self.slides if slide.status == "failed"}


@implements(EMBED)
def embed(
    slides: Path,
    output: Path,
    sheet: Path | None,
    shard: str | None,
    dry_run: bool,
    jobs: int | None,
    overwrite: bool,
    encoder: str | Sequence[str] | None,
    weights: Path | Sequence[Path] | None,
    extraction: ExtractionConfig,
    sheet_options: SheetOptions,
) -> EmbedResult | dict[str, EmbedResult]:
    """Each bag is `output/<slide id>.h5`, and one that is up to date is kept. A slide that fails does not raise.
    Extraction options that are left open are taken from the bags that `output` already holds.

    Each of several encoders writes to its own subdirectory, and those with the same tiles share one read of them.

    Returns
    -------
    EmbedResult
        `bags` maps slide ids to paths, and `failures` maps slide ids to reasons. With several encoders, a dict holds
        one result for each, by the name of its subdirectory.
    """
    configs = _configure_encoders(replace(extraction, overwrite_bags=overwrite), encoder, weights, output)
    discovered = discover_files(slides, only_slides=True, excluded_directory=output)
    slide_ids = _select_shard(sorted([*discovered.files, *discovered.unreadable]), shard)
    if discovered.ignored:
        ignored = format_list(f"{path.name} ({reason})" for path, reason in discovered.ignored.items())
        progress.log_message(f"Ignored: {ignored}.")
    slide_mpps = _read_slide_mpps(sheet, sheet_options, slide_ids) if sheet else {}
    slide_paths = {
        slide_id: discovered.files[slide_id] for slide_id in slide_ids if slide_id not in discovered.unreadable
    }
    configs = {directory: inherit_directory_settings(config, directory) for directory, config in configs.items()}
    embed_results = {}
    with closing(ExtractionEngine(list(configs.values()), jobs)) as engine:
        encoder_results = extract_bags(engine, slide_paths, list(configs), slide_mpps, dry_run)
        for index, (directory, results) in enumerate(zip(configs, encoder_results, strict=True)):
            for slide_id in set(slide_ids) - set(slide_paths):
                path, reason = discovered.unreadable[slide_id]
                job = SlideJob(slide_id, path, directory, encoder_index=index)
                results.append(SlideResult(job, "failed", 0, (reason,)))
            results.sort(key=lambda result: result.job.slide_id)
            estimate = _estimate_cost(engine, index, results) if dry_run else None
            if not dry_run:
                save_contact_sheet(engine, directory, results, shard)
            embed_results[directory.name] = EmbedResult(directory, results, estimate)
    return embed_results if len(configs) > 1 else embed_results[output.name]


def _configure_encoders(
    config: ExtractionConfig, encoder: str | Sequence[str] | None, weights: Path | Sequence[Path] | None, output: Path
) -> dict[Path, ExtractionConfig]:
    """Return the options of each encoder, by its output directory."""
    names = _to_strings(encoder) or [""]
    weights_paths = [Path(path) for path in _to_strings(weights)]
    if weights_paths and len(weights_paths) != len(names):
        raise EvoslideError(
            f"--weights was given {pluralize(len(weights_paths), 'time')} for {pluralize(len(names), 'encoder')}. "
            "Give it once for each --encoder, in the same order, or leave it out."
        )
    configs = [replace(config, encoder=name or None, weights=path) for name, path in zip_longest(names, weights_paths)]
    if len(configs) == 1:
        return {output: configs[0]}
    subdirectories = [sanitize_filename(Path(name).name) for name in names]
    if len({name.casefold() for name in subdirectories}) < len(names):
        raise EvoslideError(
            f"The encoders {format_list(names)} would share a subdirectory of {output}. "
            "Run those with the same name separately, each with its own -o."
        )
    if any(output.glob("*.h5")):
        raise EvoslideError(f"{output} holds the bags of one encoder. For several, give -o another directory.")
    return {output / name: config for name, config in zip(subdirectories, configs, strict=True)}


def _to_strings(value: str | Path | Iterable[str | Path] | None) -> list[str]:
    return [str(value)] if isinstance(value, str | Path) else list(map(str, value or ()))


def _select_shard(slide_ids: list[str], shard: str | None) -> list[str]:
    """Return part I of N of `slide_ids`. Part 0 is part N, so that job arrays may count from 0 or from 1."""
    if shard is None:
        return slide_ids
    match = re.fullmatch(r"(\d+)/(\d+)", shard.strip())
    part, part_count = (int(match[1]), int(match[2])) if match else (0, 0)
    if part_count == 0 or part > part_count:
        raise EvoslideError(f"--shard must be I/N, such as 3/10, with I from 1 to N; got {shard!r}.")
    return slide_ids[(part - 1) % part_count :: part_count]


def _read_slide_mpps(sheet_path: Path, options: SheetOptions, slide_ids: list[str]) -> dict[str, float]:
    from evoslide.data.roster import Roster
    from evoslide.data.sheet import read_sheet

    return Roster(read_sheet(sheet_path, options, require_labels=False), slide_ids).get_slide_mpps()


def _estimate_cost(engine: ExtractionEngine, encoder_index: int, results: list[SlideResult]) -> CostEstimate:
    setup = engine.setups[encoder_index]
    tile_counts = [result.tile_count for result in results if result.status == "planned"]
    image_count = sum(count + setup.config.views * min(AUGMENTED_TILE_COUNT, count) for count in tile_counts)
    bytes_per_tile = 4 * setup.spec.feature_count + METADATA_BYTES_PER_TILE
    return CostEstimate(
        tile_count=sum(tile_counts),
        seconds=image_count / measure_tile_rate(engine, encoder_index) if tile_counts else 0,
        disk_bytes=image_count * bytes_per_tile + len(tile_counts) * IMAGE_BYTES_PER_BAG,
    )
