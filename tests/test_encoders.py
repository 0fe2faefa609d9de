"""The encoder catalogue, loading weights, and the OpenVINO runtime."""

import subprocess
import sys

import h5py
import numpy as np
import openslide
import pytest
import timm
import torch
import torchvision
import transformers
from synthetic_inputs import compute_cosine_similarities, create_tissue_image

from evoslide import EvoslideError, embed
from evoslide.encoders.catalogue import CATALOGUE, IMAGENET
from evoslide.encoders.encoder import Encoder
from evoslide.encoders.loading import load_network
from evoslide.encoders.network import Network
from evoslide.encoders.torch_runtime import TorchRuntime
from evoslide.slides.synthetic import write_slide

FEATURE_COUNTS = {
    "densenet121": 1024, "mobilenetv2": 1280, "efficientnet-b0": 1280, "resnet50": 2048, "inceptionv3": 2048,
    "dino-vits16": 384, "resnet18": 512, "kimianet": 1024, "uni": 1024, "uni2-h": 1536, "virchow": 2560,
    "virchow2": 2560,
    "h-optimus-0": 1536, "h-optimus-1": 1536, "h0-mini": 768, "gigapath": 1536, "kaiko-s16": 384, "kaiko-s8": 384,
    "kaiko-b16": 768, "kaiko-b8": 768, "kaiko-l14": 1024, "lunit-s16": 384, "lunit-s8": 384,
}  # fmt: skip
MILLIONS_OF_PARAMETERS = {
    "uni": 303,
    "uni2-h": 681,
    "virchow": 631,
    "virchow2": 631,
    "h-optimus-0": 1135,
    "h0-mini": 86,
    "gigapath": 1135,
}
TILES = np.stack([create_tissue_image(pattern, 224) for pattern in ("glands", "sheets", "fibres")])


def normalise_tiles(tiles):
    return torchvision.transforms.Normalize(*IMAGENET)(torch.tensor(tiles).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize("name", [name for name, spec in CATALOGUE.items() if spec.architecture])
def test_each_spec_builds_its_real_architecture(name):
    spec = CATALOGUE[name]
    with torch.device("meta"):
        network = load_network(spec, None, pretrained=False)
        assert network(torch.zeros(2, spec.tile_px, spec.tile_px, 3, dtype=torch.uint8)).shape == (
            2,
            FEATURE_COUNTS[name],
        )
    if name in MILLIONS_OF_PARAMETERS:
        assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(
            MILLIONS_OF_PARAMETERS[name], abs=1.5
        )


@pytest.mark.parametrize("name", ["phikon", "phikon-v2", "midnight"])
def test_transformers_specs_load_from_a_directory(tmp_path, name):
    config = transformers.ViTConfig if name == "phikon" else transformers.Dinov2Config
    model = transformers.AutoModel.from_config(config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2))
    model.eval().save_pretrained(tmp_path)
    features = Encoder(name, tmp_path).network(torch.tensor(TILES))
    images = torch.tensor(TILES).permute(0, 3, 1, 2) / 127.5 - 1 if name == "midnight" else normalise_tiles(TILES)
    tokens = model(images).last_hidden_state.detach()
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if name == "midnight" else tokens[:, 0]
    assert features.numpy() == pytest.approx(expected.numpy(), abs=1e-4)


def test_kimianet_pools_before_the_relu(tmp_path):
    backbone = torchvision.models.densenet121().features.eval()
    state = {f"module.model.0.{key}": value for key, value in backbone.state_dict().items()}
    torch.save(state | {"module.fc_4.weight": torch.zeros(30, 1024)}, tmp_path / "kimia.pth")
    features = Encoder("kimianet", tmp_path / "kimia.pth").network(torch.tensor(TILES)).numpy()
    assert (
        features == pytest.approx(backbone(normalise_tiles(TILES)).mean((2, 3)).detach().numpy(), abs=1e-4)
        and features.min() < 0
    )
    with pytest.raises(EvoslideError, match="--encoder kimianet"):
        _ = Encoder("densenet121", tmp_path / "kimia.pth").network


@pytest.mark.parametrize("name", ["densenet121", "dino-vits16"])
def test_rewrites_keep_timms_features_and_the_weights_digest(tmp_path, name):
    spec = CATALOGUE[name]
    original = timm.create_model(spec.architecture, num_classes=0).eval()
    torch.save(original.state_dict(), tmp_path / "weights.pth")
    network = load_network(spec, tmp_path / "weights.pth")
    assert network(torch.tensor(TILES)).numpy() == pytest.approx(
        original(normalise_tiles(TILES)).detach().numpy(), abs=1e-4
    )
    assert network.compute_weights_digest() == Network(original, spec).compute_weights_digest()


def test_a_timm_directory_is_an_encoder(tmp_path):
    model = timm.create_model("test_vit", num_classes=0).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    encoder = Encoder(str(tmp_path))
    tiles = TILES[:, : encoder.tile_px, : encoder.tile_px]
    expected = model(torch.tensor(tiles).permute(0, 3, 1, 2) / 127.5 - 1).detach().numpy()
    assert encoder.load_runtime("cpu", "auto", 1)(tiles) == pytest.approx(expected, abs=1e-3)


def test_errors_name_a_remedy(monkeypatch, small_encoder):
    with pytest.raises(EvoslideError, match="does not fit resnet50"):
        _ = Encoder("resnet50", small_encoder["weights"]).network
    with pytest.raises(EvoslideError, match="densenet121, mobilenetv2"):
        Encoder("densnet")

    def raise_unauthorised(*arguments, **options):
        raise OSError("401")

    monkeypatch.setattr(timm, "create_model", raise_unauthorised)
    with pytest.raises(EvoslideError, match=r"ask for access at https://huggingface\.co/MahmoodLab/UNI"):
        _ = Encoder("uni").network


def test_the_torch_runtime_matches_openvino(small_encoder):
    encoder = Encoder("resnet18", small_encoder["weights"], 64)
    tiles = TILES[:, 80:144, 80:144]
    expected = encoder.load_runtime("cpu", "fp32", 1)(tiles)
    assert compute_cosine_similarities(TorchRuntime(encoder, "cpu", "fp32")(tiles), expected).min() > 0.99999


def test_threads_may_make_their_first_calls_concurrently(small_encoder):
    program = """
import pathlib, sys, threading, numpy
from concurrent.futures import ThreadPoolExecutor
from evoslide.encoders.encoder import Encoder
runtime, start = Encoder("resnet18", pathlib.Path(sys.argv[1]), 64).load_runtime("cpu", "fp32", 2), threading.Barrier(8)
sys.setswitchinterval(1e-6)
list(ThreadPoolExecutor(8).map(lambda tiles: (start.wait(), runtime(tiles)), numpy.zeros((8, 1, 64, 64, 3), "u1")))
"""
    Encoder("resnet18", small_encoder["weights"], 64).load_runtime(
        "cpu", "fp32", 1
    )  # the program then converts nothing
    assert subprocess.run([sys.executable, "-c", program, small_encoder["weights"]], timeout=60).returncode == 0


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.data)])
def test_features_match_openslide_and_timm(tmp_path, request, is_real):
    path = (
        request.getfixturevalue("data_directory") / "slides/cmu-1-small-region.svs" if is_real else tmp_path / "s.tif"
    )
    if not is_real:
        write_slide(path, create_tissue_image(side=1400), 0.499, (1,))
    [bag] = embed(path, tmp_path / "out", device="cpu", tiling="grid").bags.values()  # no glass is filled
    with h5py.File(bag) as file:
        features, coords, side = file["features"][:], file["coords"][:], file["coords"].attrs["patch_size_level0"]
    slide = openslide.OpenSlide(path)
    tiles = np.stack(
        [slide.read_region(tuple(corner), 0, (side, side)).convert("RGB").resize((224, 224)) for corner in coords]
    )
    with torch.no_grad():
        expected = (
            timm.create_model("densenet121.tv_in1k", pretrained=True, num_classes=0)
            .eval()(normalise_tiles(tiles))
            .numpy()
        )
    assert compute_cosine_similarities(features, expected).min() >= 0.999
    errors = np.abs(features - expected).mean(axis=0) / expected.std(axis=0)
    assert np.quantile(errors, 0.99) < 0.15, "any one feature may be selected, so each must be close"
