"""A bag's tiles under a code."""

from dataclasses import replace

import numpy as np

from evoslide.heads.head import HEADS
from evoslide.heads.inputs import TileCodes
from evoslide.io.bag import Bag
from evoslide.pooling.pooling import Pooling
from evoslide.reduction.code import Code
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.errors import EvoslideError


def require_coords(bag: Bag, head_name: str) -> None:
    """Refuse a `bag` without tile coordinates, if the head `head_name` needs them."""
    if HEADS[head_name].needs_coords and bag.get_tile_layout() is None:
        raise EvoslideError(
            f"The {head_name} head joins neighbouring tiles, and {bag.path} has no tile coordinates. "
            "Use files with coordinates, or another --head."
        )


def encode_tiles(code: Code, bag: Bag, with_views: bool = False) -> tuple[TileCodes, Ints]:
    """Return the codes of the finite tiles of `bag`, sorted by y and then x, and each one's index in the bag."""
    codes, tile_indices = bag.map_tiles(code.transform)
    layout = bag.get_tile_layout()
    order = np.arange(len(codes)) if layout is None else np.lexsort(layout.coords[tile_indices].T)
    tile_indices = tile_indices[order]
    tiles = TileCodes(codes[order], None if layout is None else layout.coords[tile_indices])
    views = bag.read_views() if with_views and len(codes) == bag.tile_count else None
    if views is not None:
        view_codes = code.transform(views.features.reshape(-1, bag.feature_count))
        view_codes = view_codes.reshape(*views.features.shape[:2], -1)
        view_rows = np.argsort(order)[views.rows]
        all_views = np.concatenate([tiles.codes[view_rows, None], view_codes], axis=1)
        tiles = replace(tiles, views=all_views, view_rows=view_rows)
    return tiles, tile_indices


def count_repeats(pooling: Pooling, weights: Floats) -> Ints:
    """Return how many times a network sees each tile, given its `weights` (tiles,) under `pooling`.

    A network that starts from random attention rarely finds one tile in fifty. Under a pooling that detects findings,
    half of its input is therefore drawn by the pooling's weights.
    """
    if pooling.get_detectors() is None:
        return np.ones(len(weights), np.int64)
    return 1 + np.rint(len(weights) * weights).astype(np.int64)


def encode_network_input(pooling: Pooling, code: Code, bag: Bag, head_name: str, with_views: bool = False) -> TileCodes:
    """Return the tiles of `bag` as the network `head_name` reads them."""
    require_coords(bag, head_name)
    tiles, tile_indices = encode_tiles(code, bag, with_views)
    if pooling.get_detectors() is None:
        return tiles
    return tiles.repeat(count_repeats(pooling, pooling.compute_weights(bag)[tile_indices]))
