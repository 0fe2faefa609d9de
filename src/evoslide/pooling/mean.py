"""Mean pooling."""

from typing import Self

import numpy as np

from evoslide.io.slide_features import SlideFeatures
from evoslide.pooling.pooling import Pooling, PoolingTrainingData
from evoslide.utils.arrays import ArrayDict, Floats


class MeanPooling(Pooling):
    """Every tile has the same logit. There is nothing to fit."""

    name = "mean"

    @classmethod
    def fit(cls, data: PoolingTrainingData, seed: int) -> Self:
        return cls()

    def compute_logits(self, tiles: Floats, slide_mean: Floats) -> Floats:
        return np.zeros(len(tiles))

    def to_arrays(self) -> ArrayDict:
        return {}

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> Self:
        return cls()

    def require_mean_input(self) -> None:
        """The mean is the pooled vector."""

    def pool(self, features: SlideFeatures) -> Floats:
        """Return the cached means, without reading any bag."""
        return features.means

    def pool_for_head(self, features: SlideFeatures) -> Floats:
        return features.means
