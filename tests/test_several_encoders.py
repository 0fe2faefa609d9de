"""`embed` with several encoders writes the bags of separate runs, from one read of the tiles."""

import h5py
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from synthetic_inputs import TILE_PX, create_tissue_image

from evoslide import EvoslideError, embed
from evoslide.encoders.encoder import Encoder
from evoslide.encoders.torch_runtime import TorchRuntime
from evoslide.extraction import gpu_process, reading
from evoslide.extraction.reader_process import ReaderPool
from evoslide.slides.synthetic import write_slide

NAMES = ["test_resnet", "test_convnext"]  # 96 and 64 features
OPTIONS = {"tile_px": TILE_PX, "mpp": 1.0, "views": 2, "device": "cpu", "jobs": 1}


@pytest.fixture(autouse=True)
def host_runs_torch(monkeypatch):
    """Skip the conversion for OpenVINO."""
    monkeypatch.setattr(Encoder, "load_runtime", lambda encoder, *_: TorchRuntime(encoder, "cpu", "fp32"))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    paths = [tmp_path_factory.mktemp("weights") / "random.safetensors" for _ in NAMES]
    for name, path in zip(NAMES, paths, strict=True):
        save_file(timm.create_model(name).state_dict(), path)
    return paths


@pytest.fixture
def slides(tmp_path):
    (directory := tmp_path / "slides").mkdir()
    for pattern in ("glands", "sheets"):
        write_slide(directory / f"{pattern}.tif", create_tissue_image(pattern, 384), 1.0)
    return directory


@pytest.fixture
def read_counts(monkeypatch):
    """A list that gets the number of tiles in each chunk that the host pipeline reads."""
    counts, call = [], ReaderPool.call

    def count_tiles(pool, function, path, *arguments, **options):
        if function is reading.read_checked_tiles:
            counts.append(len(arguments[1]))
        return call(pool, function, path, *arguments, **options)

    monkeypatch.setattr(ReaderPool, "call", count_tiles)
    return counts


def assert_same_bags(result, expected):
    assert result.bags.keys() == expected.bags.keys() == {"glands", "sheets"}
    for slide_id, path in result.bags.items():
        with h5py.File(path) as bag, h5py.File(expected.bags[slide_id]) as expected_bag:
            for name in ("coords", "features", "views"):
                np.testing.assert_allclose(bag[name][:], expected_bag[name][:], rtol=1e-3, atol=1e-4)


def list_statuses(result):
    return [slide.status for slide in result.slides]


def test_bags_equal_those_of_separate_runs_and_tiles_are_read_once(tmp_path, slides, weights, read_counts, monkeypatch):
    results = embed(slides, tmp_path / "both", encoder=NAMES, weights=weights, **OPTIONS)
    assert sum(read_counts) == sum(slide.tile_count for slide in results[NAMES[0]].slides)

    emulate_gpu = "from evoslide.encoders import devices; devices.list_devices = lambda name: ['cpu'];"
    monkeypatch.setattr(gpu_process, "PROGRAM", emulate_gpu + gpu_process.PROGRAM)
    gpu_options = OPTIONS | {"device": "cuda", "precision": "fp32"}
    gpu_results = embed(slides, tmp_path / "gpu", encoder=NAMES, weights=weights, **gpu_options)

    for name, path in zip(NAMES, weights, strict=True):
        expected = embed(slides, tmp_path / name, encoder=name, weights=path, **OPTIONS)
        assert_same_bags(results[name], expected)
        assert_same_bags(gpu_results[name], expected)
        assert name in (tmp_path / "both" / name / "contact_sheet.html").read_text()
        assert list_statuses(embed(slides, tmp_path / "both" / name, weights=path, jobs=1)) == ["kept", "kept"]


def test_each_subdirectory_keeps_its_own_bags_and_settings(tmp_path, slides, weights):
    first_options = OPTIONS | {"encoder": NAMES[0], "weights": weights[0], "tile_px": 96, "views": 0}
    second_options = OPTIONS | {"encoder": NAMES[1], "weights": weights[1]}
    embed(slides / "glands.tif", tmp_path / "both" / NAMES[0], **first_options)
    embed(slides / "sheets.tif", tmp_path / "both" / NAMES[1], **second_options)
    results = embed(slides, tmp_path / "both", encoder=NAMES, weights=weights, device="cpu", jobs=1)
    assert list(map(list_statuses, results.values())) == [["kept", "embedded"], ["embedded", "kept"]]
    assert_same_bags(results[NAMES[1]], embed(slides, tmp_path / "second", **second_options))


def test_a_damaged_slide_fails_for_every_encoder(tmp_path, slides, weights, run_cli):
    (slides / "sheets.tif").write_bytes((slides / "sheets.tif").read_bytes()[:5000])
    arguments = ["--encoder", NAMES[0], "--weights", weights[0], "--encoder", NAMES[1], "--weights", weights[1]]
    result = run_cli("embed", slides, "-o", tmp_path / "both", "--device", "cpu", *arguments, exit_status=1)
    assert all(f"Failed, {name}/sheets" in result.stderr for name in NAMES)
    assert sorted(path.name for path in (tmp_path / "both").rglob("*.h5")) == ["glands.h5", "glands.h5"]
    assert not list((tmp_path / "both").rglob("*.partial"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": NAMES, "weights": "a.pt"}, "--weights was given 1 time for 2 encoders"),
        ({"encoder": ["one/model", "other/Model"]}, "would share a subdirectory"),
        ({"encoder": NAMES}, "holds the bags of one encoder"),
    ],
)
def test_ambiguous_encoders_are_refused(tmp_path, slides, options, message):
    (tmp_path / "slide.h5").touch()
    with pytest.raises(EvoslideError, match=message):
        embed(slides, tmp_path, **options)
