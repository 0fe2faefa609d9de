"""Per-tile checks for pen ink, blur and cellularity. device/tile_quality.py does the same for batches in torch."""

from enum import IntEnum

import numpy as np

from evoslide.slides.filters import split_channels
from evoslide.slides.legacy_mask import detect_pen_colours
from evoslide.utils.arrays import Ints, Mask, Pixels

INK_BLOCK_SIDE = 16  # ink is judged in blocks of this many pixels per side,
INK_SAMPLE_STEP = 4  # from pixels this far apart
MIN_INK_FRACTION = 0.02  # of a tile's blocks
MIN_FLAT_FRACTION = 0.7  # of the blocks that have a pen's colour
MAX_FLAT_STD = 5
BLUR_STEP = 8  # the distance between sampled rows, and between the pixels of a coarse difference
MIN_DETAIL_RATIO = 0.1
MIN_HAEMATOXYLIN_DENSITY = 0.35

# Rows are the optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
STAIN_MATRIX = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
HAEMATOXYLIN_WEIGHTS = np.linalg.inv(STAIN_MATRIX)[:, 0]
OPTICAL_DENSITIES = -np.log10(np.arange(1, 257, dtype=np.float32) / 256)  # indexed by a channel's value


class TileStatus(IntEnum):
    """The outcome of reading and checking a tile."""

    SHARP = 0
    BLURRED = 1
    INKED = 2
    UNREADABLE = 3


def is_kept(statuses: Ints) -> Mask:
    """Return whether the tiles with these statuses are encoded."""
    return np.asarray(statuses <= TileStatus.BLURRED)


def check_tile(tile: Pixels, checks_ink: bool = True) -> TileStatus:
    """Return the status of a (side, side, 3) tile that has been read. `checks_ink` is `TileGrid.checks_ink`."""
    if checks_ink and is_inked(tile):
        return TileStatus.INKED
    return TileStatus.BLURRED if is_blurred(tile) else TileStatus.SHARP


def is_inked(tile: Pixels) -> bool:
    """Return whether a tile has flat areas in a pen's colour. Deep blue tissue has the colour, but is textured."""
    block_count, samples_per_block = len(tile) // INK_BLOCK_SIDE, INK_BLOCK_SIDE // INK_SAMPLE_STEP
    side = block_count * INK_BLOCK_SIDE
    block_corners = split_channels(tile[:side:INK_BLOCK_SIDE, :side:INK_BLOCK_SIDE])
    if detect_pen_colours(block_corners, only_vivid_blue=False).mean() <= MIN_INK_FRACTION:
        return False  # an upper bound of the fraction below, which rules out most tiles

    sample = tile[:side:INK_SAMPLE_STEP, :side:INK_SAMPLE_STEP]
    block_shape = block_count, samples_per_block, block_count, samples_per_block
    is_flat = sample.reshape(*block_shape, 3).std(axis=(1, 3)).max(axis=-1) < MAX_FLAT_STD
    is_pen = detect_pen_colours(split_channels(sample), only_vivid_blue=False).reshape(block_shape).all(axis=(1, 3))
    return bool((is_flat & is_pen).mean() > max(MIN_INK_FRACTION, MIN_FLAT_FRACTION * is_pen.mean()))


def is_blurred(tile: Pixels) -> bool:
    """Return whether fine detail is weak relative to coarse detail, a ratio that does not depend on contrast."""
    rows = tile[::BLUR_STEP, :, 1].astype(np.float32)
    fine_detail = np.abs(rows[:, 2:] - 2 * rows[:, 1:-1] + rows[:, :-2]).mean()
    coarse_detail = np.abs(rows[:, BLUR_STEP:] - rows[:, :-BLUR_STEP]).mean()
    return bool(fine_detail < MIN_DETAIL_RATIO * coarse_detail)


def compute_cellularity(tile: Pixels) -> float:
    """Return the fraction of a tile's pixels that are haematoxylin-positive after colour deconvolution."""
    haematoxylin = OPTICAL_DENSITIES[tile[::2, ::2]] @ HAEMATOXYLIN_WEIGHTS
    return float((haematoxylin > MIN_HAEMATOXYLIN_DENSITY).mean())
