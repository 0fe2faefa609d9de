"""A slide's thumbnail, read in blocks so that memory does not grow with the slide."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from evoslide.slides.grid import LEVEL_TOLERANCE, select_level
from evoslide.slides.reader import WHITE, DamagedRegionError, SlideReader
from evoslide.utils.arrays import Floats, Pixels

BLOCK_SIDE = 2048  # level pixels read at once
MIN_BLOCK_SIDE = 128  # a damaged block is subdivided down to this size
DETAIL_SIDE = 16
DAMAGED_COLOUR = (200, 120, 200)  # counts as tissue, so that the tiles there are tried and reported as unreadable


@dataclass(frozen=True)
class Thumbnail:
    pixels: Pixels  # (height, width, 3)
    origin: Floats  # (x, y) of the top-left corner, in level-0 pixels
    pixel_size: float  # in level-0 pixels
    is_damaged: bool = False  # whether some blocks could not be read, and have `DAMAGED_COLOUR`

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """(x, y, width, height) in level-0 pixels."""
        height, width = self.pixels.shape[:2]
        return float(self.origin[0]), float(self.origin[1]), width * self.pixel_size, height * self.pixel_size

    def shrink(self, max_pixel_count: int) -> Thumbnail:
        """Return this thumbnail, resized if it has more than `max_pixel_count` pixels."""
        height, width = self.pixels.shape[:2]
        factor = (height * width / max_pixel_count) ** 0.5
        if factor <= 1:
            return self
        size = max(1, int(width / factor)), max(1, int(height / factor))
        box = 0, 0, min(width, size[0] * factor), min(height, size[1] * factor)
        pixels = np.asarray(Image.fromarray(self.pixels).resize(size, Image.Resampling.HAMMING, box))
        return Thumbnail(pixels, self.origin, self.pixel_size * factor, self.is_damaged)


def read_detail(reader: SlideReader, thumbnail: Thumbnail, downsample: float, row: int, column: int) -> Pixels | None:
    """Return a small square around a pixel of `thumbnail`, at about `downsample`. Return None if it is damaged."""
    level, factor = _select_reduction(reader, downsample)
    centre = thumbnail.origin + (np.array([column, row]) + 0.5) * thumbnail.pixel_size
    x, y = (centre / reader.get_downsample(level) / factor - DETAIL_SIDE / 2).astype(int).clip(0).tolist()
    try:
        return reader.read_reduced(level, x * factor, y * factor, DETAIL_SIDE * factor, DETAIL_SIDE * factor, factor)
    except DamagedRegionError:
        return None


def _select_reduction(reader: SlideReader, downsample: float) -> tuple[int, int]:
    """Return a level, and the power of two that reduces it to about `downsample`, or up to twice as fine."""
    level = select_level(reader, downsample)
    ratio = downsample * LEVEL_TOLERANCE / reader.get_downsample(level)
    return level, 2 ** int(np.clip(np.log2(ratio), 0, np.log2(BLOCK_SIDE)))


def read_thumbnail(reader: SlideReader, downsample: float) -> Thumbnail:
    """Read the scanned area at about `downsample`, or up to twice as fine."""
    level, factor = _select_reduction(reader, downsample)
    level_downsample = reader.get_downsample(level)
    left, top, width, height = (int(length / level_downsample / factor) for length in reader.get_scanned_area())
    pixels = np.full((max(1, height), max(1, width), 3), WHITE, np.uint8)
    is_damaged = False

    def fill_block(column: int, row: int, side: int) -> None:
        nonlocal is_damaged
        block = pixels[row : row + side, column : column + side]
        if not block.size:
            return
        try:
            reader.read_into(block, level, (left + column) * factor, (top + row) * factor, factor)
        except DamagedRegionError:
            if side * factor <= MIN_BLOCK_SIDE or side == 1:
                block[:], is_damaged = DAMAGED_COLOUR, True
                return
            for row_half, column_half in np.ndindex(2, 2):
                fill_block(column + column_half * side // 2, row + row_half * side // 2, side // 2)

    block_side = BLOCK_SIDE // factor
    for row in range(0, pixels.shape[0], block_side):
        for column in range(0, pixels.shape[1], block_side):
            fill_block(column, row, block_side)
    return Thumbnail(pixels, np.array([left, top]) * factor * level_downsample, factor * level_downsample, is_damaged)
