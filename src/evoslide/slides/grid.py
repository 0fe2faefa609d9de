"""The geometry of a slide's tiles, and reading one tile."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from evoslide.slides.glass_fill import fill_glass
from evoslide.slides.reader import SlideReader
from evoslide.slides.resizing import resize_tile
from evoslide.utils.arrays import Ints, Mask, Pixels

LEVEL_TOLERANCE = 1.06  # a level with a downsample of 4.0004 or 4.1 serves a request for 4
MORTON_BITS = 20


@dataclass(frozen=True)
class TileGrid:
    """Tiles start on whole pixels of the level that they are read from, so reading never interpolates."""

    level: int
    side: int  # of a tile, in the level's pixels
    downsample: float  # of the level
    tile_px: int  # the side after resizing
    has_strips: bool  # whether the file stores whole rows of pixels together
    checks_ink: bool = True  # whether each tile is checked for ink, which the tissue mask may have missed
    fill_masks: Mapping[tuple[int, int], Pixels] = field(default_factory=dict)  # for `fill_glass`, by a tile's (x, y)

    @property
    def level0_side(self) -> float:
        return self.side * self.downsample

    def is_filled(self, coordinates: Ints) -> Mask:
        """Return whether each tile at `coordinates` (tiles, 2) has its glass filled."""
        return np.array([(x, y) in self.fill_masks for x, y in coordinates.tolist()], bool)

    def restrict_to(self, coordinates: Ints) -> TileGrid:
        """Return this grid with only the fill masks of the tiles at `coordinates`, to be sent to another process."""
        corners = map(tuple, coordinates[self.is_filled(coordinates)].tolist())
        return replace(self, fill_masks={corner: self.fill_masks[corner] for corner in corners})

    def get_reduction_factor(self, x: int, y: int) -> int:
        """Return the factor by which the tile at (x, y) is box-averaged before it is resized.

        Averaging is cheap, above all inside a JPEG decoder, and barely changes the result if twice `tile_px` remains.
        """
        max_factor = 2 ** int(math.log2(max(1, self.side / (2 * self.tile_px))))
        return math.gcd(x, y, self.side, max_factor)


def select_level(reader: SlideReader, downsample: float) -> int:
    """Return the coarsest level whose downsample is at most `downsample`, within the tolerance."""
    levels = range(len(reader.level_sizes))
    return max((level for level in levels if reader.get_downsample(level) <= downsample * LEVEL_TOLERANCE), default=0)


def create_grid(reader: SlideReader, level0_side: float, tile_px: int) -> TileGrid:
    """Return the grid for tiles that cover `level0_side` level-0 pixels and are resized to `tile_px`."""
    level = select_level(reader, level0_side / tile_px)
    downsample = reader.get_downsample(level)
    return TileGrid(level, round(level0_side / downsample), downsample, tile_px, reader.has_strips)


def read_tile(reader: SlideReader, grid: TileGrid, x: int, y: int) -> Pixels:
    """Decode, resize and fill the tile whose corner is (x, y) in the level's pixels. Return (tile_px, tile_px, 3)."""
    region = reader.read_reduced(grid.level, x, y, grid.side, grid.side, grid.get_reduction_factor(x, y))
    tile = resize_tile(region, grid.tile_px)
    return fill_glass(tile, grid.fill_masks[x, y]) if (x, y) in grid.fill_masks else tile


def sort_for_reading(grid: TileGrid, coordinates: Ints) -> Ints:
    """Return `coordinates` (tiles, 2) in the order of `compute_reading_order`."""
    return coordinates[compute_reading_order(grid, coordinates)]


def compute_reading_order(grid: TileGrid, coordinates: Ints) -> Ints:
    """Return the indices that put (tiles, 2) coordinates in Z-order, so that consecutive tiles share stored tiles.

    For a file of strips, the row-major order is kept.
    """
    if grid.has_strips:
        return np.arange(len(coordinates))
    cells = coordinates // grid.side
    interleaved_bits = [(cells[:, axis] >> bit) & 1 for bit in range(MORTON_BITS) for axis in (0, 1)]
    return np.lexsort(np.array(interleaved_bits, np.uint8))
