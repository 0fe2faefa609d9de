"""A bag's tiles as a stream of blocks, and small weighted subsets that stand for the whole bag."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from evoslide.io.bag import Bag
from evoslide.utils.arrays import Floats, Ints, Mask

FEATURES_PER_BASIS_TILE = 4  # the random tiles that define outliers span at most this fraction of the features


@dataclass(frozen=True)
class TileBlock:
    rows: Ints  # (tiles,): indices into the bag
    features: Floats  # (tiles, features)
    masses: Floats  # (tiles,): each tile's weight under mean pooling, up to a factor that is constant in the bag

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, selector: Mask | Ints) -> TileBlock:
        return TileBlock(self.rows[selector], self.features[selector], self.masses[selector])

    @classmethod
    def concatenate(cls, blocks: Sequence[TileBlock]) -> TileBlock:
        if len(blocks) == 1:
            return blocks[0]
        return cls(
            np.concatenate([block.rows for block in blocks]),
            np.concatenate([block.features for block in blocks]),
            np.concatenate([block.masses for block in blocks]),
        )


def iterate_tile_blocks(bag: Bag, finite_count: int | None = None) -> Iterator[TileBlock]:
    """Yield the finite tiles of `bag` in order. If `finite_count` says that all are finite, none is checked."""
    masses = bag.read_tile_weights()
    start = 0
    for features in bag.iterate_blocks():
        rows = np.arange(start, start + len(features))
        start += len(features)
        block = TileBlock(rows, features, np.ones(len(rows)) if masses is None else masses[rows])
        if finite_count != bag.tile_count:
            block = block.take(np.isfinite(features).all(axis=1))
        if len(block):
            yield block


def select_top_tiles(blocks: Iterable[TileBlock], compute_scores: Callable[[Floats], Floats], count: int) -> TileBlock:
    """Return the `count` tiles with the highest `compute_scores(features)`, holding one of `blocks` at a time."""
    candidates, candidate_scores = [], []
    for block in blocks:
        scores = compute_scores(block.features)
        top_indices = np.argsort(-scores, kind="stable")[:count]
        candidates.append(block.take(top_indices))
        candidate_scores.append(scores[top_indices])
    return TileBlock.concatenate(candidates).take(np.argsort(-np.concatenate(candidate_scores), kind="stable")[:count])


def merge_exact_tiles(sample: TileBlock, exact: TileBlock) -> TileBlock:
    """Return `exact` with its own masses, and the rest of `sample` rescaled so that the total mass is unchanged."""
    rest = sample.take(~np.isin(sample.rows, exact.rows))
    if not len(rest):
        return exact
    scale = max(sample.masses.sum() - exact.masses.sum(), exact.masses.min()) / rest.masses.sum()
    return TileBlock.concatenate([exact, TileBlock(rest.rows, rest.features, rest.masses * scale)])


def build_coreset(
    read_blocks: Callable[[], Iterable[TileBlock]], mean: Floats, size: int, rng: np.random.Generator
) -> TileBlock:
    """Return at most `size` tiles whose masses sum to the bag's: half at random, and half outliers.

    Outliers lie furthest from the span of the random tiles around the bag's `mean`, so common tissue and common
    artefacts are not outliers. The result depends on no label and on no other bag, so all folds can share it.
    """
    block_masses = []

    def record_masses() -> Iterator[TileBlock]:
        for block in read_blocks():
            block_masses.append(block.masses.sum())
            yield block

    sample = select_top_tiles(record_masses(), lambda features: rng.random(len(features)), size // 2)
    sample = TileBlock(sample.rows, sample.features, sample.masses * (sum(block_masses) / sample.masses.sum()))
    basis, _ = np.linalg.qr((sample.features[: len(mean) // FEATURES_PER_BASIS_TILE] - mean).T)

    def compute_squared_residuals(features: Floats) -> Floats:
        centred = features - mean
        projected = centred @ basis
        return np.einsum("ij,ij->i", centred, centred) - np.einsum("ij,ij->i", projected, projected)

    return merge_exact_tiles(sample, select_top_tiles(read_blocks(), compute_squared_residuals, size - len(sample)))
