"""Slide formats, scale, tissue masks and tiles, without an encoder."""

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from synthetic_inputs import create_tissue_image

from evoslide import EvoslideError
from evoslide.slides import formats, tile_quality
from evoslide.slides.augment import augment_tile
from evoslide.slides.formats import SlideFormat, open_slide
from evoslide.slides.grid import read_tile, sort_for_reading
from evoslide.slides.openslide_reader import OpenSlideReader
from evoslide.slides.resizing import resize_tile
from evoslide.slides.scale import ScaleOverride, resolve_scale
from evoslide.slides.synthetic import write_slide
from evoslide.slides.tiling import find_tiles

CHART = np.kron([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [230, 170, 200]]], np.ones((256, 256, 1))).astype(
    np.uint8
)


def write_aperio(path, pixels, header="AppMag = 20|MPP = 0.5", **options):
    description = f"Aperio Image Library v12\n|{header}"
    tifffile.imwrite(
        path, pixels, tile=(256, 256), photometric="rgb", description=description, metadata=None, **options
    )
    return path


def read_scale(path, **overrides):
    return resolve_scale(open_slide(path), ScaleOverride(**overrides))


def test_an_override_applies_only_if_the_file_states_no_scale(tmp_path):
    for name, mpp in (("none", None), ("stated", 0.5)):
        write_slide(tmp_path / f"{name}.tif", CHART, mpp)
    with pytest.raises(EvoslideError, match=r"none\.tif states no scale.*--slide-mpp"):
        read_scale(tmp_path / "none.tif")
    assert read_scale(tmp_path / "none.tif", default_mpp=0.25).mpp == 0.25
    assert read_scale(tmp_path / "stated.tif", default_mpp=0.25, sheet_mpp=0.3).mpp == 0.5


@pytest.mark.parametrize("mpp", [0.025, 1000, 25_400 / 72, 25_400 / 96])
def test_implausible_scales_are_refused(tmp_path, mpp):
    write_slide(tmp_path / "s.tif", CHART, mpp)
    with pytest.raises(EvoslideError, match="implausible"):
        read_scale(tmp_path / "s.tif")
    assert read_scale(tmp_path / "s.tif", sheet_mpp=0.5).mpp == 0.5


def test_the_objective_is_not_the_scale(tmp_path):
    scale = read_scale(write_aperio(tmp_path / "s.svs", CHART, "AppMag = 20|MPP = 0.234"))
    [warning] = scale.warnings
    assert scale.mpp == 0.234 and "20x" in warning


def test_one_scene_at_two_scales_gives_the_same_tiles(tmp_path):
    scene, corners_in_microns, tiles = Image.fromarray(create_tissue_image(side=512)), [], []
    for mpp, levels in ((0.25, (1, 4, 16)), (0.5, (1, 2, 4))):
        write_slide(tmp_path / f"{mpp}.tif", np.asarray(scene.resize((int(512 / mpp),) * 2)), mpp, levels)
        reader = open_slide(tmp_path / f"{mpp}.tif")
        tiling = find_tiles(reader, mpp, 1.0, 128, "stain")
        corners_in_microns.append(tiling.coordinates * tiling.grid.downsample * mpp)
        tiles.append(read_tile(reader, tiling.grid, 128, 256))
    assert np.abs(corners_in_microns[0] - corners_in_microns[1]).max() <= 8
    assert np.abs(tiles[0].astype(int) - tiles[1]).mean() < 2


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "ycbcr"}, "subsampling": (2, 2)},
        {"compression": 33005, "compressionargs": {"codecformat": "j2k"}},
        {"compression": "lzw"},
    ],
)
def test_colours_are_correct_and_readers_agree(tmp_path, options):
    path = write_aperio(tmp_path / "s.svs", CHART, **options)
    actual, expected = (
        reader.read_region(0, 100, 100, 500, 500).astype(int) for reader in (open_slide(path), OpenSlideReader(path))
    )
    assert np.abs(actual[:400, :400] - CHART[100:500, 100:500]).mean() < 1.5
    assert np.abs(actual - expected).mean() < 0.5
    assert np.abs(open_slide(path).read_reduced(0, 0, 0, 512, 512, 16) - CHART[::16, ::16].astype(int)).mean() < 1.5


def test_ome_tiff_and_profiles_and_transparency(tmp_path):
    metadata = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}
    with tifffile.TiffWriter(tmp_path / "s.ome.tif") as file:
        options = {"tile": (128, 128), "photometric": "rgb", "planarconfig": "separate", "iccprofile": b"0" * 128}
        file.write(CHART.transpose(2, 0, 1), subifds=1, metadata=metadata, **options)
        file.write(CHART[::2, ::2].transpose(2, 0, 1), subfiletype=1, **options)
    reader = open_slide(tmp_path / "s.ome.tif")
    assert reader.mpp == (0.5, 0.5) and (reader.read_region(1, 0, 0, 256, 256) == CHART[::2, ::2]).all()
    transparent = np.zeros((640, 640, 4), np.uint8)
    transparent[:256, :256] = np.dstack([create_tissue_image(side=256), np.full((256, 256), 255)])
    Image.fromarray(transparent).save(tmp_path / "clear.png")
    coordinates = find_tiles(open_slide(tmp_path / "clear.png"), 1.0, 1.0, 64, "stain").coordinates
    assert len(coordinates) > 8 and coordinates.max() < 256


def test_fluorescence_is_refused(tmp_path, rng):
    tifffile.imwrite(tmp_path / "channels.ome.tif", np.zeros((3, 64, 64), np.uint16), photometric="minisblack")
    with pytest.raises(EvoslideError, match="fluorescence"):
        open_slide(tmp_path / "channels.ome.tif")
    write_slide(tmp_path / "dark.tif", ((rng.random((256, 256, 3)) < 0.02) * [0, 0, 255]).astype(np.uint8), 1.0)
    with pytest.raises(EvoslideError, match="fluorescence"):
        find_tiles(open_slide(tmp_path / "dark.tif"), 1.0, 1.0, 64, "stain")


def test_tiles_lie_inside_the_scanned_bounds(tmp_path):
    pixels = np.zeros((1536, 1024, 3), np.uint8)
    pixels[900:1284, 500:884] = create_tissue_image()
    write_slide(tmp_path / "s.tif", pixels, 1.0)
    reader = open_slide(tmp_path / "s.tif")
    reader.bounds = 500, 900, 384, 384
    tiling = find_tiles(reader, 1.0, 1.0, 64, "stain")
    assert tiling.extent == (500, 900, 384, 384)
    assert all(read_tile(reader, tiling.grid, *corner).min() > 20 for corner in tiling.coordinates)


@given(st.integers(8, 500), st.integers(8, 260))
def test_resizing_matches_pillow(input_side, output_side):
    tile = np.random.default_rng(input_side).integers(256, size=(input_side, input_side, 3), dtype=np.uint8)
    expected = Image.fromarray(tile).resize((output_side, output_side), Image.Resampling.BICUBIC)
    errors = np.abs(resize_tile(tile, output_side).astype(int) - expected)
    assert errors.max() <= 2 and errors.mean() < 0.02


def test_tiles_are_read_in_z_order_unless_the_file_has_strips(tmp_path):
    for name, tile in (("tiled", (64, 64)), ("strips", None)):
        tifffile.imwrite(tmp_path / f"{name}.tif", np.full((512, 512, 3), (200, 120, 190), np.uint8), tile=tile)
        tiling = find_tiles(open_slide(tmp_path / f"{name}.tif"), 1.0, 1.0, 32, "stain")
        coordinates = sort_for_reading(tiling.grid, tiling.coordinates)
        assert sorted(coordinates.tolist()) == sorted(tiling.coordinates.tolist())
        assert (np.ptp(coordinates.reshape(16, 16, 2), axis=1) == ((96, 96) if tile else (480, 0))).all()


def test_ink_blur_and_cellularity_checks():
    tile = create_tissue_image("sheets")[80:304, 80:304]
    inked = tile.copy()
    inked[:60] = 60, 100, 190
    assert tile_quality.is_inked(inked) and not tile_quality.is_inked(tile)
    assert not tile_quality.is_inked((tile * [0.4, 0.5, 1]).astype(np.uint8)), "very blue tissue"
    assert tile_quality.is_blurred(np.asarray(Image.fromarray(tile).filter(ImageFilter.GaussianBlur(3))))
    assert not tile_quality.is_blurred(tile)
    sparse_tile = create_tissue_image("fibres")[80:304, 80:304]
    assert tile_quality.compute_cellularity(tile) > 2 * tile_quality.compute_cellularity(sparse_tile)


def test_views_differ_and_keep_the_stain(rng):
    tile = create_tissue_image()[80:304, 80:304]
    first, second = augment_tile(tile, rng), augment_tile(tile, rng)
    assert first.shape == tile.shape and np.abs(first.astype(int) - second).mean() > 5
    assert first.min() > 0 and abs(first.mean() / tile.mean() - 1) < 0.25


def test_a_registered_format_is_opened(tmp_path, monkeypatch):
    (tmp_path / "npy_format.py").write_text("""
import numpy as np
from evoslide.slides.reader import SlideReader

class NpyReader(SlideReader):
    backend = "numpy"

    def __init__(self, path):
        self.path, self._pixels = path, np.load(path)
        self.level_sizes = [self._pixels.shape[1::-1]]

    def read_region(self, level, x, y, width, height):
        return self._pixels[y : y + height, x : x + width]

def open_reader(path):
    return NpyReader(path) if path.suffix == ".npy" else None
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(formats, "SLIDE_FORMATS", [SlideFormat("npy_format", (".npy",)), *formats.SLIDE_FORMATS])
    np.save(tmp_path / "s.npy", create_tissue_image())
    assert ".npy" in formats.list_slide_suffixes()
    assert len(find_tiles(open_slide(tmp_path / "s.npy"), 1.0, 1.0, 64, "stain").coordinates) > 16


@pytest.mark.data
@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_real_aperio_pixels_match_openslide(data_directory, name):
    path = data_directory / "slides" / name
    expected = np.asarray(openslide.OpenSlide(path).read_region((900, 700), 0, (600, 600)).convert("RGB"))
    assert open_slide(path).get_compressed_level(0)
    assert (open_slide(path).read_region(0, 900, 700, 600, 600) == expected).all()
