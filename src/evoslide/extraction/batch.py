"""Extracting the features of many slides, locally or on a Dask cluster."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import numpy as np

from evoslide import progress
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.engine import ExtractionEngine
from evoslide.extraction.slide_extraction import SlideJob, SlideResult, embed_slide
from evoslide.utils.cluster import cluster_map
from evoslide.utils.workers import thread_map

CPU_PROBE_TILES = 4  # per call, when the rate is measured on a CPU


def embed_slides(engine: ExtractionEngine, slide_jobs: Sequence[SlideJob], dry_run: bool = False) -> list[SlideResult]:
    """Run `embed_slide` for each group of `slide_jobs` that shares its tiles. Return the results in the jobs' order."""
    # An encoder that cannot be loaded raises here, rather than failing every slide.
    tile_settings = [setup.tile_settings for setup in engine.setups]
    jobs_by_tiles = defaultdict(list)
    for job in slide_jobs:
        jobs_by_tiles[job.slide_id, job.slide_path, job.scale, tile_settings[job.encoder_index]].append(job)
    groups = list(jobs_by_tiles.values())
    paths = [jobs[0].slide_path for jobs in groups]
    file_sizes = [max(1, path.stat().st_size) if path.exists() else 1 for path in paths]
    with progress.track_progress("Surveying" if dry_run else "Embedding", sum(file_sizes)) as on_progress:

        def embed_with_progress(index: int) -> list[SlideResult]:
            reported_fractions: list[float] = []

            def report_fraction(fraction: float) -> None:
                reported_fractions.append(fraction)
                on_progress(fraction * file_sizes[index])

            results = embed_slide(engine, groups[index], dry_run, report_fraction)
            report_fraction(1 - sum(reported_fractions))
            return results

        if engine.config.scheduler and not dry_run:
            mean_size = sum(file_sizes) / max(1, len(groups))
            group_results = _embed_on_cluster(engine, groups, progress.scale_progress(on_progress, mean_size))
        else:
            thread_count = min(engine.max_active_slides, max(1, len(groups)))
            group_results = thread_map(embed_with_progress, range(len(groups)), thread_count)
    results = {result.job: result for result in chain.from_iterable(group_results)}
    return [results[job] for job in slide_jobs]


def _embed_on_cluster(
    engine: ExtractionEngine, groups: Sequence[list[SlideJob]], on_groups_done: progress.ProgressCallback
) -> list[list[SlideResult]]:
    """Send each group of jobs to a worker, with absolute paths, since a worker has its own working directory."""
    assert engine.config.scheduler
    remote_configs = tuple(
        replace(
            config,
            weights=config.weights and config.weights.absolute(),
            mask=str(config.outlines.absolute()) if config.outlines else config.mask,
        )
        for config in (setup.config for setup in engine.setups)
    )
    remote_groups = [
        [replace(job, slide_path=job.slide_path.absolute(), bag_path=job.bag_path.absolute()) for job in jobs]
        for jobs in groups
    ]
    arguments = [(remote_configs, jobs) for jobs in remote_groups]
    group_results = []
    for index, results in cluster_map(_embed_on_worker, arguments, engine.config.scheduler):
        jobs = groups[index]
        if results is None:
            reason = f"{jobs[0].slide_path} was lost with the workers that tried it. Check their memory, and run again."
            results = [SlideResult(job, "failed", 0, (reason,)) for job in jobs]
        group_results.append([replace(result, job=job) for result, job in zip(results, jobs, strict=True)])
        on_groups_done(1)
    return group_results


@lru_cache(maxsize=1)
def _get_worker_engine(configs: tuple[ExtractionConfig, ...]) -> ExtractionEngine:
    from distributed import get_worker

    return ExtractionEngine(configs, get_worker().state.nthreads)


def _embed_on_worker(configs: tuple[ExtractionConfig, ...], jobs: list[SlideJob]) -> list[SlideResult]:
    return embed_slide(_get_worker_engine(configs), jobs)


def measure_tile_rate(engine: ExtractionEngine, encoder_index: int) -> float:
    """Return an encoder's tiles per second on this machine, measured on a few batches after a warm-up."""
    runtime, side = engine.get_runtime(encoder_index), engine.setups[encoder_index].encoder.tile_px
    batch_size = CPU_PROBE_TILES if runtime.device == "cpu" else runtime.batch_size
    batches = [np.zeros((batch_size, side, side, 3), np.uint8)] * engine.jobs
    list(engine.map_ordered(runtime, batches))
    start = time.perf_counter()
    tile_count = sum(len(features) for features in engine.map_ordered(runtime, 2 * batches))
    return tile_count / (time.perf_counter() - start)
