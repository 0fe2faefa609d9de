"""The registry of heads, and a fitted head."""

from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

import numpy as np

from evoslide.heads.inputs import HeadTrainingData, TileCodes
from evoslide.tasks.predictions import ABSENT_LOGIT
from evoslide.utils.arrays import ArrayDict, Floats, Ints
from evoslide.utils.errors import EvoslideError


@dataclass(frozen=True)
class HeadSpec:
    """A head's implementation and requirements.

    `module` is imported on first use. It defines `fit_head(name, data)` and `compute_outputs(name, arrays, inputs)`,
    and for a head that reads tiles also `compute_attribution(name, arrays, tiles, contrast)`.
    """

    module: str
    reads_tiles: bool = False  # takes tile codes in place of the slide code
    needs_coords: bool = False
    uses_search_space: bool = False  # takes codes under the metric that retrieval uses
    stores_cases: bool = False  # its arrays hold codes of training slides
    library: str | None = None  # an optional dependency
    task_kinds: tuple[str, ...] | None = ("classification",)  # None supports every task


HEADS = {
    "logistic": HeadSpec("evoslide.heads.linear", task_kinds=None),
    "knn": HeadSpec("evoslide.heads.nearest", uses_search_space=True, stores_cases=True),
    "tree": HeadSpec("evoslide.heads.trees"),
    "forest": HeadSpec("evoslide.heads.trees"),
    "svm": HeadSpec("evoslide.heads.support_vectors", stores_cases=True),
    "xgboost": HeadSpec("evoslide.heads.trees", library="xgboost"),
    "cnn1d": HeadSpec("evoslide.heads.neural", reads_tiles=True),
    "cnn2d": HeadSpec("evoslide.heads.neural", reads_tiles=True),
    "gcnn": HeadSpec("evoslide.heads.neural", reads_tiles=True, needs_coords=True),
    "mil": HeadSpec("evoslide.heads.neural", reads_tiles=True),
    "transmil": HeadSpec("evoslide.heads.neural", reads_tiles=True),
    "clam": HeadSpec("evoslide.heads.neural", reads_tiles=True),
}


def supports_task(head_name: str, task_kind: str) -> bool:
    """Return whether the head `head_name` can be trained for tasks of `task_kind`."""
    task_kinds = HEADS[head_name].task_kinds
    return task_kinds is None or task_kind in task_kinds


def _import_implementation(head_name: str) -> ModuleType:
    return import_module(HEADS[head_name].module)


@dataclass(frozen=True)
class Head:
    """A fitted head: a name in `HEADS`, and plain arrays. With no arrays, it is constant."""

    name: str
    trained_outputs: Ints  # indices of the task's outputs that the training set covered
    output_count: int
    arrays: ArrayDict

    @classmethod
    def fit(cls, data: HeadTrainingData) -> Head:
        """Fit the head that `data.config` names. Implementations receive class indices without gaps."""
        name = data.config.name
        if not supports_task(name, data.task.kind):
            raise EvoslideError(f"The {name} head does not support {data.task.kind}. Choose another --head.")
        task, targets, trained_outputs = data.task.restrict_outputs(data.targets)
        arrays = {}
        if task.is_learnable(targets):
            arrays = _import_implementation(name).fit_head(name, replace(data, task=task, targets=targets))
        return cls(name, trained_outputs, data.task.output_count, arrays)

    @property
    def spec(self) -> HeadSpec:
        return HEADS[self.name]

    def compute_outputs(self, inputs: Floats | list[TileCodes]) -> Floats:
        """Map slide codes (cases, code size), or each case's tile codes, to outputs (cases, output_count)."""
        outputs = np.full((len(inputs), self.output_count), ABSENT_LOGIT)
        if self.arrays:
            implementation = _import_implementation(self.name)
            outputs[:, self.trained_outputs] = implementation.compute_outputs(self.name, self.arrays, inputs)
        else:
            outputs[:, self.trained_outputs] = 0
        return outputs

    def get_contrast(self, output_index: int) -> Floats:
        """Return the weights (trained outputs,) that subtract the mean of the other outputs from `output_index`."""
        return np.where(self.trained_outputs == output_index, 1, -1 / max(1, len(self.trained_outputs) - 1))

    def compute_evidence(self, tiles: Floats | TileCodes, output_index: int) -> Floats:
        """Return each tile's output `output_index` minus the mean of its other outputs: (tiles,).

        A head on slide codes is evaluated on each tile alone; under a linear head, those values pool exactly to the
        slide's. A head that reads tiles gives gradient times input.
        """
        return self.compute_contrast(tiles, self.get_contrast(output_index))

    def compute_contrast(self, tiles: Floats | TileCodes, contrast: Floats) -> Floats:
        """Return the evidence (tiles,) for the sum of the outputs, weighted by `contrast` (trained outputs,)."""
        if not self.arrays:
            return np.zeros(len(tiles.codes if isinstance(tiles, TileCodes) else tiles))
        if isinstance(tiles, TileCodes):
            return _import_implementation(self.name).compute_attribution(self.name, self.arrays, tiles, contrast)
        return self.compute_outputs(tiles)[:, self.trained_outputs] @ contrast
