"""Extracting one slide's features into a bag for each encoder, from one read of its tiles."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from evoslide.extraction import cache, reading, tile_selection
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.engine import ExtractionEngine
from evoslide.extraction.pipeline import CELLULARITY, ChunkResult, NetworkError, TileOutput
from evoslide.extraction.slide_record import SlideRecord
from evoslide.io.bag import AugmentedViews, BagImages
from evoslide.io.bag_format import BagWriter, TileRecords
from evoslide.progress import ProgressCallback, ignore_progress, scale_progress
from evoslide.slides.annotations import find_annotation_file
from evoslide.slides.grid import compute_reading_order
from evoslide.slides.scale import ScaleOverride
from evoslide.slides.tile_quality import TileStatus, is_kept
from evoslide.slides.tiling import TileSizeError, TilingResult, find_tiles
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.errors import EvoslideError, pluralize
from evoslide.utils.files import atomic_write, lock_file

AUGMENTED_TILE_COUNT = 16  # the tiles of a slide that get augmented views
MAX_UNREADABLE_FRACTION = 0.2  # beyond it, the remaining tiles do not represent the slide
MAX_UNREPORTED_INK_FRACTION = 0.02
MAX_UNREPORTED_BLURRED_FRACTION = 0.2
MIN_UNREPORTED_TILE_COUNT = 4
MIN_PIXELS_PER_SECOND = 2e6  # extends the timeout of a thumbnail that is read from a large level


@dataclass(frozen=True)
class SlideJob:
    slide_id: str
    slide_path: Path
    bag_path: Path
    scale: ScaleOverride = field(default_factory=ScaleOverride)
    encoder_index: int = 0  # in `ExtractionEngine.setups`


@dataclass(frozen=True)
class SlideResult:
    job: SlideJob
    status: str  # "embedded", "kept", "planned" or "failed"
    tile_count: int = 0
    warnings: tuple[str, ...] = ()  # warnings, or the reason for a failure
    thumbnail: bytes | None = None  # only for a failed slide, which has no bag to hold it


class NoTissueError(EvoslideError):
    """A slide has no usable tile. Its thumbnail goes on the contact sheet."""

    def __init__(self, path: Path, tiling: TilingResult, mask: str | Path) -> None:
        qualifier = " free of ink" if tiling.ink_fraction else ""
        if isinstance(mask, Path):
            remedy = f"Check that {mask} was drawn on this slide."
            super().__init__(f"{path} has no tissue{qualifier} within its annotations. {remedy}")
        else:
            other_mask = "stain" if mask == "sobel" else "sobel"
            super().__init__(f"{path} has no tissue{qualifier}. If it has some, give --mask {other_mask}.")
        self.thumbnail = tiling.thumbnail


def embed_slide(
    engine: ExtractionEngine,
    jobs: Sequence[SlideJob],
    dry_run: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> list[SlideResult]:
    """Write the bag of each of `jobs` that has no valid one. With `dry_run`, only count its tiles.

    The jobs must have the same slide and `EncoderSetup.tile_settings`. A fault is returned as a failed result for
    each job that is not finished. The calls of `on_progress(fraction)` sum to at most 1.
    """
    results: dict[SlideJob, SlideResult] = {}
    reason, thumbnail = "", None
    try:
        for result in _embed_unless_cached(engine, jobs, dry_run, on_progress):
            results[result.job] = result
    except NetworkError:
        raise
    except NoTissueError as error:
        reason, thumbnail = str(error), error.thumbnail
    except TileSizeError as error:  # inherited settings cannot be changed, so that remedy is left out
        reason = " ".join(error.args[: 2 if engine.setups[jobs[0].encoder_index].config.is_inherited else 3])
    except EvoslideError as error:
        reason = str(error)
    except OSError as error:
        path = error.filename or jobs[0].bag_path
        reason = f"{path}: {error.strerror or error}. Check the path, its permissions and space."
    return [results.get(job) or SlideResult(job, "failed", 0, (reason,), thumbnail) for job in jobs]


def _embed_unless_cached(
    engine: ExtractionEngine, jobs: Sequence[SlideJob], dry_run: bool, on_progress: ProgressCallback
) -> Iterator[SlideResult]:
    mask = _resolve_mask(engine.setups[jobs[0].encoder_index].config, jobs[0])
    pending_keys: dict[SlideJob, str] = {}
    with ExitStack() as locks:
        for job in sorted(jobs, key=lambda job: job.bag_path):  # concurrent runs must lock in the same order
            setup = engine.setups[job.encoder_index]
            key = cache.compute_bag_key(setup.spec, setup.config, job.slide_path, mask)
            record = cache.load_valid_record(job.bag_path, key, job.scale)
            if record is None and not dry_run:
                locks.enter_context(lock_file(job.bag_path))
                record = cache.load_valid_record(job.bag_path, key, job.scale)  # another run may have held the lock
            if record is None:
                pending_keys[job] = key
            else:
                yield SlideResult(job, "kept", record.tile_count, record.warnings)
        if not pending_keys:
            return
        if not dry_run:
            engine.preload_pipeline()
        extraction = _SlideExtraction(engine, list(pending_keys), mask)
        if dry_run:
            status, tile_count, warnings = "planned", extraction.count_tiles(), extraction.warnings
        else:
            record = extraction.write_bags(pending_keys, on_progress)
            status, tile_count, warnings = "embedded", record.tile_count, record.warnings
    yield from (SlideResult(job, status, tile_count, warnings) for job in pending_keys)


def _resolve_mask(config: ExtractionConfig, job: SlideJob) -> str | Path:
    """Return the name of the tissue mask, or the path of the slide's annotation file."""
    if config.outlines is None:
        return config.mask_name
    path = find_annotation_file(config.outlines, job.slide_id)
    if path is None:
        raise EvoslideError(f"{config.outlines} has no {job.slide_id}.geojson. Add it, or leave out --mask.")
    return path


class _SlideExtraction:
    """The steps for one slide. Construction reads its metadata and finds its candidate tiles."""

    def __init__(self, engine: ExtractionEngine, jobs: Sequence[SlideJob], mask: str | Path) -> None:
        self._engine = engine
        self._jobs = jobs
        self._job = job = jobs[0]
        self._encoders = tuple(job.encoder_index for job in jobs)
        self._specs = [engine.setups[index].spec for index in self._encoders]
        self._config = engine.setups[job.encoder_index].config
        spec = self._specs[0]
        self._mask = mask
        self._is_cellular = spec.tile_filter == "cellular"
        self._info = engine.readers.call(reading.describe_slide, job.slide_path, job.scale)
        arguments = self._info.scale.mpp, spec.mpp, spec.tile_px, mask, spec.tiling
        extra_timeout = self._info.coarsest_level_pixels / MIN_PIXELS_PER_SECOND
        self._tiling = engine.readers.call(find_tiles, job.slide_path, *arguments, extra_timeout=extra_timeout)
        self._grid = self._tiling.grid
        self.warnings = (*self._info.scale.warnings, *self._tiling.warnings)

        self._coordinates = self._tiling.coordinates
        indices: Ints = np.arange(len(self._coordinates))
        if not len(indices):
            raise NoTissueError(job.slide_path, self._tiling, mask)
        if max_tiles := self._config.max_tiles:
            sample_size = max_tiles * (tile_selection.CELLULAR_RATIO if self._is_cellular else 1)
            indices = tile_selection.sample_indices(len(indices), sample_size)
        self._candidates = indices[compute_reading_order(self._grid, self._coordinates[indices])]

    def count_tiles(self) -> int:
        """Return the number of tiles that will be read for encoding."""
        candidate_count = len(self._candidates)
        return tile_selection.count_cellular_tiles(candidate_count) if self._is_cellular else candidate_count

    def write_bags(self, cache_keys: Mapping[SlideJob, str], on_progress: ProgressCallback) -> SlideRecord:
        """Encode the tiles, and write each job's bag atomically. Return their record, without a cache key."""
        tile_count = self.count_tiles()
        view_count = self._config.views * min(AUGMENTED_TILE_COUNT, tile_count)
        on_tiles_done = scale_progress(on_progress, 1 / (tile_count + view_count))
        specs = [
            replace(spec, provenance=self._describe_provenance(index))
            for spec, index in zip(self._specs, self._encoders, strict=True)
        ]

        with ExitStack() as files:
            writers = []
            for job, spec in zip(self._jobs, specs, strict=True):
                partial_path = files.enter_context(atomic_write(job.bag_path))
                file = files.enter_context(h5py.File(partial_path, "w", locking=False))
                writers.append(BagWriter(file, spec.feature_count, tile_count))
            with self._engine.encoding_slots:
                indices = self._select_most_cellular() if self._is_cellular else self._candidates
                statuses = self._write_features(writers, self._coordinates[indices], on_tiles_done)
                record = self._create_record(statuses)
                indices, statuses = indices[is_kept(statuses)], statuses[is_kept(statuses)]
                bag_views = self._encode_views(self._coordinates[indices], on_tiles_done)
            tiles = self._describe_tiles(indices, statuses)
            for job, spec, writer, views in zip(self._jobs, specs, writers, bag_views, strict=True):
                images = self._read_images(writer.features, tiles.coords)
                writer.finish(spec, tiles, images, views, replace(record, cache_key=cache_keys[job]).to_json())
        return record

    def _split_by_encoder(self, features: Floats) -> list[Floats]:
        """Split the last axis of the pipeline's concatenated `features`."""
        return np.split(features, np.cumsum([spec.feature_count for spec in self._specs[:-1]], dtype=int), axis=-1)

    def _describe_tiles(self, indices: Ints, statuses: Ints) -> TileRecords:
        tiles = self._tiling.tiles
        return TileRecords(
            coords=tiles.coordinates[indices] * self._grid.downsample,
            is_blurred=statuses == TileStatus.BLURRED,
            tissue_fractions=tiles.tissue_fractions[indices],
            weights=None if tiles.weights is None else tiles.weights[indices],
        )

    def _process_tiles(self, coordinates: Ints, output: TileOutput) -> Iterator[ChunkResult]:
        """Yield the results of consecutive chunks of `coordinates`. A small slide is still spread over every core."""
        pipeline = self._engine.get_pipeline()
        chunk_size = min(pipeline.get_max_chunk_size(self._grid), -(-len(coordinates) // self._engine.jobs))
        chunks = [coordinates[start : start + chunk_size] for start in range(0, len(coordinates), chunk_size)]
        return self._engine.map_ordered(
            lambda chunk: pipeline.process_chunk(self._job.slide_path, self._grid.restrict_to(chunk), chunk, output),
            chunks,
        )

    def _select_most_cellular(self) -> Ints:
        results = list(self._process_tiles(self._coordinates[self._candidates], CELLULARITY))
        statuses = np.concatenate([result.statuses for result in results])
        cellularities = np.full(len(statuses), -1.0)
        cellularities[is_kept(statuses)] = np.concatenate([result.values for result in results])
        return self._candidates[tile_selection.select_most_cellular(cellularities)]

    def _write_features(self, writers: Sequence[BagWriter], coordinates: Ints, on_tiles_done: ProgressCallback) -> Ints:
        """Append the kept tiles' features to each encoder's writer, and return every tile's status."""
        chunk_statuses = []
        for statuses, values in self._process_tiles(coordinates, self._encoders):
            for index, writer, features in zip(self._encoders, writers, self._split_by_encoder(values), strict=True):
                if not np.isfinite(features).all():
                    name, precision = self._engine.setups[index].spec.encoder, self._engine.get_runtime(index).precision
                    raise EvoslideError(
                        f"{self._job.slide_path} gave NaN features with {name} in {precision}. Use --precision fp32."
                    )
                if len(features):
                    writer.append(features)
            chunk_statuses.append(statuses)
            on_tiles_done(len(statuses))
        return np.concatenate(chunk_statuses)

    def _encode_views(self, coordinates: Ints, on_tiles_done: ProgressCallback) -> Sequence[AugmentedViews | None]:
        pipeline, view_count = self._engine.get_pipeline(), self._config.views
        if not view_count:
            return [None] * len(self._jobs)

        def encode_tile_views(corner: Ints) -> Floats:
            on_tiles_done(view_count)
            grid = self._grid.restrict_to(corner[None])
            return pipeline.encode_views(self._job.slide_path, grid, corner, view_count, self._encoders)

        indices = tile_selection.sample_indices(len(coordinates), AUGMENTED_TILE_COUNT)
        values = np.stack(list(self._engine.map_ordered(encode_tile_views, coordinates[indices])))
        return [AugmentedViews(features, indices) for features in self._split_by_encoder(values)]

    def _read_images(self, features: Any, level0_coordinates: Floats) -> BagImages:
        indices = tile_selection.select_exemplars(features)
        arguments = level0_coordinates[indices], self._grid.level0_side
        jpegs = self._engine.readers.call(reading.read_tile_jpegs, self._job.slide_path, *arguments)
        return BagImages(self._tiling.thumbnail, self._tiling.extent, jpegs, indices)

    def _describe_provenance(self, encoder_index: int) -> dict[str, Any]:
        runtime, options = self._engine.get_runtime(encoder_index), self._config
        return {
            "device": runtime.device,
            "precision": runtime.precision,
            "max_tiles": options.max_tiles,
            "mask": "outlines" if options.outlines else options.mask or "stain",
        }

    def _create_record(self, statuses: Ints) -> SlideRecord:
        """Summarise the tiles' `statuses`. Raise `EvoslideError` if too few tiles are usable."""
        path, tile_count = self._job.slide_path, len(statuses)
        unreadable_count = int((statuses == TileStatus.UNREADABLE).sum())
        if unreadable_count > max(1, MAX_UNREADABLE_FRACTION * tile_count) or unreadable_count == tile_count:
            raise EvoslideError(
                f"{path} is damaged: {unreadable_count} of {tile_count} tiles cannot be read. Copy it again."
            )
        if not is_kept(statuses).any():
            raise NoTissueError(path, self._tiling, self._mask)
        ink_fraction = self._tiling.ink_fraction + float(np.mean(statuses == TileStatus.INKED))
        return SlideRecord(
            cache_key="",
            path_digest=cache.compute_path_digest(path),
            mpp=self._info.scale.mpp,
            is_mpp_stated=self._info.scale.is_stated,
            width=self._info.width,
            height=self._info.height,
            origin=self._info.origin,
            backend=self._info.backend,
            tile_side=self._grid.level0_side,
            tile_count=int(is_kept(statuses).sum()),
            ink_fraction=ink_fraction,
            warnings=(*self.warnings, *_list_tile_warnings(statuses, ink_fraction)),
        )


def _list_tile_warnings(statuses: Ints, ink_fraction: float) -> list[str]:
    kept_count = int(is_kept(statuses).sum())
    blurred_fraction = (statuses == TileStatus.BLURRED).sum() / kept_count
    warnings = []
    if unreadable_count := int((statuses == TileStatus.UNREADABLE).sum()):
        warnings.append(f"{pluralize(unreadable_count, 'tile')} could not be read")
    if ink_fraction > MAX_UNREPORTED_INK_FRACTION:
        warnings.append(f"pen ink on {min(ink_fraction, 1):.0%} of its tiles, which are left out")
    if blurred_fraction > MAX_UNREPORTED_BLURRED_FRACTION:
        warnings.append(f"{blurred_fraction:.0%} of its tiles are blurred")
    if kept_count < MIN_UNREPORTED_TILE_COUNT:
        warnings.append(f"only {pluralize(kept_count, 'tile')}")
    return warnings
