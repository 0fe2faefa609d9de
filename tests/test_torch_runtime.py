"""The torch runtime: batching across callers, half precision on CUDA, and compilation."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from synthetic_inputs import compute_cosine_similarities, create_tissue_image

from evoslide.encoders import compilation, torch_runtime
from evoslide.encoders.batching import TileBatcher
from evoslide.encoders.catalogue import CATALOGUE
from evoslide.encoders.encoder import Encoder
from evoslide.encoders.torch_runtime import TorchRuntime, create_compilation_target

TILES = np.stack([create_tissue_image(pattern, 224) for pattern in ("glands", "sheets", "fibres")])
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def create_random_encoder(name, directory, tile_px=None):
    architecture = CATALOGUE[name].architecture if name in CATALOGUE else name
    save_file(timm.create_model(architecture).state_dict(), directory / "random.safetensors")
    return Encoder(name, directory / "random.safetensors", tile_px)


def test_batches_fill_across_callers():
    batch, batch_sizes, gate = torch.zeros(8, 1), [], threading.Event()

    def run_network(tile_count):
        batch_sizes.append(tile_count)
        gate.wait()
        return 2 * batch

    batcher = TileBatcher(run_network, batch)
    requests = torch.arange(25.0)[:, None].split([1, 3, 11, 5, 5])
    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(batcher.encode, requests[0])]
        while not batch_sizes:
            time.sleep(0.01)
        futures += [pool.submit(batcher.encode, tiles) for tiles in requests[1:]]
        while batcher._queued_count < 25:
            time.sleep(0.01)
        gate.set()
    assert all(torch.equal(future.result(), 2 * tiles) for future, tiles in zip(futures, requests, strict=True))
    assert batch_sizes == [1, 8, 8, 8]


def test_a_network_error_reaches_the_caller():
    batcher = TileBatcher(lambda tile_count: 1 / 0, torch.zeros(8, 1))
    with pytest.raises(ZeroDivisionError):
        batcher.encode(torch.zeros(20, 1))


@pytest.mark.parametrize("name", ["resnet18", "test_vit"])
def test_reduced_precision_keeps_the_features(name, tmp_path):
    encoder = create_random_encoder(name, tmp_path, 160)
    tiles = TILES[:, :160, :160]
    expected = encoder.network(torch.tensor(tiles)).numpy()
    assert compute_cosine_similarities(TorchRuntime(encoder, "cpu", "bf16")(tiles), expected).min() > 0.999


def test_a_corrupt_compiled_network_is_not_loaded(tmp_path):
    target = create_compilation_target(create_random_encoder("test_vit", tmp_path), "cpu", "fp32")
    assert not target.is_cached()
    for suffix in (".pt2", ".pt"):
        target.get_cache_path(suffix).write_bytes(b"intact")
    compilation.save_cache(target.get_cache_path(".npz"), {"sums": np.array(target.compute_checksums())})
    assert target.is_cached()
    target.get_cache_path(".pt").write_bytes(b"broken")
    assert not target.is_cached()


@pytest.mark.cuda
@requires_cuda
@pytest.mark.parametrize("name", ["densenet121", "dino-vits16"])
def test_cuda_gives_the_cpus_features(name, tmp_path):
    encoder = create_random_encoder(name, tmp_path)
    expected = encoder.network(torch.tensor(TILES)).numpy()
    runtime = TorchRuntime(encoder, "cuda:0", "auto")
    requests = [np.random.default_rng(count).integers(3, size=count) for count in (1, 256, 600, 7, 64, 64)]
    with ThreadPoolExecutor(6) as pool:
        for indices, features in zip(requests, pool.map(lambda rows: runtime(TILES[rows]), requests), strict=True):
            assert compute_cosine_similarities(features, expected[indices]).min() >= 0.999
            assert (np.linalg.norm(features[:, None] - expected, axis=2).argmin(axis=1) == indices).all()


@pytest.mark.cuda
@requires_cuda
def test_a_long_job_switches_to_a_compiled_network_that_later_jobs_reuse(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_runtime, "COMPILE_AFTER_SECONDS", 0)
    encoder = create_random_encoder("test_vit", tmp_path)
    tiles = TILES[:, :160, :160]
    expected = encoder.network(torch.tensor(tiles)).numpy()
    runtime = TorchRuntime(encoder, "cuda:0", "auto")
    assert not runtime.is_compiled
    while not runtime.is_compiled:
        assert compute_cosine_similarities(runtime(tiles), expected).min() >= 0.999
        assert runtime.is_compiled or runtime._compiler, "the compilation failed"
        time.sleep(0.5)
    assert TorchRuntime(encoder, "cuda:0", "auto").is_compiled
