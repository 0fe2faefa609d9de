"""A truncated or corrupt file of any kind gives a result, or an error that names the file."""

import json
import shutil
from contextlib import closing
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
import timm
import torch
import zarr
from PIL import Image
from safetensors.torch import save_file
from scanners import SCANNERS
from synthetic_inputs import create_cohort, create_tissue_image

from evoslide import EvoslideError, check, query
from evoslide.encoders.encoder import Encoder
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.engine import ExtractionEngine
from evoslide.extraction.slide_extraction import SlideJob, embed_slide
from evoslide.io.bag_file import BagFile
from evoslide.io.bag_summaries import summarize_bags
from evoslide.slides.annotations import compute_coverage, read_tumour_layers
from evoslide.slides.scale import ScaleOverride
from evoslide.slides.synthetic import write_slide
from evoslide.utils.cache import get_or_compute

CORRUPTION_COUNT = 12
FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4)


def iterate_corruptions(path):
    """Damage the file `path`, or a file below it, and yield; then restore it. Repeats `CORRUPTION_COUNT` times.

    Corruptions alternate between overwriting random bytes, mostly near the header, and truncating the file.
    """
    rng = np.random.default_rng(0)
    file_paths = sorted(entry for entry in (path, *path.rglob("*")) if entry.is_file() and entry.stat().st_size)
    for iteration in range(CORRUPTION_COUNT):
        file_path = file_paths[rng.integers(len(file_paths))]
        original = np.frombuffer(file_path.read_bytes(), np.uint8)
        offset_limit = min(len(original), rng.choice([300, 3000, len(original)]))
        offsets = rng.integers(offset_limit, size=rng.choice([2, 30]))
        damaged = original.copy()
        damaged[offsets] = rng.integers(256, size=len(offsets))
        if iteration % 2:
            damaged = original[: rng.integers(len(original))]
        file_path.write_bytes(damaged.tobytes())
        yield
        file_path.write_bytes(original.tobytes())


def assert_errors_name_the_file(path, read_file, filename=None):
    """Assert that some corruptions of `path` make `read_file()` fail, and that every message holds `filename`.

    `read_file` fails by raising `EvoslideError`, or by returning messages. `filename` defaults to that of `path`.
    """
    assert not read_file()
    messages = []
    for _ in iterate_corruptions(path):
        try:
            messages += read_file() or []
        except EvoslideError as error:
            messages.append(str(error))
    assert messages
    for message in messages:
        assert (filename or path.name) in message


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def write_zarr(path):
    table = zarr.open_group(path).create_group("tables/uni_tiles", attributes={"region": "tiles"})
    table["X"] = FEATURES


BAG_WRITERS = {
    "s.h5": partial(write_hdf5, features=FEATURES, coords=np.eye(3, 2)),
    "s.h5ad": partial(write_hdf5, X=FEATURES),
    "s.npy": lambda path: np.save(path, FEATURES),
    "s.pt": partial(torch.save, torch.tensor(FEATURES)),
    "s.zarr": write_zarr,
}


@pytest.mark.parametrize("filename", BAG_WRITERS)
def test_damaged_imported_bag_is_named(tmp_path, filename):
    path = tmp_path / filename
    BAG_WRITERS[filename](path)

    def summarize_bag():
        return [str(result) for result in summarize_bags([BagFile(path)]) if isinstance(result, Exception)]

    assert_errors_name_the_file(path, summarize_bag)


@pytest.mark.parametrize("filename", ["t.npz", "t.parquet", "t.csv", "sheet.csv", "sheet.xlsx"])
def test_damaged_vector_table_or_sheet_is_named(tmp_path, filename):
    dataset, path = create_cohort(patient_count=4), tmp_path / filename
    vectors_path, sheet_path = dataset.write(tmp_path)
    table = pd.DataFrame(dataset.vectors, dataset.sheet["slide_id"]).add_prefix("f")
    table.to_parquet(tmp_path / "t.parquet")
    table.to_csv(tmp_path / "t.csv")
    shutil.copy(vectors_path, tmp_path / "t.npz")
    dataset.sheet.to_excel(tmp_path / "sheet.xlsx")
    inputs = (vectors_path, path) if filename.startswith("sheet") else (path, sheet_path)

    def check_inputs():
        check(*inputs)

    assert_errors_name_the_file(path, check_inputs)


def test_damaged_native_bag_never_changes_a_prediction(slide_study, tmp_path):
    bag_path = shutil.copyfile(slide_study / "study/features/S03.h5", tmp_path / "query.h5")
    [expected] = query(slide_study / "study", bag_path).answers

    def query_bag():
        result = query(slide_study / "study", bag_path, output=tmp_path / "pages")
        assert all(answer.probabilities == expected.probabilities for answer in result.answers)
        return list(result.failures.values())

    assert_errors_name_the_file(bag_path, query_bag)


def write_plain_image(filename, directory, pixels):
    Image.fromarray(pixels).save(directory / filename)
    return directory / filename


def write_ome_tiff(directory, pixels):
    path = directory / "s.ome.tif"
    tifffile.imwrite(path, pixels, tile=(128, 128), compression="zlib", metadata={"PhysicalSizeX": 1})
    return path


def write_pyramidal_tiff(directory, pixels):
    write_slide(directory / "s.tif", pixels, 1.0)
    return directory / "s.tif"


SLIDE_WRITERS = SCANNERS | {
    "ome": write_ome_tiff,
    "pyramid": write_pyramidal_tiff,
    "png": partial(write_plain_image, "s.png"),
    "jpg": partial(write_plain_image, "s.jpg"),
}


@pytest.fixture(scope="module")
def engine(small_encoder):
    with closing(ExtractionEngine(ExtractionConfig(**small_encoder, read_timeout=20), 1)) as engine:
        yield engine


@pytest.mark.parametrize("slide_format", SLIDE_WRITERS)
def test_damaged_slide_is_named_and_leaves_no_bag(tmp_path, engine, slide_format):
    slide_directory, bag_path = tmp_path / "slides", tmp_path / "s.h5"
    slide_directory.mkdir()
    slide_path = SLIDE_WRITERS[slide_format](slide_directory, create_tissue_image(side=256))
    if slide_path.is_dir():
        slide_path = min(slide_path.iterdir())
    job = SlideJob("s", slide_path, bag_path, ScaleOverride(1.0))

    def extract_bag():
        slide_path.touch()  # so that the reader opens it again when only a companion file has changed
        [result] = embed_slide(engine, [job])
        is_embedded = result.status == "embedded"
        assert bag_path.exists() == is_embedded
        bag_path.unlink(missing_ok=True)
        return [] if is_embedded else list(result.warnings)

    assert_errors_name_the_file(slide_directory, extract_bag, slide_path.name)


def test_damaged_annotation_file_is_named(tmp_path):
    path, ring = tmp_path / "s.geojson", [[0, 0], [300, 0], [300, 300], [0, 0]]
    path.write_text(json.dumps([{"geometry": {"type": "Polygon", "coordinates": [ring]}}]))

    def measure_coverage():
        assert 0 <= compute_coverage(read_tumour_layers(path), np.zeros((1, 2)), 100) <= 1

    assert_errors_name_the_file(path, measure_coverage)


@pytest.mark.parametrize(("filename", "save_weights"), [("w.safetensors", save_file), ("w.pth", torch.save)])
def test_damaged_weights_file_is_named(tmp_path, filename, save_weights):
    path = tmp_path / filename
    save_weights(timm.create_model("test_resnet").state_dict(), path)

    def load_network():
        assert Encoder("test_resnet", path).network is not None

    assert_errors_name_the_file(path, load_network)


def test_damaged_cache_entries_are_recomputed(tmp_path, monkeypatch):
    weights_path, cache_directory = tmp_path / "w.pth", tmp_path / "cache"
    torch.save(timm.create_model("test_resnet").state_dict(), weights_path)
    monkeypatch.setenv("EVOSLIDE_CACHE", str(cache_directory))
    bag_directory, _ = create_cohort(patient_count=4).write_bags(tmp_path)
    bag_files = [BagFile(path) for path in sorted(bag_directory.iterdir())]

    def compute_cached_results():
        encoder = Encoder("test_resnet", weights_path, 32)
        return (
            [summary.mean.tolist() for summary in summarize_bags(bag_files)],
            encoder.identity,
            encoder.load_runtime("cpu", "fp32", 1)(create_tissue_image(side=32)[None]).tolist(),
            get_or_compute(cache_directory / "fold.npz", lambda: {"rows": FEATURES})["rows"].tolist(),
        )

    expected = compute_cached_results()
    for _ in iterate_corruptions(cache_directory):
        assert compute_cached_results() == expected
