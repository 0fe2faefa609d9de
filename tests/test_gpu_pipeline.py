"""The GPU pipeline writes the host pipeline's bags, and survives faults of the GPU process.

Without a GPU, the GPU process runs the same torch code on the CPU.
"""

import os
import subprocess
import sys
import time
from contextlib import closing

import h5py
import numpy as np
import psutil
import pytest
import tifffile
import torch
from synthetic_inputs import compute_cosine_similarities, create_tissue_image

from evoslide import EvoslideError
from evoslide.encoders.encoder import Encoder
from evoslide.encoders.torch_runtime import TorchRuntime
from evoslide.extraction import gpu_process
from evoslide.extraction.batch import embed_slides
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.engine import ExtractionEngine
from evoslide.extraction.gpu_process import GpuProcessPool
from evoslide.extraction.slide_extraction import SlideJob
from evoslide.slides.compressed import JPEG, JPEG_2000
from evoslide.slides.scale import ScaleOverride
from evoslide.slides.synthetic import write_slide

REQUIRES_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
EMULATE_GPU = """
from evoslide.encoders import devices
devices.list_devices = lambda name: ["cpu"]
"""


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=REQUIRES_CUDA)])
def gpu_options(request, monkeypatch):
    """The options that select the GPU pipeline, with every GPU decoder enabled."""
    pytest.importorskip("nvidia.nvimgcodec")
    monkeypatch.setenv("EVOSLIDE_GPU_DECODE", "jpeg,jpeg2000")
    if request.param == "cuda":
        return {"device": "cuda"}
    monkeypatch.setattr(gpu_process, "PROGRAM", EMULATE_GPU + gpu_process.PROGRAM)
    return {"device": "cuda", "precision": "fp32"}


@pytest.fixture(autouse=True)
def host_runs_torch(monkeypatch):
    """Make the reference the network in float32, with no conversion for OpenVINO."""
    monkeypatch.setattr(Encoder, "load_runtime", lambda encoder, *_: TorchRuntime(encoder, "cpu", "fp32"))


@pytest.fixture
def gpu_decoded_codecs(monkeypatch):
    """A list that gets the codec of each chunk of which the GPU decoded any tile."""
    codecs = []
    process_compressed = GpuProcessPool.process_compressed

    def record_codec(runtime, buffer, tiles, *arguments):
        result = process_compressed(runtime, buffer, tiles, *arguments)
        if result and len(result.values):
            codecs.append(tiles.codec)
        return result

    monkeypatch.setattr(GpuProcessPool, "process_compressed", record_codec)
    return codecs


def extract_bags(slide_paths, output_directory, **options):
    jobs = [
        SlideJob(path.stem, path, output_directory / f"{path.stem}.h5", ScaleOverride(0.25)) for path in slide_paths
    ]
    with closing(ExtractionEngine(ExtractionConfig(**options), 2)) as engine:
        return embed_slides(engine, jobs)


def assert_same_bags(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        assert (result.status, result.tile_count, result.warnings) == (
            "embedded",
            expected.tile_count,
            expected.warnings,
        )
        with h5py.File(result.job.bag_path) as bag, h5py.File(expected.job.bag_path) as expected_bag:
            assert (bag["coords"][:] == expected_bag["coords"][:]).all()
            assert (bag["blurred"][:] == expected_bag["blurred"][:]).all()
            for name in {"features", "views"} & set(expected_bag):
                actual, reference = (file[name][:].reshape(-1, file[name].shape[-1]) for file in (bag, expected_bag))
                assert compute_cosine_similarities(actual, reference).min() >= 0.999
                # Random weights give similar features for all tiles, so compare the differences between tiles too.
                tile_distance = np.linalg.norm(reference - reference.mean(axis=0), axis=1).mean()
                assert np.linalg.norm(actual - reference, axis=1).max() < 0.2 * tile_distance


def write_aperio(path, pixels, mpp, **options):
    description = f"Aperio Image Library\n|MPP = {mpp}"
    tifffile.imwrite(path, pixels, tile=(80, 80), photometric="rgb", description=description, metadata=None, **options)


def write_mixed_slides(directory):
    """Write slides that take each route: GPU decoding, host decoding, and reduced host decoding."""
    pixels = create_tissue_image(side=768).copy()
    pixels[300:360, 200:500] = 60, 100, 190  # ink
    rgb_jpeg = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)}
    write_aperio(directory / "rgb.svs", pixels, 0.499, **rgb_jpeg)
    write_aperio(directory / "jpeg2000.svs", pixels, 0.5, compression=33005, compressionargs={"codecformat": "j2k"})
    write_aperio(directory / "lzw.svs", pixels, 0.5, compression="lzw")
    write_slide(directory / "ycbcr.tif", pixels, 1.0)
    write_slide(directory / "reduced.tif", create_tissue_image(side=1152), 0.25, (1,))
    write_slide(directory / "damaged.tif", create_tissue_image(side=1536), 1.0)
    with tifffile.TiffFile(directory / "damaged.tif") as tiff, (directory / "damaged.tif").open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[14] + 3000)
        file.write(bytes(2000))
    return sorted(directory.glob("*.*"))


@pytest.mark.parametrize("options", [{"views": 2}, {"tile_filter": "cellular"}], ids=["views", "cellular"])
def test_bags_equal_the_hosts(tmp_path, small_encoder, gpu_options, gpu_decoded_codecs, options):
    slide_paths = write_mixed_slides(tmp_path)
    expected = extract_bags(slide_paths, tmp_path / "host", **small_encoder | options)
    assert_same_bags(extract_bags(slide_paths, tmp_path / "gpu", **small_encoder | options | gpu_options), expected)
    assert set(gpu_decoded_codecs) == {JPEG, JPEG_2000}
    if "views" in options:
        assert expected[0].warnings == ("16 tiles could not be read",)


@pytest.mark.data
def test_real_slides_give_the_hosts_features(data_directory, tmp_path, gpu_options, gpu_decoded_codecs):
    slide_paths = [
        data_directory / "slides/cmu-1-small-region.svs",
        data_directory / "slides/tcga-cr-7395-01a-01-ts1.svs",
    ]
    options = {"mpp": 0.45, "max_tiles": 32}  # level 0; the GPU decodes no JPEG 2000 at a fractional downsample
    expected = extract_bags(slide_paths, tmp_path / "host", **options, device="cpu")
    assert_same_bags(extract_bags(slide_paths, tmp_path / "gpu", **options | gpu_options), expected)
    assert set(gpu_decoded_codecs) == {JPEG, JPEG_2000}


@pytest.mark.parametrize("fault", ["os.abort()", "time.sleep(99)", "1 / 0"])
def test_a_failing_gpu_decoder_loses_no_tile(tmp_path, small_encoder, gpu_options, monkeypatch, fault):
    inject_fault = f"""
import os, time
from evoslide.slides.device.decoders import SegmentDecoder
SegmentDecoder.decode = lambda *arguments: {fault}
"""
    monkeypatch.setattr(gpu_process, "PROGRAM", inject_fault + gpu_process.PROGRAM)
    monkeypatch.setattr(gpu_process, "MIN_TIMEOUT_SECONDS", 0)
    monkeypatch.chdir(tmp_path)  # for any core dump
    write_slide(path := tmp_path / "s.tif", create_tissue_image(), 1.0)
    expected = extract_bags([path], tmp_path / "host", **small_encoder)
    options = small_encoder | gpu_options | {"read_timeout": 8}
    assert_same_bags(extract_bags([path], tmp_path / "gpu", **options), expected)


def test_a_gpu_that_cannot_start_ends_the_run(tmp_path, small_encoder, monkeypatch):
    write_slide(path := tmp_path / "s.tif", create_tissue_image(), 1.0)
    monkeypatch.setattr(gpu_process, "PROGRAM", "raise SystemExit")
    with pytest.raises(EvoslideError, match=r"GPU process crashed.*--device cpu"):
        extract_bags([path], tmp_path, **small_encoder | {"device": "cuda"})


@pytest.mark.skipif(sys.platform != "linux", reason="inspects /dev/shm")
def test_a_killed_run_leaves_no_process_and_no_shared_memory(tmp_path, small_encoder, gpu_options):
    write_slide(path := tmp_path / "s.tif", create_tissue_image(), 1.0)
    program = f"""
import time
from pathlib import Path, PosixPath
from evoslide.extraction import config, engine, gpu_process, slide_extraction
gpu_process.PROGRAM = {gpu_process.PROGRAM!r}
extraction_engine = engine.ExtractionEngine(config.ExtractionConfig(**{small_encoder | gpu_options!r}), 2)
job = slide_extraction.SlideJob("s", {path!r}, {tmp_path / "s.h5"!r})
print(slide_extraction.embed_slide(extraction_engine, [job])[0].status, flush=True)
time.sleep(99)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=environment) as run:
        assert run.stdout.readline() == b"embedded\n"
        children = run.children(recursive=True)
        assert not any(mapping.path.startswith("/dev/shm") for mapping in run.memory_maps())
        run.kill()
    assert len(children) == 3
    deadline = time.monotonic() + 30
    while any(is_alive(child) for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
