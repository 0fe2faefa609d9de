"""The GPU's reading stages give the host's pixels and verdicts. Each test runs on the CPU, and on CUDA if it can."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFilter
from synthetic_inputs import create_tissue_image

from evoslide.slides.compressed import JPEG, JPEG_2000, read_compressed_tiles
from evoslide.slides.device.decoders import SegmentDecoder
from evoslide.slides.device.geometry import crop_tiles, resize_tiles
from evoslide.slides.device.tile_quality import check_tiles, compute_cellularities
from evoslide.slides.formats import open_slide
from evoslide.slides.reader import DamagedRegionError
from evoslide.slides.resizing import resize_tile
from evoslide.slides.tile_quality import TileStatus, check_tile, compute_cellularity

REQUIRES_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
TILES = [create_tissue_image(pattern)[128:256, 96:272].copy() for pattern in ("glands", "sheets", "fibres")]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=REQUIRES_CUDA)])
def device(request):
    return torch.device(request.param)


def create_decoder(codec, device):
    pytest.importorskip("nvidia.nvimgcodec")
    return SegmentDecoder(codec, device)


def to_batch(tiles, device):
    return torch.tensor(np.stack(tiles), device=device).permute(0, 3, 1, 2)


def to_arrays(batch):
    return batch.permute(0, 2, 3, 1).cpu().numpy()


def pack_streams(streams):
    """Return the concatenated `streams`, and the extent of each."""
    boundaries = np.cumsum([0, *map(len, streams)])
    return np.frombuffer(bytearray(b"".join(streams)), np.uint8), np.column_stack([boundaries[:-1], boundaries[1:]])


def write_segments(path, streams, side):
    """Write JPEG `streams` as one row of a TIFF's tiles, and open it."""
    shape = side, side * len(streams), 3
    tifffile.imwrite(path, iter(streams), shape=shape, dtype=np.uint8, tile=(side, side), compression="jpeg")
    return open_slide(path)


def corrupt_stream(stream, start, rng):
    """Overwrite, delete or truncate some bytes of `stream` after `start`."""
    offset, length = rng.integers(start, len(stream) - 2), rng.choice([1, 16, 400])
    before, after = stream[:offset], stream[offset + length :]
    return [
        before + bytes(length) + after,
        before + rng.bytes(length) + after,
        before + after,
        before + stream[-2:],
        before + bytes(len(stream) - offset),
    ][rng.integers(5)]


def read_on_device(device, level, coordinates, side, buffer_bytes=2**24):
    """Return the tiles at `coordinates` as the device decodes them, and whether each was decoded."""
    buffer = np.empty(buffer_bytes, np.uint8)
    tiles = read_compressed_tiles(level, coordinates, side, buffer)
    segments, is_decoded = create_decoder(JPEG, device).decode(buffer, tiles.extents)
    indices = torch.tensor(tiles.segment_indices, device=device)
    regions = crop_tiles(segments, indices, torch.tensor(tiles.corners, device=device), side)
    return to_arrays(regions), is_decoded[indices].all(dim=(1, 2)).tolist()


@pytest.mark.parametrize("side", [17, 64, 150])
def test_cropped_tiles_match_the_readers(device, side, tmp_path, rng):
    tifffile.imwrite(
        tmp_path / "s.tif", create_tissue_image()[:300, :370], tile=(48, 80), compression="jpeg", subsampling=(1, 1)
    )
    reader = open_slide(tmp_path / "s.tif")
    coordinates = np.vstack([rng.integers(300 - side, size=(20, 2)), [0, 0], [370 - side, 300 - side]])
    regions, is_decoded = read_on_device(device, reader.get_compressed_level(0), coordinates, side)
    errors = np.abs(regions.astype(int) - [reader.read_region(0, x, y, side, side) for x, y in coordinates.tolist()])
    assert all(is_decoded) and errors.max() <= 4


def test_a_jpeg_reaches_the_gpu_only_if_the_host_can_decode_it(tmp_path, rng):
    intact = imagecodecs.jpeg8_encode(TILES[1][:, :128].copy())
    reader = write_segments(tmp_path / "s.tif", [corrupt_stream(intact, 650, rng) for _ in range(400)], 128)
    level = reader.get_compressed_level(0)
    rejected_count = 0
    for index in range(400):
        try:
            reader.read_region(0, 128 * index, 0, 128, 128)
        except DamagedRegionError:
            assert not level.read_stream(index)
            rejected_count += 1
    assert rejected_count > 200


def test_segments_that_are_missing_damaged_or_do_not_fit_are_left_to_the_host(device, tmp_path):
    intact = imagecodecs.jpeg8_encode(TILES[0][:64, :64].copy(), subsampling="444")
    reader = write_segments(tmp_path / "s.tif", [b"", intact, intact[:-200], intact, intact], 64)
    coordinates = np.array([[x, 0] for x in range(0, 320, 64)])
    _, is_decoded = read_on_device(device, reader.get_compressed_level(0), coordinates, 64, 2 * len(intact))
    assert is_decoded == [False, True, False, True, False]


def test_a_decoder_that_disagrees_with_the_host_is_not_used(device, monkeypatch):
    decoder = create_decoder(JPEG, device)
    streams = pack_streams([imagecodecs.jpeg8_encode(tile, subsampling="444") for tile in TILES])
    assert decoder.decode(*streams) is not None
    decode_correctly = decoder._decode_on_device
    monkeypatch.setattr(
        decoder, "_decode_on_device", lambda streams: [rgb.flip(0) for rgb in decode_correctly(streams)]
    )
    assert decoder.decode(*streams) is None


@pytest.mark.parametrize(("input_side", "side"), [(448, 224), (443, 224), (112, 224), (77, 64), (64, 64)])
def test_resized_tiles_equal_the_hosts(device, input_side, side, rng):
    tiles = rng.integers(256, size=(3, input_side, input_side, 3), dtype=np.uint8)
    actual = to_arrays(resize_tiles(to_batch(tiles, device), side)).astype(int)
    errors = np.abs(actual - [resize_tile(tile, side) for tile in tiles])
    assert errors.max() <= 1 and errors.mean() < 1e-3  # sums in another order can round the other way


def test_quality_checks_equal_the_hosts(device, rng):
    tiles = []
    for index in range(120):
        image = Image.fromarray(TILES[index % 3][:100, :100]).filter(ImageFilter.GaussianBlur(rng.uniform(0, 4)))
        tile = np.array(image)
        ink = [(30, 130, 70), (25, 25, 28), (60, 100, 190)][index // 3 % 3]
        height = rng.choice([0, 10, 20, 60])
        tile[:height] = (ink + rng.normal(0, rng.uniform(0, 8), (height, 100, 3))).clip(0, 255)
        tiles.append(tile)
    expected = [check_tile(tile) for tile in tiles]
    assert set(expected) == {TileStatus.SHARP, TileStatus.BLURRED, TileStatus.INKED}
    assert check_tiles(to_batch(tiles, device)).tolist() == expected
    cellularities = compute_cellularities(to_batch(tiles, device)).tolist()
    assert cellularities == pytest.approx([compute_cellularity(tile) for tile in tiles], abs=1e-9)


def test_a_corrupt_jpeg_2000_is_accepted_only_if_openjpeg_accepts_it(device, rng):
    intact = imagecodecs.jpeg2k_encode(TILES[1], level=40, codecformat="j2k")
    streams = [intact] + [corrupt_stream(intact, 150, rng) for _ in range(200)]
    streams = [stream for stream in streams if stream.endswith(intact[-2:]) and len(stream) <= len(intact)]
    pixels, is_decoded = create_decoder(JPEG_2000, device).decode(*pack_streams(streams))
    assert is_decoded[0]
    for index in np.flatnonzero(is_decoded.cpu()):
        expected = imagecodecs.jpeg2k_decode(streams[index])
        assert np.abs(to_arrays(pixels)[index].astype(int) - expected).mean() < 1
