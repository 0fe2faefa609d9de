"""Tiles that fit the tissue: their placement, weights and filled glass, and the tilings of earlier bags."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from synthetic_inputs import SMALL_BUDGETS, TILE_PX, create_tissue_image, read_bag_features, write_slides

from evoslide import EvoslideError, embed, fit, query
from evoslide.io.bag import Bag
from evoslide.io.bag_file import BagFile
from evoslide.slides.formats import open_slide
from evoslide.slides.glass_fill import fill_glass
from evoslide.slides.grid import read_tile
from evoslide.slides.placement import place_tiles
from evoslide.slides.synthetic import GLASS_COLOUR, write_slide
from evoslide.slides.tiling import find_tiles

SIDE = 640
STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def tissue():
    """A square of `SIDE` pixels that is all tissue."""
    return create_tissue_image("sheets", 1280)[320:960, 320:960]


def write_cut_slide(path, tissue, is_tissue, mpp=1.0):
    write_slide(path, np.where(is_tissue[..., None], tissue, np.uint8(GLASS_COLOUR)), mpp)
    return path


def create_strip(width, degrees, offset):
    rows, columns = np.mgrid[:SIDE, :SIDE] - SIDE / 2
    angle = np.radians(degrees)
    return (np.abs(rows * np.cos(angle) - columns * np.sin(angle) - offset) < width / 2) & (
        np.hypot(rows, columns) < 280
    )


def read_tiling(path):
    with BagFile(path).open() as bag:
        return bag.spec.tiling


@pytest.mark.parametrize("width", [62, 30])
@pytest.mark.parametrize(("degrees", "offset"), [(0, 0), (0, 32), (90, 0), (90, 13), (45, 0), (20, 21)])
def test_the_encoder_sees_a_cores_tissue_once_and_no_glass(tissue, tmp_path, width, degrees, offset):
    is_core = create_strip(width, degrees, offset)
    reader = open_slide(write_cut_slide(tmp_path / "s.tif", tissue, is_core, 3.5))
    tiles = find_tiles(reader, 3.5, 3.5, TILE_PX, "stain").tiles
    fractions = [is_core[y : y + TILE_PX, x : x + TILE_PX].mean() for x, y in tiles.coordinates]
    assert tiles.tissue_fractions == pytest.approx(fractions, abs=0.06)
    assert min(fractions) > 0.7 * width / TILE_PX
    assert 0.8 < tiles.weights.sum() * TILE_PX**2 / is_core.sum() < 1.05
    pixels = np.stack([read_tile(reader, tiles.grid, x, y) for x, y in tiles.coordinates.tolist()])
    assert (pixels[..., 1] > 225).mean() < 0.003


def test_fragments_and_thin_cores_give_tiles_and_debris_gives_none(tissue, tmp_path):
    boxes = [(10, 10, 300, 300), (500, 500, 531, 531), *((x, 20, x + 9, 400) for x in range(340, 600, 55))]
    is_tissue = np.zeros((SIDE, SIDE), bool)
    for left, top, right, bottom in [*boxes, (100, 500, 106, 506)]:
        is_tissue[top:bottom, left:right] = True
    reader = open_slide(write_cut_slide(tmp_path / "s.tif", tissue, is_tissue, 8.0))
    centres = find_tiles(reader, 16.0, 16.0, 14, "stain").coordinates + 7
    is_in_box = np.array([((centres >= box[:2]) & (centres <= box[2:])).all(axis=1) for box in boxes])
    assert is_in_box.any(axis=1).all() and is_in_box.any(axis=0).all()


@pytest.mark.parametrize(("block_side", "keeps_fragments"), [(0, True), (80, True), (400, False)])
def test_small_fragments_are_debris_only_if_their_sum_is_negligible(block_side, keeps_fragments):
    mask = np.zeros((640, 640), np.float32)
    mask[:block_side, :block_side] = 1
    mask[432:624, 432:624] = np.tile(np.pad(np.ones((5, 5)), (0, 19)), (8, 8))
    placement = place_tiles(mask, np.ones(mask.shape, bool), 8, 0.1)
    assert placement.weights.sum() * 8**2 == pytest.approx(mask.sum() if keeps_fragments else block_side**2)


def test_a_small_fragment_beside_a_larger_one_gets_a_tile():
    mask = np.zeros((32, 32), np.float32)
    mask[8:16, 1:9] = mask[10:14, 12:16] = 1
    assert place_tiles(mask, np.ones(mask.shape, bool), 8, 0.1).weights.sum() * 8**2 == pytest.approx(mask.sum())


@given(st.integers(0, 1000), st.sampled_from([1, 2, 8, 16]))
def test_placement_matches_a_direct_count(seed, side):
    rng = np.random.default_rng(seed)
    field = Image.fromarray(rng.random((5, 5), np.float32)).resize((5 * side + 3, 6 * side), Image.Resampling.BILINEAR)
    mask = (np.asarray(field) > 0.5).astype(np.float32)
    is_allowed = np.zeros(mask.shape, bool)
    is_allowed[: len(mask) - side + 1, : mask.shape[1] - side + 1] = True
    placement = place_tiles(mask, is_allowed, side, 0.1)
    windows = [np.s_[row : row + side, column : column + side] for row, column in placement.positions]
    counts = np.zeros(mask.shape)
    for window in windows:
        counts[window] += 1
    assert is_allowed[*placement.positions.T].all() and len(np.unique(placement.positions, axis=0)) == len(windows)
    assert placement.tissue_fractions == pytest.approx([mask[window].mean() for window in windows], abs=1e-5)
    assert placement.weights == pytest.approx([(mask[window] / counts[window]).mean() for window in windows], abs=1e-5)


def test_filling_mirrors_the_tissue_at_a_straight_edge(rng):
    tile = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
    tissue_mask = np.repeat(np.where(np.arange(32) < 20, 255, 0).astype(np.uint8)[None], 32, axis=0)
    assert (fill_glass(tile, tissue_mask) == np.pad(tile[:, :20], ((0, 0), (0, 12), (0, 0)), "reflect")).all()


@pytest.mark.parametrize("degrees", [20, 35, 60])
def test_filling_adds_no_discontinuities_at_an_oblique_edge(degrees):
    rows, columns = np.mgrid[:224, :224]
    tile = np.dstack([rows, columns, rows]).astype(np.uint8)  # each pixel holds its own coordinates
    is_core = create_strip(110, degrees, 0)[208:432, 208:432]
    filled = fill_glass(tile, np.asarray(Image.fromarray(is_core * np.uint8(255)).reduce(14))).astype(int)
    assert is_core[filled[..., 0], filled[..., 1]].mean() > 0.997
    assert max((np.abs(np.diff(filled, axis=axis)).max(axis=2) > 4).mean() for axis in (0, 1)) < 0.005


def test_a_bags_mean_is_weighted_and_skips_tiles_that_are_not_finite(rng):
    features, weights = rng.random((600, 4096), np.float32), rng.random(600)
    features[[3, 400], 0] = np.nan
    is_finite = np.isfinite(features[:, 0])
    mean, finite_count = Bag(Path("s.h5"), features, tile_weights=weights).compute_mean()
    assert finite_count == 598 and np.allclose(mean, np.average(features[is_finite], 0, weights[is_finite]))


def test_a_bag_stores_each_tiles_tissue_fraction_and_weight(tissue, tmp_path, small_encoder):
    is_core = create_strip(50, 30, 0)
    path = embed(write_cut_slide(tmp_path / "s.tif", tissue, is_core), tmp_path / "out", **small_encoder).bags["s"]
    with h5py.File(path) as file:
        fractions = [is_core[y : y + TILE_PX, x : x + TILE_PX].mean() for x, y in file["coords"]]
        assert file["tissue_fraction"][:] == pytest.approx(fractions, abs=0.05)
        assert (file["weights"][:] <= file["tissue_fraction"][:] + 1e-5).all()


def test_the_legacy_tiling_gives_the_tiles_of_release_0_1_0(tmp_path):
    pixels = create_tissue_image(side=512).copy()
    pixels[:40], pixels[250:290] = (205, 40, 50), (30, 130, 70)
    write_slide(tmp_path / "s.tif", pixels, 1.0)
    cells = find_tiles(open_slide(tmp_path / "s.tif"), 1.0, 1.0, 64, "stain", "legacy").coordinates // 64
    is_kept = np.zeros((8, 8), bool)
    is_kept[cells[:, 1], cells[:, 0]] = True
    expected = [255, 124, 126, 0, 0, 255, 126, 28]  # a byte for each row, as that release gives them
    assert np.packbits(is_kept).tolist() == expected


def test_older_bags_and_their_models_keep_their_tiling(tmp_path, small_encoder, stub_report):
    slides, bags = write_slides(tmp_path, 8), tmp_path / "bags"
    embed(slides / "S00.tif", bags, tiling="legacy", **small_encoder)
    with h5py.File(bags / "S00.h5") as file, h5py.File(STORED_DIRECTORY / "bag-1.h5") as stored:
        header, stored_header = (json.loads(bag.attrs["evoslide"]) for bag in (file, stored))
        assert header["version"] == 1 and list(header["recipe"]) == list(stored_header["recipe"])
    result = embed(slides, bags, **small_encoder)
    assert result.slides[0].status == "kept" and read_tiling(bags / "S07.h5") == "legacy"
    with pytest.raises(EvoslideError, match="tiling fitted against legacy"):
        embed(slides, bags, tiling="fitted", **small_encoder)

    study = fit(bags, tmp_path / "sheet.csv", tmp_path / "study", method="pca").output_directory
    new_slide = shutil.copy(slides / "S03.tif", tmp_path / "new.tif")
    [answer] = query(study, new_slide, weights=small_encoder["weights"], device="cpu").answers
    assert answer.probabilities == query(study, bags / "S03.h5").answers[0].probabilities
    fitted_bag = embed(new_slide, tmp_path / "fitted", **small_encoder).bags["new"]
    with pytest.raises(EvoslideError, match="tiling fitted against legacy"):
        query(study, fitted_bag)


def test_the_paper_preset_keeps_the_grid(tmp_path, small_encoder, stub_report):
    options = {"method": "project", "preset": "paper", "head": "knn"} | SMALL_BUDGETS | small_encoder
    fit(write_slides(tmp_path, 8), tmp_path / "sheet.csv", tmp_path / "study", **options)
    with BagFile(tmp_path / "study/features/S00.h5").open() as bag:
        assert bag.spec.tiling == "grid" and bag.read_tile_weights() is None
        assert not (bag.get_tile_layout().coords % TILE_PX).any()


def test_advice_for_a_small_snapshot_works(tissue, tmp_path, small_encoder, slide_study):
    Image.fromarray(tissue[:150, :200]).save(snapshot := tmp_path / "s.png")
    message = embed(snapshot, tmp_path / "out", slide_mpp=0.25, **small_encoder).failures["s"]
    assert "at least 256 pixels" in message
    advised_mpp = float(message.partition("--mpp ")[2].rstrip("."))
    bag_path = embed(snapshot, tmp_path / "out", slide_mpp=0.25, mpp=advised_mpp, **small_encoder).bags["s"]
    assert len(read_bag_features(bag_path))

    options = {"slide_mpp": 0.25, "weights": small_encoder["weights"], "device": "cpu"}
    with pytest.raises(EvoslideError, match="at least 256 pixels") as refusal:
        query(slide_study / "study", snapshot, **options)
    assert "--mpp" not in str(refusal.value)
    Image.fromarray(tissue[:256, :256]).save(snapshot)
    assert query(slide_study / "study", snapshot, **options).answers
