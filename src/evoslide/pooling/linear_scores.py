"""The stored form of the learned poolings: a few linear scores of each tile."""

from abc import ABC
from dataclasses import dataclass
from typing import Self

import numpy as np

from evoslide.pooling.pooling import Pooling
from evoslide.utils.arrays import ArrayDict, Floats


@dataclass(frozen=True, eq=False)
class LinearScorePooling(Pooling, ABC):
    """A tile's logit is the log-sum-exp of its scores."""

    matrix: Floats  # (scores, features)
    offsets: Floats  # (scores,)

    def compute_logits(self, tiles: Floats, slide_mean: Floats) -> Floats:
        offsets = self.offsets - self.matrix @ slide_mean  # centring the scores saves a copy of `tiles`
        return np.logaddexp.reduce(self.matrix @ tiles.T + offsets[:, None], axis=0)

    def get_directions(self) -> Floats:
        return self.matrix

    def to_arrays(self) -> ArrayDict:
        return {"matrix": self.matrix, "offsets": self.offsets}

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> Self:
        return cls(arrays["matrix"], arrays["offsets"])
