"""Embedding on a CPU, compared with LazySlide: whole processes, with weights and files already cached."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measurement import EVOSLIDE_COMMAND, measure_process, measure_seconds, print_result
from benchmarks.slide_writer import write_slide
from evoslide.encoders.catalogue import CATALOGUE
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.engine import ExtractionEngine

LAZYSLIDE_COMMAND = Path(".venv-bench/bin/python"), Path(__file__).with_name("lazyslide_run.py")


def measure_network_rate(**options):
    """Return the tiles per second of the encoder alone, on every core."""
    with closing(ExtractionEngine(ExtractionConfig(device="cpu", **options), None)) as engine:
        batches = [np.random.default_rng(0).integers(256, size=(16, 224, 224, 3), dtype=np.uint8)] * engine.jobs
        assert engine.spec  # fills the rest of the encoder's cache
        runtime = engine.get_runtime()
        list(engine.map_ordered(runtime, batches))
        return 6 * 16 * engine.jobs / measure_seconds(lambda: list(engine.map_ordered(runtime, 6 * batches)))


def time_embedding(name, slides, scratch, *extra_arguments, target=None, **options):
    """Run `evoslide embed` as a process, print its figures, and return its tiles per second.

    The network's rate is measured before and after, since a shared machine's speed drifts.
    """
    shutil.rmtree(scratch / "out", ignore_errors=True)
    network_rate = measure_network_rate(**options)
    arguments = [part for key, value in options.items() for part in (f"--{key}", value)]
    elapsed, peak_megabytes, _ = measure_process(
        *EVOSLIDE_COMMAND, "embed", slides, "-o", scratch / "out", "--device", "cpu", *arguments, *extra_arguments
    )
    network_rate = (network_rate + measure_network_rate(**options)) / 2
    tile_count = 0
    for path in (scratch / "out").glob("*.h5"):
        with h5py.File(path) as file:
            tile_count += len(file["features"])
    print_result(f"{name}: {tile_count:,} tiles in {elapsed:.1f} s", tile_count / elapsed, unit="tiles/s")
    print_result(
        f"  fraction of the network's rate ({network_rate:.0f} tiles/s)",
        tile_count / elapsed / network_rate,
        at_least=target,
    )
    print_result("  peak memory, readers included", peak_megabytes, at_most=1024, unit="MB")
    return tile_count / elapsed


def compare_with_lazyslide(data, scratch, encoder, mpp, size):
    slide = write_slide(data, scratch / "slide.svs", *size)
    evoslide_rate = time_embedding(f"{encoder}, {mpp} um/px", slide, scratch, target=0.85, encoder=encoder, mpp=mpp)
    for mode, target in (("tuned", 2), ("defaults", 6)):
        elapsed, peak_megabytes, output = measure_process(
            *LAZYSLIDE_COMMAND, slide, CATALOGUE[encoder].source, mpp, mode
        )
        rate = int(output.split()[-1]) / elapsed
        print_result(
            f"  times LazySlide, {mode} ({rate:.1f} tiles/s, {peak_megabytes:,.0f} MB)",
            evoslide_rate / rate,
            at_least=target,
        )


def bench_usual(data, scratch):
    compare_with_lazyslide(data, scratch, "densenet121", 1.0, (48_000, 36_000))


def bench_fine(data, scratch):
    compare_with_lazyslide(data, scratch, "densenet121", 0.5, (24_000, 18_000))


def bench_fractional(data, scratch):
    compare_with_lazyslide(data, scratch, "densenet121", 1.0, (48_003, 36_002))


def bench_transformer(data, scratch):
    compare_with_lazyslide(data, scratch, "dino-vits16", 1.0, (48_000, 36_000))


def bench_cases(data, scratch):
    slide = write_slide(data, scratch / "slide.svs", 48_000, 36_000)
    time_embedding("fp32", slide, scratch, precision="fp32")
    time_embedding("JPEG 2000", write_slide(data, slide, 48_000, 36_000, jpeg2000=True), scratch)
    time_embedding("JPEG 2000, 0.5 um/px", write_slide(data, slide, 24_000, 18_000, jpeg2000=True), scratch, mpp=0.5)
    time_embedding("100,000 px square, 4.0 um/px", write_slide(data, slide, 100_000, 100_000), scratch, mpp=4.0)
    time_embedding("100,000 px square", slide, scratch)
    write_slide(data, slide, 2048, 2048, 1.0)
    (scratch / "tiny").mkdir()
    for index in range(500):
        os.link(slide, scratch / f"tiny/{index}.svs")
    time_embedding("500 tiny slides", scratch / "tiny", scratch)
