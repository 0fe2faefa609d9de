"""The tiles of many slides in one array, with reductions over each slide."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evoslide.io.slide_features import SlideFeatures
from evoslide.io.tile_blocks import TileBlock
from evoslide.pooling.outliers import clip_norms_in_place
from evoslide.utils.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class Segments:
    """The slide of each tile. Methods take and return arrays whose last axis is tiles or slides."""

    sizes: Ints  # (slides,)
    log_masses: Floats  # (tiles,): the masses of one slide sum to 1

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.sizes) - self.sizes

    def repeat(self, values: Floats | Ints | Mask) -> Floats:
        """Give each tile its slide's value."""
        return np.repeat(values, self.sizes, axis=-1)

    def sum(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts, axis=-1)

    def compute_softmax(self, scores: Floats) -> tuple[Floats, Floats]:
        """Return each tile's weight, and each slide's log-mean-exp of `scores`."""
        weights = scores + self.log_masses
        maxima = np.maximum.reduceat(weights, self.starts, axis=-1)
        weights -= self.repeat(maxima)
        np.exp(np.maximum(weights, -60, out=weights), out=weights)  # subnormal numbers are slow
        totals = self.sum(weights)
        weights /= self.repeat(totals)
        return weights, maxima + np.log(totals)

    def take(self, slide_mask: Mask) -> tuple[Segments, Mask]:
        """Return the slides of `slide_mask`, and the mask of their tiles."""
        tile_mask = np.repeat(slide_mask, self.sizes)
        return Segments(self.sizes[slide_mask], self.log_masses[tile_mask]), tile_mask


@dataclass(frozen=True)
class PackedTiles:
    tiles: Floats  # (tiles, features), each minus its slide's mean
    segments: Segments

    @classmethod
    def from_blocks(cls, blocks: Sequence[TileBlock], means: Floats) -> PackedTiles:
        """Pack one block for each slide, whose `means` are (slides, features)."""
        log_masses = np.concatenate([np.log(block.masses / block.masses.sum()) for block in blocks], dtype=np.float32)
        segments = Segments(np.array([len(block) for block in blocks]), log_masses)
        tiles = np.empty((len(log_masses), means.shape[1]), np.float32)
        for block, mean, start in zip(blocks, means, segments.starts, strict=True):
            np.subtract(block.features, mean, out=tiles[start : start + len(block)])
        return cls(clip_norms_in_place(tiles), segments)

    @classmethod
    def from_coresets(cls, features: SlideFeatures) -> PackedTiles:
        """Pack the coresets of the slides of `features`."""
        store, indices = features.get_store_indices()
        return cls.from_blocks([store.get_coreset(index) for index in indices], features.means)

    def sample_deviations(self, max_count: int) -> Floats:
        """Return up to `max_count` tiles, scaled so that their Gram matrix estimates the within-slide covariance."""
        stride = -(-len(self.tiles) // max_count) | 1  # odd, so that it does not follow equal, even bag sizes
        masses = np.exp(self.segments.log_masses[::stride])
        return self.tiles[::stride] * np.sqrt(masses / masses.sum())[:, None]


def compute_column_scales(deviations: Floats, means: Floats) -> Floats:
    """Return the inverse norm of each column of `deviations`, or 0 where it is the rounding error of `means`."""
    stds = np.sqrt(np.einsum("ij,ij->j", deviations, deviations, dtype=np.float64))
    is_varying = stds > 1e-6 * np.abs(means).max(axis=0) + 1e-30
    return (is_varying / np.where(is_varying, stds, 1)).astype(np.float32)
