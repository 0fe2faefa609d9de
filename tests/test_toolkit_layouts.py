"""Other toolkits' output directories, and the comparison of the extraction settings that they state."""

import json
import struct

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
import zarr
from pyarrow import parquet
from synthetic_inputs import create_cohort
from test_feature_files import COORDS, FEATURE_MEAN, FEATURES, write_hdf5

from evoslide import EvoslideError, check, fit, query
from evoslide.data.discovery import discover_files
from evoslide.data.source import open_source
from evoslide.io.bag import TileLayout
from evoslide.io.bag_file import BagFile
from evoslide.io.feature_spec import FeatureSpec
from evoslide.report.geojson import write_cluster_geojson

TRIDENT_TILING = "20x_256px_0px_overlap"
BOUNDS = [5000, 9000, 4000, 3000]


def read_bag(path, encoder=None):
    """Return the spec, the layout and the mean of the feature file `path`."""
    with BagFile(path, encoder).open() as bag:
        return bag.spec, bag.get_tile_layout(), bag.compute_mean()[0].tolist()


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pt":
        torch.save(torch.tensor(array), path)
    elif path.suffix == ".npz":
        np.savez(path, features=array)
    else:
        np.save(path, array)
    return path


def write_stamp_file(path, extractor, features=FEATURES, tile_microns=256):
    attributes = {"extractor": extractor, "tile_size_um": tile_microns, "tile_size_px": 224}
    return write_hdf5(path, {"feats": features}, {"/": attributes})


def write_sheet(directory, cohort):
    cohort.sheet.to_csv(directory / "sheet.csv", index=False)
    return directory / "sheet.csv"


@pytest.mark.parametrize(
    ("fields", "other_fields", "is_compatible"),
    [
        ({"magnification": 20}, {"mpp": 256 / 224}, False),
        ({"magnification": 10}, {"mpp": 256 / 224}, False),
        ({"magnification": 20}, {"mpp": 0.25}, False),
        ({"magnification": 20}, {"magnification": 40}, False),
        ({"magnification": 20}, {"mpp": 0.5}, True),
        ({"magnification": 40}, {"mpp": 0.2325}, True),
        ({"magnification": 20}, {}, True),
        ({"mpp": 0.5}, {"mpp": 0.46}, False),
        ({"encoder": "gigapath-5d3e9f0a"}, {"encoder": "gigapath"}, True),
        ({"encoder": "uni_v2"}, {"encoder": "UNI2-h"}, True),
        ({"encoder": "mean-uni_v1"}, {"encoder": "uni"}, True),
        ({"encoder": "uni_v1"}, {"encoder": "uni_v2"}, False),
        ({"encoder": "virchow"}, {"encoder": "virchow-full"}, False),
        ({"encoder": "ctranspath"}, {"encoder": "chief-ctranspath"}, False),
        ({"encoder": "tuned-20260101"}, {"encoder": "tuned-20260601"}, False),
        ({"pooling": "cls"}, {"pooling": "mean"}, True),
        ({"pooling": "cls"}, {"pooling": "pooler"}, False),
    ],
)
def test_settings_are_compared_by_meaning(fields, other_fields, is_compatible):
    spec, other_spec = FeatureSpec(4, **fields), FeatureSpec(4, **other_fields)
    assert len(spec.list_differences(other_spec)) == len(other_spec.list_differences(spec)) == (not is_compatible)


@pytest.mark.parametrize(("key", "values"), [("pooling", ("unmasked cls", "cls")), ("weights", ("a", "b"))])
def test_a_difference_that_an_earlier_release_caused_names_the_remedy(key, values):
    spec, stored_spec = (FeatureSpec(4, "vit", **{key: value}) for value in values)
    [difference] = spec.list_differences(stored_spec)
    assert "release 0.1.0" in difference and "fit again" in difference


def test_a_model_of_slide_vectors_refuses_another_encoder_and_another_scale(tmp_path):
    cohort = create_cohort(patient_count=12, slides_per_patient=1)
    for slide_id, vector in zip(cohort.sheet["slide_id"], cohort.vectors, strict=True):
        for encoder in ("chief", "titan"):
            write_hdf5(tmp_path / f"job/{TRIDENT_TILING}/slide_features_{encoder}/{slide_id}.h5", {"features": vector})
    sheet_path = write_sheet(tmp_path, cohort)
    fit(tmp_path / "job", sheet_path, tmp_path / "study", method="pca", encoder="chief", jobs=1)
    assert len(query(tmp_path / "study", tmp_path / f"job/{TRIDENT_TILING}/slide_features_chief/s000.h5").answers) == 1
    with pytest.raises(EvoslideError, match="encoder titan against chief"):
        query(tmp_path / "study", tmp_path / f"job/{TRIDENT_TILING}/slide_features_titan/s000.h5")
    stamp_path = write_hdf5(tmp_path / "new.h5", {"feats": cohort.vectors[:3], "coords": COORDS})
    with pytest.raises(EvoslideError, match=r"scale 1\.14 um/px \(8\.75x\) against 20x"):
        query(tmp_path / "study", stamp_path)


@pytest.mark.parametrize(
    ("directory", "original_directory", "expected"),
    [
        ("slide_features_gigapath", "", "gigapath"),
        (f"{TRIDENT_TILING}/slide_features_ours", "", "ours"),
        ("copied", f"job/{TRIDENT_TILING}/slide_features_titan", "titan"),
        ("copied", rf"C:\job\{TRIDENT_TILING}\features_uni_v1", "uni_v1"),
        ("virchow2-5d3e9f0a", "", "virchow2"),
        ("features_train", "features_train", None),
    ],
)
def test_the_encoder_is_read_from_a_toolkits_directory(tmp_path, directory, original_directory, expected):
    attributes = {"features": {"savetodir": original_directory}}
    spec, _, _ = read_bag(write_hdf5(tmp_path / directory / "s.h5", {"features": FEATURES}, attributes))
    assert spec.encoder == expected


def test_an_encoder_that_the_files_do_not_have_is_refused(tmp_path):
    cohort = create_cohort(patient_count=10, slides_per_patient=1)
    for index, slide_id in enumerate(cohort.sheet["slide_id"]):
        name = ("gigapath", "gigapath-5d3e9f0a", "gigapath-0b902c5a")[index % 3]
        write_stamp_file(tmp_path / "stamp" / name / f"{slide_id}.h5", name, cohort.vectors[[index]])
    inputs = tmp_path / "stamp", write_sheet(tmp_path, cohort)
    assert len(discover_files(inputs[0]).files) == 10
    check(*inputs, encoder="prov-gigapath/prov-gigapath")
    with pytest.raises(EvoslideError, match=r"--encoder is uni, but .* holds features of gigapath"):
        check(*inputs, encoder="uni")

    write_stamp_file(tmp_path / "stamp/conch-5d3e9f0a/s000.h5", "conch")
    assert len(discover_files(inputs[0], encoder="gigapath").files) == 10
    with pytest.raises(EvoslideError, match="no features of uni, only conch-5d3e9f0a, gigapath"):
        check(*inputs, encoder="uni")


@pytest.mark.parametrize(
    ("encoder", "expected"),
    [
        ("gigapath", "features_gigapath"),
        ("slide_gigapath", "slide_features_gigapath"),
        ("TITAN", "slide_features_titan"),
        ("uni", "features_uni_v1"),
    ],
)
def test_the_encoder_option_selects_a_trident_directory(tmp_path, encoder, expected):
    for name in ("features_gigapath", "slide_features_gigapath", "slide_features_titan", "features_uni_v1"):
        write_hdf5(tmp_path / TRIDENT_TILING / name / "s.h5", {"features": FEATURES})
    assert discover_files(tmp_path, encoder=encoder).files["s"].parent.name == expected


def test_one_slide_at_two_magnifications_is_refused(tmp_path):
    for tiling in (TRIDENT_TILING, "10x_256px_0px_overlap"):
        write_hdf5(tmp_path / tiling / "features_uni_v1/s.h5", {"features": FEATURES})
    with pytest.raises(EvoslideError, match="several sets"):
        discover_files(tmp_path, encoder="uni_v1")


def test_the_encoder_option_selects_an_atlaspatch_dataset(tmp_path):
    path = write_hdf5(tmp_path / "s.h5", {"features/uni_v1": FEATURES, "features/conch_v1": -FEATURES})
    assert read_bag(path, "uni")[2] == FEATURE_MEAN
    for encoder in (None, "virchow2"):
        with pytest.raises(EvoslideError, match="conch_v1, uni_v1"):
            read_bag(path, encoder)


def test_a_trident_tensor_gets_its_settings_and_coordinates_from_the_job(tmp_path):
    write_array(tmp_path / TRIDENT_TILING / "features_uni_v1/s.pt", FEATURES)
    attributes = {"coords": {"patch_size_level0": 512}}
    write_hdf5(tmp_path / TRIDENT_TILING / "patches/s_patches.h5", {"coords": COORDS}, attributes)
    spec, layout, _ = read_bag(discover_files(tmp_path).files["s"])
    assert spec == FeatureSpec(4, "uni_v1", magnification=20, tile_px=256)
    assert (layout.coords.tolist(), layout.side) == (COORDS.tolist(), 512)


@pytest.mark.parametrize("feature_directory", ["patches_512/features/features_UNI", "patches_512/features"])
def test_a_torchmil_dataset_is_fitted_on_its_features(tmp_path, feature_directory):
    cohort, root = create_cohort(patient_count=12, slides_per_patient=1), tmp_path / "dataset"
    for slide_id, vector in zip(cohort.sheet["slide_id"], cohort.vectors, strict=True):
        write_array(root / feature_directory / f"{slide_id}.npy", np.tile(vector, (3, 1)))
        for name, array in {"labels": [1], "patch_labels": [0, 1, 0], "coords": COORDS}.items():
            write_array(root / "patches_512" / name / f"{slide_id}.npy", np.array(array))
    fit(root, write_sheet(tmp_path, cohort), tmp_path / "study", method="pca", jobs=1)
    assert (tmp_path / "study/cohort.csv").read_text().count(",used") == 12
    spec, layout, _ = read_bag(discover_files(root).files["s000"])
    assert (spec.feature_count, layout.coords.tolist(), layout.side) == (24, COORDS.tolist(), 224)


def write_slide2vec_array(path, artifact_type, array, **metadata):
    write_array(path, array)
    path.with_suffix(".meta.json").write_text(json.dumps({"artifact_type": artifact_type, **metadata}))
    return path


@pytest.mark.parametrize(("suffix", "annotation"), [(".pt", ""), (".npz", ""), (".pt", "tumor")])
def test_a_slide2vec_run_gives_its_encoder_scale_and_coordinates(tmp_path, suffix, annotation):
    tile_path = tmp_path / "tile_embeddings" / annotation / f"s.1{suffix}"
    metadata = {"encoder_name": "prism", "compatibility": {"tile_encoder": "virchow"}}
    write_slide2vec_array(tile_path, "tile_embeddings", FEATURES, **metadata)
    (tiles_directory := tmp_path / "tiles" / annotation).mkdir(parents=True)
    np.savez(tiles_directory / "s.1.coordinates.npz", x=COORDS[:, 0], y=COORDS[:, 1])
    tiling = {"requested_spacing_um": 0.5, "requested_tile_size_px": 224, "tile_size_lv0": 448}
    tiling_metadata = {"tiling": tiling, "slide": {"base_spacing_um": 0.25}}
    (tiles_directory / "s.1.coordinates.meta.json").write_text(json.dumps(tiling_metadata))
    assert discover_files(tmp_path).files == open_source(tile_path).discovered.files == {"s.1": tile_path}
    spec, layout, mean = read_bag(tile_path)
    assert (spec, mean) == (FeatureSpec(4, "virchow", mpp=0.5, tile_px=224), FEATURE_MEAN)
    assert (layout.coords.tolist(), layout.side, layout.mpp) == (COORDS.tolist(), 448, 0.25)

    slide_path = tmp_path / "slide_embeddings" / annotation / tile_path.name
    write_slide2vec_array(slide_path, "slide_embeddings", FEATURES[0], **metadata)
    write_array(tmp_path / "slide_latents/s.1.pt", FEATURES)
    assert discover_files(tmp_path, encoder="prism").files == {"s.1": slide_path}
    assert read_bag(slide_path)[:2] == (FeatureSpec(4, "prism", mpp=0.5, tile_px=224), None)
    with pytest.raises(EvoslideError, match="several sets"):
        discover_files(tmp_path)


def test_slide2vec_regions_are_read_as_their_tiles(tmp_path):
    path = write_slide2vec_array(tmp_path / "s.npz", "hierarchical_embeddings", np.stack([FEATURES, FEATURES]))
    assert read_bag(path)[1:] == (None, FEATURE_MEAN)


@pytest.mark.parametrize(("tile_um", "scale"), [(112, {"mpp": 0.5}), ("20x", {"magnification": 20})])
def test_slideflow_bags_give_their_settings_and_top_left_corners(tmp_path, tile_um, scale):
    path = write_array(tmp_path / "s.pt", FEATURES)
    np.savez(tmp_path / "s.index.npz", COORDS + 112)
    extractor = {"class": "slideflow.model.extractors.virchow.VirchowFeatures", "kwargs": {}}
    (tmp_path / "bags_config.json").write_text(json.dumps({"extractor": extractor, "tile_px": 224, "tile_um": tile_um}))
    assert discover_files(tmp_path).files == {"s": path}
    spec, layout, _ = read_bag(path)
    assert spec == FeatureSpec(4, "Virchow", tile_px=224, **scale)
    assert (layout.coords.tolist(), layout.side) == (COORDS.tolist(), 224)


def write_lazyslide_store(path, features_by_table, zarr_format=3):
    """Write a SpatialData store whose tiles are at `COORDS`, in reverse order, within `BOUNDS`."""
    attributes = {"slide_properties": {"mpp": None, "bounds": BOUNDS}, "tile_spec": {"tiles": {"width": 224}}}
    root = zarr.open_group(path, zarr_format=zarr_format, attributes=attributes)
    for name, features in features_by_table.items():
        table = root.create_group(f"tables/{name}", attributes={"region": "large" if "large" in name else "tiles"})
        table["obs/tile_id"] = np.arange(3)
        if features is not None:
            table["X"] = features
    square = 224.0 * np.array([(1, 0), (1, 1), (0, 1), (0, 0), (1, 0)])
    polygons = [struct.pack("<BIII", 1, 3, 1, 5) + (corner + BOUNDS[:2] + square).tobytes() for corner in COORDS]
    (path / "shapes/tiles").mkdir(parents=True)
    shapes = pa.table({"tile_id": [2, 1, 0], "geometry": polygons[::-1]})
    parquet.write_table(shapes, path / "shapes/tiles/shapes.parquet")
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_lazyslide_store_gives_its_features_beside_other_tables(tmp_path, zarr_format):
    tables = {"uni_tiles": FEATURES, "tiles_graph": None, "uni_tiles_text_similarity": FEATURES[:, :2]}
    path = write_lazyslide_store(tmp_path / "s.zarr", tables, zarr_format)
    spec, layout, mean = read_bag(path)
    assert (spec, mean) == (FeatureSpec(4, "uni", tile_px=224), FEATURE_MEAN)
    assert (layout.coords - layout.origin).tolist() == COORDS.tolist()
    with pytest.raises(EvoslideError, match="no features of virchow2, only uni_tiles"):
        read_bag(path, "virchow2")


def test_one_encoder_on_two_lazyslide_tilings_needs_the_tables_name(tmp_path):
    path = write_lazyslide_store(tmp_path / "s.zarr", {"uni_tiles": FEATURES, "uni_large": -FEATURES})
    with pytest.raises(EvoslideError, match="uni_large, uni_tiles"):
        read_bag(path, "uni")
    assert read_bag(path, "uni_tiles")[2] == FEATURE_MEAN


@pytest.mark.parametrize("mpp", [None, h5py.Empty("f4"), np.nan, "None"], ids=["absent", "null", "nan", "text"])
def test_an_anndata_file_without_mpp_has_coordinates_and_an_origin(tmp_path, mpp):
    datasets = {"X": FEATURES, "obsm/spatial": COORDS + BOUNDS[:2], "uns/slide_properties/bounds": BOUNDS}
    datasets |= {"uns/tile_spec/width": 224, "uns/tile_spec/base_downsample": 2.0}
    if mpp is not None:
        datasets |= {"uns/tile_spec/mpp": mpp, "uns/slide_properties/mpp": mpp}
    spec, layout, _ = read_bag(write_hdf5(tmp_path / "s.h5ad", datasets))
    assert (spec.mpp, layout.mpp, layout.side) == (None, None, 448)
    assert (layout.coords - layout.origin).tolist() == COORDS.tolist()


def test_each_cluster_has_the_name_and_colour_that_qupath_requires(tmp_path):
    write_cluster_geojson(tmp_path / "s.geojson", COORDS, TileLayout(COORDS, 224), np.array([0, 3, 0]))
    features = json.loads((tmp_path / "s.geojson").read_text())["features"]
    first, second, third = (feature["properties"]["classification"] for feature in features)
    assert first == third and first["color"] != second["color"]
    assert second["name"] == "Cluster 4"
    assert [type(value) is int and 0 <= value <= 255 for value in second["color"]] == [True] * 3
