"""The rows that a code is fitted on: slide vectors, or tiles drawn evenly from patients.

Throughout, `vectors` (cases, features) are the pooled vectors of `cases`.
"""

from dataclasses import replace

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.io.slide_features import MAX_SAMPLED_TILES
from evoslide.tasks.sample import Sample
from evoslide.training import tumour
from evoslide.training.config import TrainingConfig
from evoslide.utils.arrays import Floats, Ints, Mask, encode_labels
from evoslide.utils.errors import EvoslideError

TILE_POOL_SIZE = 824  # as in OKEN
TILES_PER_FEATURE = 12  # enough to estimate the scatter among tiles


def create_slide_sample(cases: LabelledCaseTable, vectors: Floats) -> Sample:
    """Return one row for each slide."""
    return Sample(vectors, encode_labels(cases.strata), cases.groups, cases.sites, targets=cases.targets)


def sample_tile_pool(
    cases: LabelledCaseTable, vectors: Floats, config: TrainingConfig, rng: np.random.Generator
) -> tuple[Sample, Mask | None]:
    """Draw OKEN's pool of tiles, each with its slide's target. Returns the pool and its validation mask.

    Every stratum gives a tile first, and every patient gives one before any gives a second. Cases without tiles give
    their slide vectors.
    """
    if not cases.features.has_tiles:
        return create_slide_sample(cases, vectors), cases.validation_mask
    tiles = _read_tiles(cases, config)
    case_indices = np.repeat(np.arange(len(tiles)), [len(case_tiles) for case_tiles in tiles])
    tile_indices = np.concatenate([np.arange(len(case_tiles)) for case_tiles in tiles])

    order = rng.permutation(len(case_indices))
    rounds = _rank_within_groups(cases.groups[case_indices[order]])
    rounds[_rank_within_groups(cases.strata[case_indices[order]]) == 0] = -1
    order = order[np.argsort(rounds, kind="stable")]
    is_training = cases.train_mask[case_indices[order]]
    drawn = np.concatenate([order[is_training][:TILE_POOL_SIZE], order[~is_training][:TILE_POOL_SIZE]])
    case_indices, tile_indices = case_indices[drawn], tile_indices[drawn]

    targets = cases.targets[case_indices]
    if not cases.task.is_learnable(targets[cases.train_mask[case_indices]]):
        raise EvoslideError("Fewer than two classes have a tumour tile. Check --outlines or --tumour, or leave it out.")
    views = _stack_views([tiles[case][tile] for case, tile in zip(case_indices, tile_indices, strict=True)])
    labels = encode_labels(cases.strata[case_indices])
    sample = Sample(views[:, 0], labels, cases.groups[case_indices], views=views, targets=targets)
    return sample, None if cases.validation_mask is None else cases.validation_mask[case_indices]


def create_tiled_sample(cases: LabelledCaseTable, vectors: Floats, config: TrainingConfig) -> Sample:
    """Return one row for each slide, with an equal number of its tiles and their augmentation, if those help."""
    sample = create_slide_sample(cases, vectors)
    if not cases.features.has_tiles:
        return sample
    # Tiles only stand in for missing slides: where the slides can estimate their own scatter, tiles bias it.
    has_enough_slides = len(vectors) >= vectors.shape[1]
    if has_enough_slides and not config.tumour_only and not (config.augment and cases.features.has_views()):
        return sample
    tiles = [
        case_tiles if len(case_tiles) else vector[None, None]
        for case_tiles, vector in zip(_read_tiles(cases, config), vectors, strict=True)
    ]
    rows = np.stack([case_tiles[:, 0].mean(axis=0) for case_tiles in tiles]) if config.tumour_only else vectors
    tile_count = int(np.clip(TILES_PER_FEATURE * rows.shape[1] // len(rows), 2, max(2, *map(len, tiles))))
    # The nth tile is taken in its nth view, so that the scatter includes what augmentation changes.
    positions = np.arange(tile_count)
    drawn = np.stack([case_tiles[positions % len(case_tiles), positions % case_tiles.shape[1]] for case_tiles in tiles])
    view_means = _stack_views([case_tiles.mean(axis=0) for case_tiles in tiles])
    views = rows[:, None] + view_means - view_means[:, :1] if view_means.shape[1] > 1 else None
    return replace(sample, rows=rows, views=views, tiles=drawn - rows[:, None])


def _read_tiles(cases: LabelledCaseTable, config: TrainingConfig) -> list[Floats]:
    """Return a sample of each slide's tiles, (tiles, views, features): only tumour, if `config` says so."""
    if not config.tumour_only:
        return [sample.features for sample in cases.features.sample_tiles(config.augment)]
    samples = cases.features.sample_tiles(config.augment, MAX_SAMPLED_TILES)
    masks = tumour.find_tumour_tiles(cases, samples, config)
    return [sample.features[mask] for sample, mask in zip(samples, masks, strict=True)]


def _rank_within_groups(groups: Ints) -> Ints:
    """Return, for each position, the number of earlier positions with the same group."""
    order = np.argsort(groups, kind="stable")
    sorted_groups = groups[order]
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(sorted_groups, sorted_groups)
    return ranks


def _stack_views(views: list[Floats]) -> Floats:
    """Stack arrays (views, features) into (arrays, views, features). One with fewer views repeats them."""
    view_indices = np.arange(max(map(len, views)))
    return np.stack([array[view_indices % len(array)] for array in views])
