"""One reader's rate at 0.5 um/px against decoding alone, and a run whose network costs almost nothing."""

import os
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from timeit import Timer

import imagecodecs
import numpy as np
import simplejpeg
import tifffile
import timm
from safetensors.torch import save_file
from threadpoolctl import threadpool_limits

from benchmarks.cohort_runs import MPP, CohortRun, write_cohort
from benchmarks.measurement import print_result
from benchmarks.slide_writer import write_slide, write_strip_slide
from evoslide.extraction import reading
from evoslide.extraction.engine import GPU_BUFFER_BYTES, HOST_BUFFER_TILES
from evoslide.extraction.gpu_pipeline import GPU_CODECS, MAX_CHUNK_SIZE
from evoslide.extraction.shared_buffers import BufferPool
from evoslide.slides.formats import open_slide
from evoslide.slides.grid import create_grid, sort_for_reading

SLIDE_MPP = 0.25
TILE_PX = 224
REPEAT_COUNT = 5


def measure_rates(tile_count, functions):
    """Return each function's best tiles per CPU second. The calls alternate, so that machine load affects all alike."""
    durations = [
        [Timer(function, timer=time.process_time).timeit(1) for function in functions] for _ in range(REPEAT_COUNT)
    ]
    return tile_count / np.min(durations, axis=0)


def create_codec_run(path):
    """Return a function that decodes the first page of `path` with the codec alone, from bytes in memory."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        streams = [stream for stream, _ in file.filehandle.read_segments(page.dataoffsets, page.databytecounts)]
        decode = simplejpeg.decode_jpeg if page.compression == tifffile.COMPRESSION.JPEG else imagecodecs.jpeg2k_decode

    def decode_all():
        for stream in streams:
            decode(stream)

    return decode_all


def show_reader_rates(title, path, buffer):
    """Read every tile of the square slide `path`, so that the reader and the codec alone decode the same pixels."""
    slide = open_slide(path)
    grid = replace(create_grid(slide, TILE_PX * MPP / SLIDE_MPP, TILE_PX), checks_ink=False)
    tiles_per_side = slide.level_sizes[0][0] // grid.side
    coordinates = sort_for_reading(grid, grid.side * np.argwhere(np.ones((tiles_per_side, tiles_per_side)))[:, ::-1])

    def read_chunks(function, chunk_size, *arguments):
        reader = open_slide(path)
        for chunk in np.split(coordinates, range(chunk_size, len(coordinates), chunk_size)):
            function(reader, grid, chunk, buffer, *arguments)

    stages = {
        "decoding, resizing and checks": (reading.read_checked_tiles, HOST_BUFFER_TILES),
        "decoding for a GPU": (reading.decode_regions, buffer.size // (3 * grid.side**2), grid.side),
    }
    if slide.get_compressed_level(grid.level):
        stages["checked compressed bytes for a GPU"] = reading.read_compressed, MAX_CHUNK_SIZE, GPU_CODECS
    stage_runs = [partial(read_chunks, *arguments) for arguments in stages.values()]
    decoding_rate, *rates = measure_rates(len(coordinates), [create_codec_run(path), *stage_runs])
    print_result(f"{title}: decoding alone", decoding_rate, unit="tiles/s")
    for stage, rate in zip(stages, rates, strict=True):
        print_result(f"  {stage} ({rate:,.0f} tiles/s), relative", rate / decoding_rate, at_least=0.8)


def bench_reader(data, scratch):
    with closing(BufferPool(1, GPU_BUFFER_BYTES)) as buffers, buffers.acquire() as buffer, threadpool_limits(1):
        show_reader_rates("JPEG", write_slide(data, scratch / "jpeg.svs", 7168, 7168, 1.0), buffer)
        show_reader_rates("JPEG 2000", write_slide(data, scratch / "j2k.svs", 7168, 7168, 1.0, jpeg2000=True), buffer)
        show_reader_rates("JPEG strips", write_strip_slide(data, scratch / "strips.tif", 7168, 7168, 1.0), buffer)


def bench_small_network(data, scratch):
    weights_path = scratch / "test_vit.safetensors"
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), weights_path)
    slide_directory = write_cohort(data, scratch / "slides", 30_000, 24_000)
    run = CohortRun(slide_directory, scratch / "bags", "test_vit", "test_vit", weights_path, "cpu")
    core_count = min(4, len(os.sched_getaffinity(0)))
    run.time_evoslide(len(os.sched_getaffinity(0)))  # converts the network
    elapsed = run.time_evoslide(core_count)
    baseline, _ = run.time_dataloader(core_count)
    tile_count = run.count_tiles()
    print_result(
        f"test_vit, {core_count} cores: {tile_count:,} tiles in {elapsed:.1f} s", tile_count / elapsed, unit="tiles/s"
    )
    print_result(f"  times the DataLoader ({tile_count / baseline:,.0f} tiles/s)", baseline / elapsed, at_least=2)
