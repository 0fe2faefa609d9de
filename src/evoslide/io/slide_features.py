"""The features of many slides: each slide's mean in memory, and its tiles on demand."""

from dataclasses import dataclass, replace

import numpy as np

from evoslide.io.bag_file import BagFile
from evoslide.io.bag_store import BagStore, TileSample
from evoslide.io.feature_spec import FeatureSpec
from evoslide.utils.arrays import Floats, Ints, Mask

SAMPLE_BUDGET_VALUES = 2**24  # feature values held in memory for the tile samples of all slides, views aside
MAX_SAMPLED_TILES = 64  # of each slide


@dataclass(frozen=True)
class SlideFeatures:
    """One row for each slide. A slide that came as a single vector has that vector as its mean."""

    means: Floats  # (slides, features)
    spec: FeatureSpec
    tile_counts: Ints | None = None  # finite tiles in each file; None for a table of vectors
    store: BagStore | None = None  # None if there are only slide vectors
    store_indices: Ints | None = None  # (slides,): each slide's index in `store`
    feature_names: tuple[str, ...] = ()  # of a table's columns

    @classmethod
    def from_vectors(cls, vectors: Floats, feature_names: tuple[str, ...] = ()) -> SlideFeatures:
        """Wrap slide `vectors` (slides, features) whose extraction settings are unknown."""
        return cls(vectors, FeatureSpec(vectors.shape[1]), feature_names=feature_names)

    def __len__(self) -> int:
        return len(self.means)

    @property
    def feature_count(self) -> int:
        return int(self.means.shape[1])

    @property
    def has_tiles(self) -> bool:
        return self.store is not None

    def take(self, selector: Mask | Ints) -> SlideFeatures:
        """Return the slides that a mask or an array of indices selects."""
        return replace(
            self,
            means=self.means[selector],
            tile_counts=None if self.tile_counts is None else self.tile_counts[selector],
            store_indices=None if self.store_indices is None else self.store_indices[selector],
        )

    def get_bag_file(self, index: int) -> BagFile:
        """Return the file of the slide at `index`. Requires `has_tiles`."""
        assert self.store is not None and self.store_indices is not None
        return self.store.files[self.store_indices[index]]

    def get_store_indices(self) -> tuple[BagStore, list[int]]:
        """Return `store`, and each slide's index in it. Requires `has_tiles`."""
        assert self.store is not None and self.store_indices is not None
        return self.store, self.store_indices.tolist()

    def has_views(self) -> bool:
        """Return whether the cohort's bags hold augmented views, judging by the first."""
        if self.store is None:
            return False
        with self.store.files[0].open() as bag:
            return bag.read_views() is not None

    def sample_tiles(self, with_views: bool, tile_count: int | None = None) -> list[TileSample]:
        """Return a sample of each slide's tiles. Requires `has_tiles`.

        Without `tile_count`, as many are taken as `SAMPLE_BUDGET_VALUES` allows for the whole cohort.
        """
        store, indices = self.get_store_indices()
        if tile_count is None:
            affordable = SAMPLE_BUDGET_VALUES // (len(store.files) * self.feature_count)
            tile_count = int(np.clip(affordable, 2, MAX_SAMPLED_TILES))
        return [store.sample_tiles(index, with_views, tile_count) for index in indices]
