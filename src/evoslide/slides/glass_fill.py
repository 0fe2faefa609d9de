"""Replacing the glass in a tile by the mirror image of its tissue.

An encoder responds strongly to the edge between tissue and glass: a tenth of a tile can outweigh the rest.
"""

import numpy as np
from PIL import Image

from evoslide.utils.arrays import Floats, Ints, Pixels

MIN_TISSUE_LEVEL = 216  # of 255; a margin within the outline, which the mask locates only to a few microns
MAX_REFLECTIONS = 6
MAX_SMOOTHED_FRACTION = 0.95  # of tissue; a fuller tile has too little glass to justify the cost of smoothing
SMOOTHING_RADIUS = 0.1  # in tile sides


def fill_glass(tile: Pixels, tissue: Pixels) -> Pixels:
    """Return `tile` (side, side, 3) with each pixel outside `tissue` reflected through the nearest tissue pixel.

    `tissue` is a small square image of the tile's tissue fractions, from 0 to 255.
    """
    from scipy import ndimage

    side = len(tile)
    levels = np.asarray(Image.fromarray(tissue).resize((side, side), Image.Resampling.BILINEAR))
    is_glass = levels < MIN_TISSUE_LEVEL / 255 * levels.max()
    if not is_glass.any():
        return tile
    nearest = ndimage.distance_transform_edt(is_glass, return_distances=False, return_indices=True)
    pixels = np.indices(is_glass.shape, nearest.dtype)
    offsets = nearest - pixels
    if tissue.mean() < MAX_SMOOTHED_FRACTION * 255:
        offsets = _smooth_directions(offsets)
    reflected = np.abs(np.rint(pixels + 2 * offsets).astype(np.int32))
    rows, columns = np.minimum(reflected, 2 * (side - 1) - reflected).clip(0)
    mirror_indices = rows * side + columns
    targets = np.flatnonzero(is_glass)
    sources = targets.copy()
    pending = np.arange(len(targets))
    for _ in range(MAX_REFLECTIONS):  # a reflection may pass through thin tissue, or leave the tile
        sources[pending] = indices = mirror_indices.take(sources[pending])
        pending = pending[is_glass.take(indices)]
    rows, columns = nearest.reshape(2, -1).take(sources[pending], axis=1)
    sources[pending] = rows * side + columns
    filled = tile.reshape(-1, 3).copy()
    filled[targets] = filled.take(sources, axis=0)
    return filled.reshape(tile.shape)


def _smooth_directions(offsets: Ints) -> Floats:
    """Return `offsets` (2, side, side) with the same lengths and locally averaged directions.

    The mask's outline is stepped, so the direction to the nearest tissue pixel jumps. Reflecting along it cuts nuclei
    into strips, to which an encoder responds as strongly as to glass.
    """
    from scipy import ndimage

    vectors = offsets.astype(np.float32)
    lengths = np.linalg.norm(vectors, axis=0)
    directions = vectors / np.maximum(lengths, 1)
    window_side = 2 * round(SMOOTHING_RADIUS * len(lengths)) + 1
    for _ in range(2):  # two box filters approximate a Gaussian
        directions = ndimage.uniform_filter(directions, window_side, axes=(1, 2))
    return np.asarray(directions * (lengths / np.maximum(np.linalg.norm(directions, axis=0), 1e-6)))
