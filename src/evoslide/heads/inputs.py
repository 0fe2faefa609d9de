"""The configuration and the data that a head is trained with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evoslide.progress import ProgressCallback, ignore_progress
from evoslide.tasks.task import Targets, Task
from evoslide.utils.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class HeadConfig:
    """Which head to train, and how. The defaults are those of the default preset."""

    name: str = "logistic"
    # The linear head weighs each case of a stratum of n cases by n ** -class_balance. On unbalanced cohorts, 0.5
    # gives a better macro-F1 than 0 or 1.
    class_balance: float = 0.5
    batch_size: int = 32  # bags in each step of a neural head
    patience: int = 10  # epochs without a lower validation loss before training stops
    max_epochs: int = 400


@dataclass(frozen=True)
class TileCodes:
    """The codes of one slide's tiles, sorted by y and then x where their coordinates are known."""

    codes: Floats  # (tiles, code size)
    coords: Floats | None = None  # (tiles, 2)
    views: Floats | None = None  # (sampled tiles, views, code size); view 0 is not augmented
    view_rows: Ints | None = None  # (sampled tiles,): indices into `codes`
    cache: dict[str, Any] = field(default_factory=dict)  # what a head derives from `coords`, kept across epochs

    def repeat(self, counts: Ints) -> TileCodes:
        """Return the slide with each tile repeated in place `counts` (tiles,) times, which is at least once."""
        return TileCodes(
            np.repeat(self.codes, counts, axis=0),
            None if self.coords is None else np.repeat(self.coords, counts, axis=0),
            self.views,
            None if self.view_rows is None else (np.cumsum(counts) - counts)[self.view_rows],
        )


@dataclass(frozen=True)
class HeadTrainingData:
    """The training cases of a head. Heads on slide codes read `codes`, and heads on tiles call `read_tiles`."""

    codes: Floats  # (cases, code size)
    targets: Targets
    task: Task
    seed: int = 0
    config: HeadConfig = field(default_factory=HeadConfig)
    read_tiles: Callable[[int], TileCodes] | None = None  # takes a case's index
    validation_mask: Mask | None = None  # cases that serve only for early stopping
    device: str = "cpu"
    on_progress: ProgressCallback = ignore_progress  # a neural head reports fractions that sum to 1
