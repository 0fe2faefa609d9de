"""Feature extraction on an NVIDIA GPU, against a tuned DataLoader and against the network alone."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from safetensors.torch import save_file

from benchmarks.cohort_runs import CohortRun, write_cohort
from benchmarks.measurement import print_result
from evoslide.encoders.catalogue import CATALOGUE
from evoslide.encoders.compilation import CompiledNetwork, compile_network
from evoslide.encoders.encoder import Encoder
from evoslide.encoders.loading import load_network
from evoslide.encoders.torch_runtime import create_compilation_target
from evoslide.extraction.gpu_pipeline import CODECS_VARIABLE, DEFAULT_CODECS
from evoslide.slides.compressed import JPEG, JPEG_2000

CORE_COUNTS = (4, 16)
SMALL_ENCODERS = ("densenet121", "dino-vits16")
LARGE_ENCODERS = ("uni", "virchow")  # ViT-L/16 and ViT-H/14
SLIDE_SIZES = {JPEG: (100_000, 80_000), JPEG_2000: (30_000, 24_000)}
MIN_SPEEDUPS = {JPEG: 3, JPEG_2000: 5}
TIMED_BATCH_COUNT = 20


def create_target(scratch, name):
    return create_compilation_target(Encoder(name, scratch / f"{name}.safetensors"), "cuda:0", "auto")


def prepare_encoder(scratch, name):
    """Write random weights for the encoder `name`, and fill its cache. Return the seconds that compiling took."""
    with torch.device("cuda"):
        state = load_network(CATALOGUE[name], None, pretrained=False).backbone.state_dict()
    save_file(state, scratch / f"{name}.safetensors")
    target = create_target(scratch, name)
    assert target.source.identity
    start = time.perf_counter()
    compile_network(target)
    return time.perf_counter() - start


def prepare_encoders(scratch, names):
    """Prepare each of the encoders `names` concurrently, in processes of their own."""
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool:
        for name, elapsed in zip(names, pool.map(prepare_encoder, [scratch] * len(names), names), strict=True):
            print_result(f"compiling {name}, beside the others", elapsed, unit="s")


def measure_network_rate(scratch, name):
    """Return the compiled network's tiles per second, on tiles that are already on the GPU."""
    target = create_target(scratch, name)
    network = CompiledNetwork(target)
    tiles = torch.randint(256, (target.batch_size, 224, 224, 3), dtype=torch.uint8, device="cuda")
    for _ in range(2):  # the first pass is a warm-up
        start = time.perf_counter()
        for _ in range(TIMED_BATCH_COUNT):
            network(tiles)
        torch.cuda.synchronize()
    return TIMED_BATCH_COUNT * len(tiles) / (time.perf_counter() - start)


def create_run(data, scratch, name, codec):
    """Describe a run of the encoder `name` on slides that `codec` compressed, and write those slides."""
    slide_directory = write_cohort(data, scratch / codec, *SLIDE_SIZES[codec], jpeg2000=codec == JPEG_2000)
    weights_path = scratch / f"{name}.safetensors"
    return CohortRun(slide_directory, scratch / "bags", name, CATALOGUE[name].architecture, weights_path, "cuda:0")


def time_run(run, core_count, gpu_codec):
    """Time `evoslide embed` with the GPU decoding `gpu_codec`, which may be "none". Print and return its rate."""
    with mock.patch.dict(os.environ, {CODECS_VARIABLE: gpu_codec}):
        elapsed = run.time_evoslide(core_count)
    decoder = "host" if gpu_codec == "none" else "GPU"
    title = f"{run.encoder}, {run.slide_directory.name} on the {decoder}, {core_count} cores"
    print_result(f"{title}: {run.count_tiles():,} in {elapsed:.1f} s", run.count_tiles() / elapsed, unit="tiles/s")
    return run.count_tiles() / elapsed


def compare_with_dataloader(run, core_count, codec):
    rates = {"host": time_run(run, core_count, "none"), "GPU": time_run(run, core_count, codec)}
    baseline_seconds, cosine = run.time_dataloader(core_count)
    baseline_rate = run.count_tiles() / baseline_seconds
    print_result(f"  DataLoader (least cosine {cosine:.4f})", baseline_rate, unit="tiles/s")
    for decoder, rate in rates.items():
        print_result(
            f"  times the DataLoader, decoding on the {decoder}", rate / baseline_rate, at_least=MIN_SPEEDUPS[codec]
        )


def compare_with_network(run, scratch, core_count):
    rate = time_run(run, core_count, DEFAULT_CODECS)
    network_rate = measure_network_rate(scratch, run.encoder)
    print_result(
        f"  fraction of the compiled network's rate ({network_rate:,.0f} tiles/s)", rate / network_rate, at_least=0.9
    )


def bench_cuda(data, scratch):
    if not torch.cuda.is_available():
        print("  skipped: no GPU")
        return
    with mock.patch.dict(os.environ, EVOSLIDE_CACHE=str(scratch / "cache")):
        prepare_encoders(scratch, SMALL_ENCODERS + LARGE_ENCODERS)
        for core_count in CORE_COUNTS:
            if core_count > len(os.sched_getaffinity(0)):
                print(f"  skipped: fewer than {core_count} cores")
                continue
            for name in SMALL_ENCODERS:
                compare_with_dataloader(create_run(data, scratch, name, JPEG), core_count, JPEG)
            compare_with_dataloader(create_run(data, scratch, "densenet121", JPEG_2000), core_count, JPEG_2000)
            for name in LARGE_ENCODERS:
                compare_with_network(create_run(data, scratch, name, JPEG), scratch, core_count)
