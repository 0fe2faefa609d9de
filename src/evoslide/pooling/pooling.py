"""The interface that each pooling implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from evoslide.io.bag import Bag
from evoslide.io.slide_features import SlideFeatures
from evoslide.io.tile_blocks import TileBlock, iterate_tile_blocks
from evoslide.pooling.outliers import clip_norms_in_place
from evoslide.tasks.task import LinearModel, Targets, Task
from evoslide.utils.arrays import ArrayDict, Floats, Ints, Mask
from evoslide.utils.errors import EvoslideError
from evoslide.utils.metrics import softmax
from evoslide.utils.workers import raise_if_cancelled


@dataclass(frozen=True)
class PoolingTrainingData:
    """The slides that a pooling is fitted on."""

    features: SlideFeatures
    task: Task
    targets: Targets
    get_probe: Callable[[int], LinearModel]  # a model of slide means, which is fitted when it is first needed
    probe_indices: Ints  # (slides,): a probe that was not fitted on the slide's patient, or -1

    def take(self, mask: Mask) -> PoolingTrainingData:
        """Return the slides that `mask` selects."""
        return PoolingTrainingData(
            self.features.take(mask), self.task, self.targets[mask], self.get_probe, self.probe_indices[mask]
        )


class Pooling(ABC):
    """A weight for each tile of a slide. The slide's vector is the weighted mean of its tiles' features.

    Codes are affine, so the slide's code is the same weighted mean of its tiles' codes. A tile's weight is its mass
    times the exponential of its logit, normalised, so repeating every tile of a slide changes nothing.
    """

    name: ClassVar[str]  # stored in model files
    # Whether the weights are fitted to a model of slide means. The code is then fitted on the means too, since the
    # pooled vectors of training slides already reflect their targets.
    refines_mean: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def fit(cls, data: PoolingTrainingData, seed: int) -> Self:
        """Fit to the training slides of `data`."""

    def refit(self, data: PoolingTrainingData, seed: int) -> Self:
        """Fit a new pooling to `data`, which includes the slides that this one was fitted on."""
        return self.fit(data, seed)

    @abstractmethod
    def compute_logits(self, tiles: Floats, slide_mean: Floats) -> Floats:
        """Return the logits (tiles,) of `tiles` (tiles, features). They depend only on `tiles - slide_mean`."""

    @abstractmethod
    def to_arrays(self) -> ArrayDict:
        """Serialise the fitted parameters."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: ArrayDict) -> Self:
        """Invert `to_arrays`."""

    def get_directions(self) -> Floats | None:
        """Return the axes (axes, features) on which the logits depend, if there are few."""
        return None

    def get_detectors(self) -> Floats | None:
        """Return those of `get_directions` that themselves tell the strata apart, which a projection then includes."""
        return None

    def _compute_log_weights(self, block: TileBlock, slide_mean: Floats) -> Floats:
        """Return the logarithms (tiles,) of the unnormalised weights of `block`."""
        return self.compute_logits(block.features, slide_mean) + np.log(block.masses, dtype=np.float64)

    def compute_weights(self, bag: Bag) -> Floats:
        """Return the weight of each row of `bag`: (tiles,). They sum to 1, and that of a non-finite tile is 0."""
        slide_mean, finite_count = bag.compute_mean()
        log_weights = np.full(bag.tile_count, -np.inf)
        for block in iterate_tile_blocks(bag, finite_count):
            log_weights[block.rows] = self._compute_log_weights(block, slide_mean)
        return softmax(log_weights)

    def _pool_blocks(self, blocks: Iterable[TileBlock], slide_mean: Floats) -> Floats:
        """Return one slide's vector (features,), holding one of its `blocks` at a time."""
        vectors, log_totals = [], []
        for block in blocks:
            log_weights = self._compute_log_weights(block, slide_mean)
            weights = np.exp(log_weights - log_weights.max())
            vectors.append((weights / weights.sum()).astype(np.float32) @ block.features)
            log_totals.append(log_weights.max() + np.log(weights.sum()))
        return (softmax(np.array(log_totals)) @ np.array(vectors)).astype(np.float32)

    def pool_for_head(self, features: SlideFeatures) -> Floats:
        """Return the vectors (slides, features) of training slides. One that is a corrupt tile's is shrunk."""
        vectors = self.pool(features)
        centre = np.median(vectors, axis=0)
        return centre + clip_norms_in_place(vectors - centre)

    def pool_for_code(self, features: SlideFeatures) -> Floats:
        """Return the vectors (slides, features) of the pooling's own training slides that a code is fitted on."""
        return features.means if self.refines_mean else self.pool_for_head(features)

    def require_mean_input(self) -> None:
        """Raise `EvoslideError` unless a slide's mean vector can stand for its tiles."""
        raise EvoslideError(
            f"This model weighs tiles ({self.name} pooling), and the input has one vector for each slide. "
            "Give slides or bags of tiles; in Python, use predict_bag. For vectors, fit again with --pooling mean."
        )

    def pool(self, features: SlideFeatures) -> Floats:
        """Return each slide's vector: (slides, features). Each bag is read once for each pooling."""
        if not features.has_tiles:
            self.require_mean_input()
        store, indices = features.get_store_indices()
        vectors = store.get_pooled_vectors(self)
        for index in indices:
            if index not in vectors:
                raise_if_cancelled()
                vectors[index] = self._pool_blocks(store.iterate_blocks(index), store.means[index])
        return np.array([vectors[index] for index in indices], np.float32).reshape(features.means.shape)
