"""The direct reader gives OpenSlide's pixels, levels, scale and bounds wherever both open a file."""

import tempfile
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from scanners import write_dicom_level

from evoslide.slides import dicom_formats
from evoslide.slides.formats import open_slide
from evoslide.slides.openslide_reader import OpenSlideReader

JFIF_MARKER = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
VIDEO_RANGE = (16, 1, 235, 1, 128, 1, 240, 1, 128, 1, 240, 1)


def create_pixels(seed, width, height):
    """Return smooth random colours, bright enough to be brightfield."""
    noise = np.random.default_rng(seed).integers(90, 256, size=(height // 8 + 1, width // 8 + 1, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR))


def convert_to_ycbcr(tile):
    return np.asarray(Image.fromarray(tile).convert("YCbCr"))


def encode_rgb_jpeg(tile, marker):
    """Encode RGB components, with `marker` in place of Adobe's."""
    stream = imagecodecs.jpeg8_encode(tile, 90, colorspace="rgb", outcolorspace="rgb")
    assert stream[2:4] == b"\xff\xee"
    return stream[:2] + marker + stream[18:]


def encode_subsampled_ycbcr(tile):
    """Return blocks of 2 x 2 luma samples, each followed by one Cb and one Cr."""
    blocks = convert_to_ycbcr(tile).reshape(len(tile) // 2, 2, -1, 2, 3).swapaxes(1, 2)
    return np.dstack([blocks[..., 0].reshape(*blocks.shape[:2], 4), blocks[:, :, 0, 0, 1:]]).tobytes()


def add_alpha(tile, is_premultiplied):
    alpha = tile[::-1, :, :1]
    return np.dstack([(tile * (alpha / 255)).astype(np.uint8) if is_premultiplied else tile, alpha]).tobytes()


RGB_JPEG = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)}
YCBCR = {"photometric": "ycbcr", "subsampling": (1, 1)}
# Each holds tifffile's options, a tile's encoder, and the largest difference that rounding explains.
ENCODINGS = {
    "jpeg": ({"compression": "jpeg"}, lambda tile: imagecodecs.jpeg8_encode(tile, 90), 0),
    "jpeg_rgb": (RGB_JPEG, lambda tile: encode_rgb_jpeg(tile, b""), 0),
    "jpeg_rgb_jfif": (RGB_JPEG, lambda tile: encode_rgb_jpeg(tile, JFIF_MARKER), 0),
    "lzw": ({"compression": "lzw"}, lambda tile: imagecodecs.lzw_encode(tile.tobytes()), 0),
    "jpeg2000": ({"compression": 33005}, lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k"), 0),
    "16_bit": ({"dtype": np.uint16}, lambda tile: (tile * np.uint16(256) + tile[::-1]).tobytes(), 0),
    "ycbcr": (YCBCR, lambda tile: convert_to_ycbcr(tile).tobytes(), 1),
    "ycbcr_video": (YCBCR, lambda tile: convert_to_ycbcr(tile).tobytes(), 3),
    "ycbcr_subsampled": (YCBCR, encode_subsampled_ycbcr, 1),
    "alpha": ({"extrasamples": [2]}, lambda tile: add_alpha(tile, False), 1),
    "premultiplied_alpha": ({"extrasamples": [1]}, lambda tile: add_alpha(tile, True), 1),
    "cmyk": ({"photometric": "separated"}, lambda tile: np.dstack([255 - tile, tile[..., :1] // 8]).tobytes(), 0),
}


def write_pyramid(path, pixels, encoding, is_aperio, tile_side, factors, missing_fraction):
    """Write a level for each of `factors`, in which a random `missing_fraction` of the tiles has no bytes."""
    options, encode, _ = ENCODINGS[encoding]
    sample_count = 4 if encoding.endswith(("alpha", "cmyk")) else 3
    rng = np.random.default_rng(pixels.shape)
    with tifffile.TiffWriter(path) as file:
        for factor in factors:
            level = np.asarray(Image.fromarray(pixels).reduce(factor))
            height, width, _ = level.shape
            padded = np.pad(level, ((0, tile_side), (0, tile_side), (0, 0)), "edge")
            corners = [(y, x) for y in range(0, height, tile_side) for x in range(0, width, tile_side)]
            streams = [encode(padded[y : y + tile_side, x : x + tile_side].copy()) for y, x in corners]
            if "compression" not in options:
                streams = list(map(zlib.compress, streams))
            kept_index = rng.integers(len(streams))
            streams = [b"" if rng.random() < missing_fraction and i != kept_index else s for i, s in enumerate(streams)]
            tags = {"resolution": (1e4 / 0.2527 / factor,) * 2, "resolutionunit": 3, "subfiletype": int(factor > 1)}
            if is_aperio:
                tags = {"description": "Aperio Image Library\n|AppMag = 40|MPP = 0.2527"}
            tags |= {"dtype": np.uint8, "photometric": "rgb", "metadata": None, "tile": (tile_side, tile_side)}
            # With a compression, tifffile stores bytes as they are. Tags that it cannot write are replaced below.
            file.write(iter(streams), shape=(height, width, sample_count), **{"compression": "zlib"} | tags | options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages:
            if encoding == "ycbcr_subsampled":
                page.tags["YCbCrSubSampling"].overwrite((2, 2))
            if encoding == "ycbcr_video":
                page.tags["ReferenceBlackWhite"].overwrite(VIDEO_RANGE)


def assert_readers_agree(actual, expected, max_difference, rng):
    for attribute in ("level_sizes", "mpp", "objective_power", "bounds"):
        assert getattr(actual, attribute) == getattr(expected, attribute)
    for level, (level_width, level_height) in enumerate(expected.level_sizes):
        assert actual.get_downsample(level) == expected.get_downsample(level)
        # OpenSlide interpolates at a fractional downsample, unless the region starts at the origin.
        x, y = (
            rng.integers([level_width, level_height]).tolist()
            if expected.get_downsample(level).is_integer()
            else (0, 0)
        )
        for region in ((0, 0, level_width, level_height), (x, y, 70, 50)):
            difference = actual.read_region(level, *region).astype(int) - expected.read_region(level, *region)
            assert np.abs(difference).max() <= max_difference


@pytest.mark.parametrize("encoding", ENCODINGS)
@settings(max_examples=12)
@given(
    size=st.tuples(st.integers(40, 200), st.integers(40, 200)),
    is_aperio=st.booleans(),
    tile_side=st.sampled_from([16, 48, 64]),
    factors=st.sampled_from([(1,), (1, 2), (1, 2, 4), (1, 4)]),
    missing_fraction=st.sampled_from([0, 0.1, 0.8]),
)
@example(size=(192, 128), is_aperio=True, tile_side=16, factors=(1, 2, 4), missing_fraction=0.1)
@example(size=(192, 128), is_aperio=False, tile_side=48, factors=(1, 2), missing_fraction=0.8)
def test_tiff_pixels_equal_openslide(encoding, size, is_aperio, tile_side, factors, missing_fraction):
    if is_aperio and missing_fraction:  # a missing tile is rendered from a finer level, and so is read by position
        size = [-(-length // 4) * 4 for length in size]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "s.tif")
        is_aperio |= encoding == "jpeg2000"  # OpenSlide decodes it in no other TIFF
        write_pyramid(path, create_pixels(0, *size), encoding, is_aperio, tile_side, factors, missing_fraction)
        reader = open_slide(path)
        assert is_aperio or reader.backend == "tifffile"
        assert_readers_agree(reader, OpenSlideReader(path), ENCODINGS[encoding][2], np.random.default_rng(size))


@pytest.mark.parametrize("encoding", ["jpeg", "jpeg2000", "raw"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_dicom_pixels_equal_openslide(tmp_path, monkeypatch, rng, encoding, is_sparse):
    for factor in (1, 2):
        pixels = create_pixels(factor, 300 // factor, 200 // factor)
        path = write_dicom_level(tmp_path / f"{factor}.dcm", [pixels], factor / 4, encoding, is_sparse)

    def refuse_file(path):
        raise openslide.OpenSlideError

    monkeypatch.setattr(dicom_formats, "OpenSlideReader", refuse_file)
    reader = open_slide(path)
    assert reader.backend == "pydicom"
    assert_readers_agree(reader, OpenSlideReader(path), 0, rng)


def test_subsampled_jpeg_is_ycbcr_whatever_the_tags_say(tmp_path):
    """This is the one known disagreement: OpenSlide follows the tag, and gives false colours."""
    pixels, path = create_pixels(0, 64, 64), tmp_path / "s.tif"
    tifffile.imwrite(path, pixels, tile=(64, 64), compression="jpeg")
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["PhotometricInterpretation"].overwrite(2)
    assert np.abs(open_slide(path).read_region(0, 0, 0, 64, 64).astype(int) - pixels).mean() < 3
