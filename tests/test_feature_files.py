"""Discovering and reading other toolkits' feature files."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
import zarr
from synthetic_inputs import create_cohort

from evoslide import EvoslideError, check
from evoslide.data.discovery import discover_files
from evoslide.io.bag_file import BagFile
from evoslide.io.bag_summaries import summarize_bags

FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4)
FEATURE_MEAN = [4, 5, 6, 7]
COORDS = np.array([[0, 0], [224, 0], [448, 0]])

# Each dialect has its datasets, the attributes by HDF5 path, and the expected tile side and `in_pixels`.
DIALECTS = {
    "trident": ({"features": FEATURES, "coords": COORDS}, {"coords": {"patch_size_level0": 200}}, (200, True)),
    "clam": ({"features": FEATURES, "coords": COORDS}, {}, (224, True)),
    "stamp": ({"feats": FEATURES.astype(np.float16), "coords": COORDS}, {"/": {"tile_size_um": 128}}, (128, False)),
    "stamp with a unit": ({"feats": FEATURES, "coords": COORDS}, {"/": {"tile_size": 99, "unit": "um"}}, (99, False)),
    "oldest stamp": ({"feats": FEATURES, "coords": COORDS}, {}, (256, False)),
    "atlas": ({"features/uni": FEATURES, "coords": np.pad(COORDS, ((0, 0), (0, 3)))}, {}, (224, True)),
    "batch axis": ({"features": FEATURES[None]}, {}, None),
    "batch axis in coords": ({"features": FEATURES[None], "coords": COORDS[None]}, {}, (224, True)),
    "stamp with a batch axis": ({"feats": FEATURES[None], "coords": COORDS[None]}, {}, (256, False)),
    "slide vector": ({"features": FEATURES.mean(axis=0), "coords": COORDS}, {}, None),
    "NaN row": ({"features": np.vstack([FEATURES, [np.nan, 0, 0, 0]])}, {}, None),
}


def write_hdf5(path, datasets, attributes=None):
    """Write `datasets` and `attributes`, both keyed by HDF5 path, to the file `path`, and return it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)
    return path


@pytest.mark.parametrize("dialect", DIALECTS)
def test_hdf5_dialect_gives_the_mean_and_tile_layout(tmp_path, dialect):
    datasets, attributes, expected_layout = DIALECTS[dialect]
    with BagFile(write_hdf5(tmp_path / "s.h5", datasets, attributes)).open() as bag:
        mean, _ = bag.compute_mean()
        layout = bag.get_tile_layout()
    assert mean.tolist() == FEATURE_MEAN
    assert (None if layout is None else (layout.side, layout.in_pixels)) == expected_layout


def test_npy_torch_and_zarr_files_give_the_same_mean(tmp_path):
    np.save(tmp_path / "a.npy", FEATURES)
    torch.save(torch.tensor(FEATURES).half(), tmp_path / "b.pt")
    torch.save(FEATURES, tmp_path / "c.pt")
    table = zarr.open_group(tmp_path / "d.zarr").create_group("tables/uni_tiles", attributes={"region": "tiles"})
    table["X"] = FEATURES
    summaries = summarize_bags([BagFile(path) for path in discover_files(tmp_path).files.values()])
    assert [summary.mean.tolist() for summary in summaries] == [FEATURE_MEAN] * 4


def test_pickled_code_is_not_executed(tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesMarkerOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    torch.save(CreatesMarkerOnLoad(), tmp_path / "s.pt")
    [error] = summarize_bags([BagFile(tmp_path / "s.pt")])
    assert "not safe" in str(error)
    assert not marker_path.exists()


def test_discovery_finds_the_features_in_a_toolkit_output_directory(tmp_path):
    uni_path = write_hdf5(tmp_path / "20x/features_uni/s.h5", {"features": FEATURES})
    uni_path.with_suffix(".pt").touch()
    write_hdf5(tmp_path / "20x/patches/s_patches.h5", {"coords": COORDS})
    (tmp_path / "thumbnails").mkdir()
    (tmp_path / "thumbnails/s.jpg").touch()
    assert discover_files(tmp_path).files == {"s": uni_path}

    conch_path = write_hdf5(tmp_path / "20x/features_conch/s.h5", {"features": FEATURES})
    with pytest.raises(EvoslideError, match="several sets"):
        discover_files(tmp_path)
    assert discover_files(tmp_path, encoder="conch").files == {"s": conch_path}


@pytest.mark.parametrize("relative_paths", [("s1.svs", "s1.tiff"), ("A/s2.svs", "B/s2.svs")])
def test_slide_id_collision_names_both_files(tmp_path, relative_paths):
    for relative_path in relative_paths:
        (tmp_path / relative_path).parent.mkdir(exist_ok=True)
        (tmp_path / relative_path).touch()
    with pytest.raises(EvoslideError, match=".*".join(relative_paths)):
        discover_files(tmp_path)


def test_bags_from_another_distribution_get_a_warning(tmp_path, rng):
    bag_directory, sheet_path = create_cohort().write_bags(tmp_path)
    assert not any("encoder" in warning for warning in check(bag_directory, sheet_path).warnings)
    for slide_id in ("s001", "s002", "s003"):
        write_hdf5(bag_directory / f"{slide_id}.h5", {"features": rng.normal(8, 1, (5, 24))})
    assert any("another encoder: s001, s002, s003" in warning for warning in check(bag_directory, sheet_path).warnings)


def test_bags_that_name_different_encoders_are_refused(tmp_path):
    bag_directory, sheet_path = create_cohort().write_bags(tmp_path)
    for slide_id, encoder in (("s001", "uni"), ("s002", "conch")):
        write_hdf5(bag_directory / f"{slide_id}.h5", {"features": np.ones((2, 24))}, {"features": {"encoder": encoder}})
    with pytest.raises(EvoslideError, match="mixes extraction settings"):
        check(bag_directory, sheet_path)


def test_means_are_cached_until_a_file_changes(tmp_path, monkeypatch):
    bag_directory, _ = create_cohort().write_bags(tmp_path)
    bag_files = [BagFile(path) for path in sorted(bag_directory.iterdir())]
    summarize_bags(bag_files)
    write_hdf5(bag_files[0].path, {"features": FEATURES})
    opened_files, original_open = [], BagFile.open

    def record_open(bag_file):
        opened_files.append(bag_file)
        return original_open(bag_file)

    monkeypatch.setattr(BagFile, "open", record_open)
    assert summarize_bags(bag_files)[0].mean.tolist() == FEATURE_MEAN
    assert opened_files == bag_files[:1]


def test_reading_hdf5_does_not_import_torch(tmp_path):
    program = "import sys, evoslide; evoslide.check(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program, *create_cohort().write_bags(tmp_path)]).returncode == 0


@pytest.mark.data
@pytest.mark.parametrize("toolkit", ["clam", "lazyslide", "stamp_old", "trident"])
def test_real_toolkit_file_has_finite_tiles_with_coordinates(data_directory, toolkit):
    [path] = discover_files(data_directory / "feature_files" / toolkit).files.values()
    with BagFile(path).open() as bag:
        _, finite_tile_count = bag.compute_mean()
        assert finite_tile_count == bag.tile_count == len(bag.get_tile_layout().coords) > 1
