"""Placing tiles to fit the tissue, so that a bag does not depend on how the tissue meets the tile grid.

Positions are on a lattice with `step_count` steps per tile side. `tissue` holds each lattice cell's tissue fraction.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from evoslide.utils.arrays import Floats, Ints, Mask

MIN_SEED_FRACTION = 0.05  # a grid cell with less tissue starts no tile
FULL_FRACTION = 0.97  # a tile with this much tissue stays on the grid
SHIFT_COST = 0.15  # the gain in tissue fraction that justifies a shift by one tile side
MIN_NEW_FRACTION = 0.35  # of a tile's tissue, which no tile before it covers
PREFERRED_FRACTION = 0.7  # tiles with less tissue are kept only where a fragment has no fuller ones
MIN_RELATIVE_FRACTION = 0.75  # of the tissue fraction of the fragment's median tile
MAX_DEBRIS_AREA = 0.5  # of one fragment, in tile areas
MAX_DEBRIS_FRACTION = 0.02  # of the slide's tissue, for all debris together
MAX_OMITTED_AREA = 2  # in tile areas; a larger component is left uncovered only by ink or the slide's edge
SEARCH_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Placement:
    positions: Ints  # (tiles, 2): the (row, column) of each tile's top-left corner
    tissue_fractions: Floats  # (tiles,)
    weights: Floats  # (tiles,): the tissue that each tile stands for, in tile areas; overlaps are shared equally


def compute_window_means(values: Floats, side: int) -> Floats:
    """Return the mean of the `side` by `side` window whose top-left corner is at each position. Outside is 0."""
    return ndimage.uniform_filter(values, side, np.float32, "constant", origin=-(side // 2))


def place_tiles(tissue: Floats, is_allowed: Mask, step_count: int, min_fraction: float) -> Placement:
    """Cover `tissue` with tiles whose corners are where `is_allowed`. Both arrays have the lattice's shape.

    Each grid cell with tissue starts a tile, which then shifts away from the glass. Tiles that add little are dropped,
    as is any with no more tissue than `min_fraction`. A second pass covers small fragments whose tiles shifted onto
    a neighbour. Debris gets no tile.
    """
    positions, fragments, areas = _cover_tissue(tissue, is_allowed, step_count, min_fraction)
    if (omitted := _find_omitted_tissue(tissue, positions, step_count)).any():
        extra_positions, extra_fragments, extra_areas = _cover_tissue(omitted, is_allowed, step_count, min_fraction)
        positions = np.concatenate([positions, extra_positions])
        fragments = np.concatenate([fragments, extra_fragments + len(areas)])
        areas = np.concatenate([areas, extra_areas])
    positions = positions[~_find_debris(areas)[fragments]]
    positions = positions[np.lexsort(positions.T[::-1])]
    shared_tissue = tissue / np.maximum(_count_covering_tiles(positions, tissue.shape, step_count), 1)
    weights = compute_window_means(shared_tissue, step_count)[*positions.T]
    return Placement(positions, compute_window_means(tissue, step_count)[*positions.T].clip(0, 1), weights)


def _cover_tissue(tissue: Floats, is_allowed: Mask, step_count: int, min_fraction: float) -> tuple[Ints, Ints, Floats]:
    """Return the tiles' positions, each tile's fragment index, and each fragment's area in tiles.

    A fragment is a set of touching tiles. A tile must be mostly tissue, or about as full as the others of its fragment.
    """
    fractions = compute_window_means(tissue, step_count)
    seeds = np.argwhere(fractions[::step_count, ::step_count] > MIN_SEED_FRACTION) * step_count
    seeds = seeds[np.argsort(-fractions[*seeds.T].round(2), kind="stable")]
    fractions[~is_allowed] = -1
    is_full = fractions[*seeds.T] >= FULL_FRACTION
    shifted = _shift_onto_tissue(seeds[~is_full], fractions, step_count)
    shifted = shifted[fractions[*shifted.T] > min_fraction]
    positions = _drop_redundant(seeds[is_full], shifted, tissue, step_count)
    if not len(positions):
        return positions, np.zeros(0, int), np.zeros(0)
    labels, fragment_count = ndimage.label(_count_covering_tiles(positions, tissue.shape, step_count) > 0)
    fragments, fractions = labels[*positions.T] - 1, fractions[*positions.T]
    medians = np.asarray(ndimage.median(fractions, fragments, np.arange(fragment_count)))
    is_kept = fractions >= np.minimum(PREFERRED_FRACTION, MIN_RELATIVE_FRACTION * medians)[fragments]
    return positions[is_kept], fragments[is_kept], np.bincount(fragments, fractions)


def _shift_onto_tissue(seeds: Ints, fractions: Floats, step_count: int) -> Ints:
    """Move each of `seeds` by less than a tile side, to the best balance of tissue fraction and distance."""
    reach = step_count - 1
    offsets = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
    costs = (SHIFT_COST / step_count * np.hypot(*offsets.T)).astype(np.float32)
    windows = sliding_window_view(np.pad(fractions, reach, constant_values=-1), (2 * reach + 1,) * 2)
    shifted = seeds.copy()
    for start in range(0, len(seeds), SEARCH_BATCH_SIZE):
        batch = shifted[start : start + SEARCH_BATCH_SIZE]
        batch += offsets[(windows[*batch.T].reshape(len(batch), -1) - costs).argmax(axis=1)]
    return shifted


def _drop_redundant(fixed: Ints, candidates: Ints, tissue: Floats, step_count: int) -> Ints:
    """Return `fixed`, and those of `candidates` that cover enough tissue that no tile before them covers."""
    uncovered = np.where(_count_covering_tiles(fixed, tissue.shape, step_count), np.float32(0), tissue)
    is_kept = np.zeros(len(candidates), bool)
    for index, (row, column) in enumerate(candidates.tolist()):
        window = np.s_[row : row + step_count, column : column + step_count]
        if uncovered[window].sum() >= MIN_NEW_FRACTION * tissue[window].sum():
            uncovered[window], is_kept[index] = 0, True
    return np.concatenate([fixed, candidates[is_kept]])


def _find_omitted_tissue(tissue: Floats, positions: Ints, step_count: int) -> Floats:
    """Return the uncovered part of each small component of `tissue` that the tiles at `positions` mostly miss."""
    labels, _ = ndimage.label(is_tissue := tissue > 0.5)
    uncovered = np.where(_count_covering_tiles(positions, tissue.shape, step_count), np.float32(0), tissue)
    areas, uncovered_areas = (np.bincount(labels[is_tissue], values[is_tissue], 1) for values in (tissue, uncovered))
    is_omitted = (uncovered_areas > areas / 2) & (areas < MAX_OMITTED_AREA * step_count**2)
    return np.asarray(uncovered * is_omitted[labels])


def _find_debris(areas: Floats) -> Mask:
    """Mark the smallest of the fragments with `areas`, while their sum is under `MAX_DEBRIS_FRACTION` of the total."""
    sorted_areas = np.sort(areas)
    cumulative_areas = sorted_areas.cumsum()[np.searchsorted(sorted_areas, areas, "right") - 1]  # includes ties
    return np.asarray((areas < MAX_DEBRIS_AREA) & (cumulative_areas < MAX_DEBRIS_FRACTION * areas.sum()))


def _count_covering_tiles(positions: Ints, shape: tuple[int, ...], side: int) -> Ints:
    """Return the number of tiles over each lattice cell, by integrating the tiles' corners."""
    corners = np.zeros((shape[0] + side, shape[1] + side), np.int8)
    for offset, sign in (((0, 0), 1), ((side, 0), -1), ((0, side), -1), ((side, side), 1)):
        np.add.at(corners, tuple((positions + offset).T), sign)
    return corners.cumsum(axis=0, dtype=np.int8).cumsum(axis=1, dtype=np.int8)[: shape[0], : shape[1]]
