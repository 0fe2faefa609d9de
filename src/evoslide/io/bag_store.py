"""A cohort's bag files, with the caches that all folds share."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from evoslide.io.bag import TileLayout
from evoslide.io.bag_file import BagFile
from evoslide.io.tile_blocks import TileBlock, build_coreset, iterate_tile_blocks
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.seeds import create_rng

# Feature values held in memory. A smaller cohort is read once, and a larger one is represented by coresets.
TILE_BUDGET_VALUES = 2**26
CORESET_SIZES = range(16, 129, 8)  # tiles of each slide: the largest that the budget allows, or else the smallest


@dataclass(frozen=True)
class TileSample:
    features: Floats  # (tiles, views, features), in random order; view 0 is not augmented
    layout: TileLayout | None


class BagStore:
    """Reads bags by index. The cached tiles, samples and coresets depend on no label."""

    def __init__(self, slide_ids: Sequence[str], files: Sequence[BagFile], means: Floats, tile_counts: Ints) -> None:
        self.slide_ids = slide_ids
        self.files = files
        self.means = means
        self.tile_counts = tile_counts  # of finite tiles
        tile_budget = TILE_BUDGET_VALUES // means.shape[1]
        affordable_sizes = (size for size in CORESET_SIZES if np.minimum(tile_counts, size).sum() <= tile_budget)
        self.coreset_size = max(affordable_sizes, default=CORESET_SIZES[0])
        self._caches_tiles = tile_counts.sum() <= tile_budget
        self._blocks: dict[int, list[TileBlock]] = {}
        self._coresets: dict[int, TileBlock] = {}
        self._pooled_vectors: WeakKeyDictionary[object, dict[int, Floats]] = WeakKeyDictionary()
        self._samples: dict[tuple[int, bool, int], TileSample] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Callable[..., BagStore], tuple[Any, ...]]:
        """Pickle without the caches, and with absolute paths: cluster workers have other working directories."""
        files = [replace(file, path=file.path.absolute()) for file in self.files]
        return BagStore, (self.slide_ids, files, self.means, self.tile_counts)

    def iterate_blocks(self, index: int) -> Iterator[TileBlock]:
        """Yield the finite tiles of the bag at `index`."""
        if index not in self._blocks:
            with self.files[index].open() as bag:
                blocks = iterate_tile_blocks(bag, self.tile_counts[index])
                if not self._caches_tiles:
                    yield from blocks
                    return
                # A view of a memory-mapped file would keep its descriptor open.
                self._blocks[index] = [replace(block, features=block.features.copy()) for block in blocks]
        yield from self._blocks[index]

    def get_coreset(self, index: int) -> TileBlock:
        """Return the whole bag at `index`, or a coreset if it has more than `coreset_size` tiles."""
        if index not in self._coresets:
            if self.tile_counts[index] <= self.coreset_size:
                coreset = TileBlock.concatenate(list(self.iterate_blocks(index)))
                coreset = coreset if self._caches_tiles else replace(coreset, features=coreset.features.copy())
            else:
                rng = create_rng(0, "coreset", self.slide_ids[index])
                coreset = build_coreset(partial(self.iterate_blocks, index), self.means[index], self.coreset_size, rng)
            self._coresets[index] = coreset
        return self._coresets[index]

    def get_pooled_vectors(self, pooling: object) -> dict[int, Floats]:
        """Return the mutable cache of the vectors that `pooling` has computed, by index. It expires with `pooling`."""
        with self._lock:
            return self._pooled_vectors.setdefault(pooling, {})

    def sample_tiles(self, index: int, with_views: bool, tile_count: int) -> TileSample:
        """Return up to `tile_count` finite tiles of the bag at `index`, chosen by a seed from its slide id."""
        key = index, with_views, tile_count
        with self._lock:
            if key not in self._samples:
                self._samples[key] = self._read_sample(*key)
            return self._samples[key]

    def _read_sample(self, index: int, with_views: bool, tile_count: int) -> TileSample:
        rng = create_rng(0, "tiles", self.slide_ids[index])
        with self.files[index].open() as bag:
            views = bag.read_views() if with_views else None
            candidate_count = bag.tile_count if views is None else len(views.rows)
            chosen = np.sort(rng.permutation(candidate_count)[:tile_count])
            tile_indices = chosen if views is None else views.rows[chosen]
            features = bag.read_rows(tile_indices)[:, None]
            if views is not None:
                features = np.concatenate([features, views.features[chosen]], axis=1)
            order = rng.permutation(np.flatnonzero(np.isfinite(features).all(axis=(1, 2))))
            if not len(order):
                mean, _ = bag.compute_mean()
                return TileSample(mean[None, None], None)
            layout = bag.get_tile_layout()
            if layout is not None:
                layout = replace(layout, coords=layout.coords[tile_indices[order]])
            return TileSample(features[order], layout)
