"""The functions that run in a reader process. Each takes the open slide first. Nothing here imports torch."""

import pickle
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from evoslide.extraction.child_process import connect_to_parent
from evoslide.extraction.shared_buffers import SharedBuffer
from evoslide.slides.augment import augment_tile
from evoslide.slides.compressed import CompressedTiles, read_compressed_tiles
from evoslide.slides.formats import DAMAGED_FILE_REMEDY, open_slide
from evoslide.slides.grid import TileGrid, create_grid, read_tile
from evoslide.slides.reader import DamagedRegionError, SlideReader
from evoslide.slides.scale import ScaleOverride, SlideScale, resolve_scale
from evoslide.slides.tile_quality import TileStatus, check_tile, compute_cellularity, is_kept
from evoslide.slides.tiling import encode_jpeg
from evoslide.utils.arrays import Floats, Ints, Mask
from evoslide.utils.errors import EvoslideError, wrap_read_errors

MAX_OPEN_SLIDES = 4
PREVIEW_PX = 128


@dataclass(frozen=True)
class SlideInfo:
    """What is known about a slide before any pixel is read. Sizes are in level-0 pixels."""

    scale: SlideScale
    width: int
    height: int
    origin: tuple[int, int]  # of the scanned area
    backend: str
    coarsest_level_pixels: int


def describe_slide(reader: SlideReader, override: ScaleOverride) -> SlideInfo:
    """Return a slide's metadata. Raise `EvoslideError` if it has no usable scale."""
    width, height = reader.level_sizes[0]
    coarsest_width, coarsest_height = reader.level_sizes[-1]
    return SlideInfo(
        scale=resolve_scale(reader, override),
        width=width,
        height=height,
        origin=reader.get_scanned_area()[:2],
        backend=reader.backend,
        coarsest_level_pixels=coarsest_width * coarsest_height,
    )


def read_compressed(
    reader: SlideReader, grid: TileGrid, coordinates: Ints, buffer: SharedBuffer, codecs: frozenset[str]
) -> CompressedTiles | None:
    """Read the tiles' compressed bytes into `buffer`. Return None unless one of `codecs` can decode them."""
    level = reader.get_compressed_level(grid.level)
    if level is None or level.codec not in codecs:
        return None
    return read_compressed_tiles(level, coordinates, grid.side, buffer.get_bytes())


def decode_regions(reader: SlideReader, grid: TileGrid, coordinates: Ints, buffer: SharedBuffer, side: int) -> Mask:
    """Decode each tile into `buffer` as (side, side, 3), and return whether each was readable.

    `side` is either the size before resizing, which leaves resizing to the caller, or `grid.tile_px`, which tiles
    with a fill mask require.
    """
    regions = buffer.get_tiles(len(coordinates), side)
    is_readable = np.ones(len(coordinates), bool)
    for index, (x, y) in enumerate(coordinates.tolist()):
        factor = grid.get_reduction_factor(x, y)
        try:
            if side * factor == grid.side and (x, y) not in grid.fill_masks:
                reader.read_into(regions[index], grid.level, x, y, factor)
            else:
                regions[index] = read_tile(reader, grid, x, y)
        except DamagedRegionError:
            is_readable[index] = False
    return is_readable


def read_checked_tiles(reader: SlideReader, grid: TileGrid, coordinates: Ints, buffer: SharedBuffer) -> Ints:
    """Decode, resize and check tiles. Write the kept ones consecutively to `buffer`, and return every `TileStatus`."""
    tiles = buffer.get_tiles(len(coordinates), grid.tile_px)
    statuses = np.full(len(coordinates), int(TileStatus.UNREADABLE))
    kept_count = 0
    for index, (x, y) in enumerate(coordinates.tolist()):
        try:
            tile = read_tile(reader, grid, x, y)
        except DamagedRegionError:
            continue
        statuses[index] = status = check_tile(tile, grid.checks_ink)
        if status != TileStatus.INKED:
            tiles[kept_count] = tile
            kept_count += 1
    return statuses


def read_cellularities(
    reader: SlideReader, grid: TileGrid, coordinates: Ints, buffer: SharedBuffer
) -> tuple[Ints, Floats]:
    """Return every tile's `TileStatus`, and the cellularity of each kept tile. `buffer` is scratch space."""
    statuses = read_checked_tiles(reader, grid, coordinates, buffer)
    tiles = buffer.get_tiles(int(is_kept(statuses).sum()), grid.tile_px)
    return statuses, np.array([compute_cellularity(tile) for tile in tiles])


def read_views(reader: SlideReader, grid: TileGrid, corner: Ints, buffer: SharedBuffer, view_count: int) -> None:
    """Write `view_count` augmented views of the tile at `corner` to `buffer`. The corner seeds the augmentation."""
    tile = read_tile(reader, grid, *corner.tolist())
    rng = np.random.default_rng(corner.tolist())
    for view in buffer.get_tiles(view_count, grid.tile_px):
        view[:] = augment_tile(tile, rng)


def read_tile_jpegs(reader: SlideReader, coords: Floats, side: float) -> list[bytes]:
    """Return a small JPEG of each square. `coords` (squares, 2) and `side` are in level-0 pixels."""
    grid = create_grid(reader, side, PREVIEW_PX)
    jpegs = []
    for x, y in np.rint(coords / grid.downsample).astype(int).tolist():
        try:
            image = Image.fromarray(read_tile(reader, grid, x, y))
        except DamagedRegionError:  # this level may be damaged where the embedded one is not
            image = Image.new("RGB", (PREVIEW_PX, PREVIEW_PX), "grey")
        jpegs.append(encode_jpeg(image, PREVIEW_PX))
    return jpegs


@lru_cache(maxsize=MAX_OPEN_SLIDES)
def _open_cached(path: Path, change_time: int) -> SlideReader:
    """Open `path`. `change_time` is part of the cache key, so a replaced file is opened again."""
    return open_slide(path)


def serve() -> None:
    """Run a reader process: answer requests until the parent closes the pipe or dies."""
    requests, responses = connect_to_parent()
    while True:
        try:
            function, path, arguments = pickle.load(requests)
        except EOFError:
            return
        try:
            with wrap_read_errors(path, DAMAGED_FILE_REMEDY):
                response = function(_open_cached(path, path.stat().st_ctime_ns), *arguments)
        except EvoslideError as error:
            response = error
        pickle.dump(response, responses, protocol=5)
        responses.flush()
