"""Pillow's bicubic resizing as banded matrix products, which is several times faster."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from evoslide.utils.arrays import Floats, Pixels

BAND_SIZE = 8  # output pixels per matrix product


class Band(NamedTuple):
    """One matrix product of a resize along one axis: `output[target] = weights @ input[source]`."""

    source: slice
    target: slice
    weights: Floats


@lru_cache(maxsize=16)
def compute_bands(input_size: int, output_size: int, channel_count: int, band_size: int) -> list[Band]:
    """Return the bands that resize an axis of pixels with `channel_count` interleaved channels."""
    scale = input_size / output_size
    filter_scale = max(scale, 1)  # downsampling widens the filter, against aliasing
    bands = []
    for start in range(0, output_size, band_size):
        stop = min(output_size, start + band_size)
        centres = (np.arange(start, stop) + 0.5) * scale
        first = max(0, int(centres[0] - 2 * filter_scale))
        last = min(input_size, int(centres[-1] + 2 * filter_scale) + 1)
        weights = _evaluate_bicubic(np.abs(np.arange(first, last) + 0.5 - centres[:, None]) / filter_scale)
        weights = np.kron(weights / weights.sum(axis=1, keepdims=True), np.eye(channel_count))
        source = slice(channel_count * first, channel_count * last)
        target = slice(channel_count * start, channel_count * stop)
        bands.append(Band(source, target, weights.astype(np.float32, order="F")))
    return bands


def _evaluate_bicubic(distances: Floats) -> Floats:
    """Evaluate Keys' cubic kernel with a = -0.5."""
    central_lobe = (1.5 * distances - 2.5) * distances**2 + 1
    side_lobe = (1 - distances) * (2 - distances).clip(0) ** 2 / 2
    return np.where(distances < 1, central_lobe, side_lobe)


def _round_in_place(values: Floats) -> Floats:
    """Round to integers from 0 to 255. Halves are rounded up, as in Pillow."""
    values += 0.5
    return np.floor(values.clip(0, 255, out=values), out=values)


def resize_tile(tile: Pixels, side: int) -> Pixels:
    """Resize a square RGB tile to (side, side, 3): horizontally, then vertically, rounding after each pass."""
    input_side = len(tile)
    if input_side == side:
        return tile
    rows = tile.reshape(input_side, -1)
    narrowed = np.empty((input_side, 3 * side), np.float32)
    for source, target, weights in compute_bands(input_side, side, 3, BAND_SIZE):
        np.matmul(rows[:, source].astype(np.float32), weights.T, out=narrowed[:, target])
    _round_in_place(narrowed)

    resized = np.empty((side, 3 * side), np.float32)
    for source, target, weights in compute_bands(input_side, side, 1, BAND_SIZE):
        np.matmul(weights, narrowed[source], out=resized[target])
    return _round_in_place(resized).astype(np.uint8).reshape(side, side, 3)
