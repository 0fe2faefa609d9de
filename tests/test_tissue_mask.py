"""The tissue mask: background, ink and stains, on drawn slides and on real images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage
from synthetic_inputs import create_tissue_image

from evoslide.slides import filters
from evoslide.slides.formats import open_slide
from evoslide.slides.synthetic import GLASS_COLOUR, write_slide
from evoslide.slides.tiling import find_tiles
from evoslide.slides.tissue import compute_sobel_mask, compute_tissue_masks

OFF_WHITE = np.array([238, 235, 228])
SIDE, MPP = 400, 4.0
BLOCK = np.s_[100:300, 100:300]
STAIN_DENSITIES = {
    "aniline blue": (1.2, 0.7, 0.15),
    "Alcian blue": (0.8, 0.4, 0.15),
    "methyl green": (1.0, 0.25, 0.35),
    "DAB": (0.6, 1.1, 1.6),
    "blood": (0.2, 1.8, 1.5),
    "dense eosin": (0.1, 1.6, 0.5),
}
PEN_COLOURS = {
    "red": (205, 40, 50),
    "orange": (240, 140, 40),
    "green": (30, 140, 90),
    "blue": (60, 100, 200),
    "violet": (130, 50, 170),
    "black": (25, 25, 28),
}


@pytest.fixture(scope="module")
def section():
    """A thumbnail with a square of tissue at `BLOCK`."""
    pixels = np.full((SIDE, SIDE, 3), GLASS_COLOUR, np.uint8)
    pixels[BLOCK] = Image.fromarray(create_tissue_image("sheets", 1536)[368:1168, 368:1168]).reduce(4)
    return pixels


def assert_only_block_is_tissue(pixels):
    tissue, ink = compute_tissue_masks(pixels, MPP)
    assert tissue[BLOCK].mean() > 0.97 and not ink[BLOCK].any()
    assert tissue.sum() - tissue[BLOCK].sum() < 0.02 * tissue.sum()
    return ink


def restain(pixels, densities):
    concentration = -np.log((pixels + 1.0) / 256).mean(axis=-1, keepdims=True)
    return (245 * np.exp(-concentration / concentration.mean() * densities)).astype(np.uint8)


def draw_ellipses(*shapes, rng):
    """Draw each (box, colour) filled, or each (box, colour, line width) outlined, on noisy glass."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(OFF_WHITE))
    for box, colour, *width in shapes:
        colour = tuple(map(int, colour))
        style = {"outline": colour, "width": width[0]} if width else {"fill": colour}
        ImageDraw.Draw(image).ellipse(box, **style)
    return (np.asarray(image) + rng.normal(0, 1.5, (SIDE, SIDE, 3))).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("pen", "width"), [*((pen, 36) for pen in PEN_COLOURS), ("blue", 3), ("red", 3), ("black", 3)])
def test_a_pen_ring_on_glass_is_not_tissue(section, pen, width):
    image = Image.fromarray(section)
    ImageDraw.Draw(image).rounded_rectangle((10, 10, 390, 390), 70, outline=PEN_COLOURS[pen], width=width)
    ink = assert_only_block_is_tissue(np.asarray(image))
    assert ink[(np.asarray(image) != section).any(axis=2)].mean() > 0.95


@pytest.mark.parametrize("width", [8, 24])
@pytest.mark.parametrize("pen", ["red", "green", "blue", "black"])
def test_a_stroke_over_tissue_is_left_out_and_the_tissue_beside_it_kept(section, pen, width):
    stroke = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(stroke).line((20, 120, 380, 260), 255, width)
    opacity = np.asarray(stroke.filter(ImageFilter.GaussianBlur(1.5))) / 255
    pixels = section * (np.array(PEN_COLOURS[pen]) / 255) ** opacity[..., None]
    tissue, _ = compute_tissue_masks(pixels.astype(np.uint8), MPP)
    assert tissue[opacity > 0.5].mean() < 0.05
    assert tissue[BLOCK][~filters.dilate_mask(opacity > 0.5, 8)[BLOCK]].mean() > 0.95


@pytest.mark.parametrize("left", [100, 200, 270], ids=["all", "half", "band"])
@pytest.mark.parametrize("stain", STAIN_DENSITIES)
def test_stains_and_blood_are_tissue(section, stain, left):
    pixels = section.copy()
    pixels[100:300, left:300] = restain(section[100:300, left:300], STAIN_DENSITIES[stain])
    assert not assert_only_block_is_tissue(pixels).any()


@pytest.mark.parametrize(("contrast", "is_tissue"), [(0.1, True), (0, False)])
def test_a_dense_brown_fragment_is_tissue_unless_it_is_flat(section, rng, contrast, is_tissue):
    pixels, fragment = section.copy(), np.s_[320:380, 320:380]
    texture = ndimage.gaussian_filter(rng.normal(size=(60, 60)), 1.5)
    concentration = 1 + contrast * texture / texture.std()
    pixels[fragment] = 245 * np.exp(-concentration[..., None] * STAIN_DENSITIES["DAB"])
    tissue, ink = compute_tissue_masks(pixels, MPP)
    assert (tissue if is_tissue else ink)[fragment].mean() > 0.95


def test_the_glass_between_two_close_fragments_is_not_tissue(section):
    pixels = section.copy()
    pixels[190:210] = GLASS_COLOUR
    assert not compute_tissue_masks(pixels, MPP)[0][192:208].any()


def test_blood_is_kept_on_a_slide_with_red_ink(section):
    pixels = section.copy()
    pixels[150:250, 150:250] = restain(section[150:250, 150:250], STAIN_DENSITIES["blood"])
    pixels[30:60, 20:380] = PEN_COLOURS["red"]
    assert assert_only_block_is_tissue(pixels)[30:60, 20:380].all()


def test_a_clot_that_is_smooth_in_the_thumbnail_is_told_from_ink_by_its_fine_texture(section, tmp_path, rng):
    pixels = np.full((1800, 1800, 3), GLASS_COLOUR, np.uint8)
    pixels[100:900, 100:900] = section[BLOCK].repeat(4, axis=0).repeat(4, axis=1)
    pixels[1100:1250, 200:1600] = pixels[1450:1600, 200:1600] = PEN_COLOURS["red"]
    cells = rng.normal(0, 0.5, (150, 350, 2, 1))  # pairs of opposite values, which the thumbnail averages away
    concentration = 1 + np.concatenate([cells, -cells], axis=2).reshape(150, 1400, 1).clip(-0.9, 0.9)
    pixels[1100:1250, 200:1600] = 245 * np.exp(-concentration * STAIN_DENSITIES["blood"])
    write_slide(tmp_path / "s.tif", pixels, 4.0, (1,))
    rows = find_tiles(open_slide(tmp_path / "s.tif"), 4.0, 4.0, 56, "stain").coordinates[:, 1]
    assert ((rows > 1050) & (rows < 1250)).sum() > 40 and rows.max() < 1250


@pytest.mark.parametrize("glass", [(223, 215, 213), (228, 218, 226), (232, 222, 196), (168, 164, 160), (205, 220, 235)])
@pytest.mark.parametrize("variant", ["uniform", "gradient", "white padding", "black padding"])
def test_the_background_is_estimated_from_the_slide(section, glass, variant):
    strength = np.linspace(0, 1, SIDE)[:, None, None] if variant == "gradient" else 1
    pixels = (section * (np.array(glass) / GLASS_COLOUR) ** strength).astype(np.uint8)
    if variant.endswith("padding"):
        pixels = pixels.copy()
        pixels[:60] = pixels[-60:] = pixels[:, :60] = pixels[:, -60:] = 255 if variant == "white padding" else 0
    assert not assert_only_block_is_tissue(pixels).any()


@pytest.mark.parametrize(
    "colour",
    [
        *(OFF_WHITE * (np.array([215, 140, 190]) / 255) ** strength for strength in (1, 0.4, 0.15)),
        (70, 70, 160),
        (90, 120, 200),
        (97, 58, 238),
    ],
)
def test_faint_and_very_blue_tissue_is_found(colour, rng):
    mask, _ = compute_tissue_masks(draw_ellipses(((100, 100, 300, 300), colour), rng=rng), 16)
    is_tissue = np.hypot(*np.mgrid[-200:200, -200:200]) < 100
    assert mask[is_tissue].mean() > 0.95 and mask[~is_tissue].mean() < 0.02


def test_dark_tissue_and_ink_do_not_move_the_threshold(rng):
    pale = (120, 120, 280, 280), (205, 210, 232)
    rings = [
        ((margin, margin, SIDE - margin, SIDE - margin), ink, 14)
        for margin, ink in ((10, (30, 130, 70)), (40, (25, 45, 190)), (70, (25, 25, 28)))
    ]
    mask, _ = compute_tissue_masks(draw_ellipses(pale, ((180, 180, 220, 220), (95, 55, 30)), *rings, rng=rng), 16)
    distance = np.hypot(*np.mgrid[-200:200, -200:200])
    assert mask[distance < 78].mean() > 0.99 and mask[distance > 85].mean() < 0.005


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (9, 9), (300, 300)])
@pytest.mark.parametrize("level", [0, 128, 240, 255])
def test_a_blank_image_has_no_tissue(shape, level):
    assert not compute_tissue_masks(np.full((*shape, 3), level, np.uint8), 16)[0].any()


def test_the_sobel_mask_finds_textured_tissue():
    mask, _ = compute_sobel_mask(np.asarray(Image.fromarray(create_tissue_image("sheets", 1024)).reduce(8)))
    assert mask[40:90, 40:90].mean() > 0.9 and not mask[:10, :10].any()


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 4))
def test_filters_match_scipy(height, width, radius):
    values, size = np.random.default_rng(height).random((height, width)), 2 * radius + 1
    assert np.allclose(filters.blur_image(values, radius), ndimage.uniform_filter(values, size, mode="nearest"))
    for function, oracle in (
        (filters.dilate_mask, ndimage.maximum_filter),
        (filters.erode_mask, ndimage.minimum_filter),
    ):
        assert (function(values > 0.5, radius) == oracle(values > 0.5, size, mode="nearest")).all()


@pytest.mark.data
@pytest.mark.parametrize("name", ["pen_red", "pen_green", "pen_black", "coverslip_edge"])
def test_marked_artefacts_are_left_out(data_directory, name):
    pixels, marked = (np.asarray(Image.open(data_directory / f"artefacts/{name}{end}.png")) for end in ("", "_mask"))
    tissue, _ = compute_tissue_masks(pixels, 16)
    assert tissue[marked > 0].mean() < 0.05
    assert tissue.mean() == 0 if name == "pen_black" else tissue.mean() > 0.3
