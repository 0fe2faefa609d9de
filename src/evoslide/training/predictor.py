"""The one path from a bag to a prediction."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.heads.head import HEADS, Head
from evoslide.heads.inputs import TileCodes
from evoslide.io.bag import Bag
from evoslide.io.slide_features import SlideFeatures
from evoslide.pooling.mean import MeanPooling
from evoslide.pooling.pooling import Pooling
from evoslide.pooling.registry import POOLINGS
from evoslide.reduction.code import Code
from evoslide.tasks.classification import Classification
from evoslide.tasks.predictions import Calibration, Predictions
from evoslide.tasks.registry import TASKS
from evoslide.tasks.task import Task
from evoslide.training.tile_codes import count_repeats, encode_network_input
from evoslide.utils.arrays import ArrayDict, Floats, flatten_arrays, select_prefix
from evoslide.utils.errors import EvoslideError


def get_head_input(code: Code, head_name: str, codes: Floats) -> Floats:
    """Return what a head on slide codes reads of `codes` (cases, code size): (cases, code.head_size)."""
    if HEADS[head_name].uses_search_space:
        codes = code.to_search_space(codes)
    return codes[:, : code.head_size]


@dataclass(frozen=True)
class Predictor:
    """Pooling, code, head and calibration, for one target of one organ."""

    task: Task
    method: str  # that fitted `code`
    pooling: Pooling
    code: Code
    head: Head
    calibration: Calibration = field(default_factory=Calibration)

    @property
    def reads_tiles(self) -> bool:
        """Whether the head takes tile codes in place of the slide code."""
        return self.head.spec.reads_tiles and bool(self.head.arrays)

    def predict(self, features: SlideFeatures, vectors: Floats | None = None) -> Floats:
        """Return the task's predictions for `features`: (slides, outputs).

        `vectors` may give the result of `pooling.pool(features)`, to save computing it again.
        """
        return self.task.compute_predictions(self.compute_outputs(features, vectors))

    def decide(self, predictions: Floats) -> NDArray[Any]:
        """Apply the decision rule to the result of `predict`: (slides,).

        The rule inverts the calibration, so a rare class can be chosen without being the most probable.
        """
        return self.task.compute_decisions(self.task.compute_decision_scores(predictions, self.calibration))

    def predict_for_scoring(self, features: SlideFeatures, vectors: Floats | None = None) -> Predictions:
        """Return the result of `predict`, with the scores that `decide` derives from it."""
        values = self.predict(features, vectors)
        return Predictions.from_values(values, self.task.compute_decision_scores(values, self.calibration))

    def compute_outputs(self, features: SlideFeatures, vectors: Floats | None = None) -> Floats:
        """Return the head's calibrated outputs, such as logits. The arguments are those of `predict`."""
        if not features.has_tiles:
            self.require_mean_input()
        if not self.reads_tiles:
            return self.compute_code_outputs(
                self.code.transform(self.pooling.pool(features) if vectors is None else vectors)
            )
        outputs = []
        for index in range(len(features)):
            with features.get_bag_file(index).open() as bag:
                outputs.append(self.compute_network_outputs(bag))
        return np.concatenate(outputs)

    def compute_code_outputs(self, codes: Floats) -> Floats:
        """Return the calibrated outputs (slides, outputs) for slide `codes` (slides, code size)."""
        return self.calibration.apply(self.head.compute_outputs(get_head_input(self.code, self.head.name, codes)))

    def compute_network_outputs(self, bag: Bag) -> Floats:
        """Return the calibrated outputs (1, outputs) for one slide's `bag`. Requires `reads_tiles`."""
        tiles = encode_network_input(self.pooling, self.code, bag, self.head.name)
        return self.calibration.apply(self.head.compute_outputs([tiles]))

    def require_mean_input(self) -> None:
        """Raise `EvoslideError` unless a slide's mean vector is enough for a prediction."""
        if self.reads_tiles:
            raise EvoslideError(
                f"The {self.head.name} head reads tiles. Give slides or bags, not slide vectors; "
                "in Python, use predict_bag."
            )
        self.pooling.require_mean_input()

    def compute_evidence(self, tiles: TileCodes, weights: Floats, output_index: int) -> Floats:
        """Return each tile's output `output_index` against the others, such as its log-odds: (tiles,).

        `weights` (tiles,) are those of the pooling.
        """
        calibration, trained = self.calibration, self.head.trained_outputs
        contrast = self.head.get_contrast(output_index)
        head_contrast = (
            contrast if calibration.matrix is None else calibration.matrix[np.ix_(trained, trained)] @ contrast
        )
        if self.head.spec.reads_tiles:  # an attribution has no constant term
            counts = count_repeats(self.pooling, weights)
            attributions = self.head.compute_contrast(tiles.repeat(counts), head_contrast) / calibration.temperature
            return np.add.reduceat(attributions, np.cumsum(counts) - counts) / float(counts.mean())
        inputs = get_head_input(self.code, self.head.name, tiles.codes)
        evidence = self.head.compute_contrast(inputs, head_contrast) / calibration.temperature
        return evidence if calibration.offsets is None else evidence + calibration.offsets[trained] @ contrast

    def to_json(self) -> dict[str, Any]:
        """Serialise the predictor's entry of the model header. Classification and mean pooling are implied."""
        stored = self.task.to_json() | {"method": self.method, "head": self.head.name}
        stored["temperature"] = self.calibration.temperature
        if self.task.kind != Classification.kind:
            stored["task"] = self.task.kind
        if self.pooling.name != MeanPooling.name:
            stored["pooling"] = self.pooling.name
        return stored

    def to_arrays(self) -> ArrayDict:
        arrays = flatten_arrays(pooling=self.pooling.to_arrays(), code=self.code.to_arrays(), head=self.head.arrays)
        if self.calibration.offsets is not None:
            arrays["offsets"] = self.calibration.offsets
        if self.calibration.matrix is not None:
            arrays["output_matrix"] = self.calibration.matrix
        return arrays | {"present": self.head.trained_outputs}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], arrays: ArrayDict) -> Predictor:
        """Invert `to_json` and `to_arrays`."""
        task = TASKS[stored.get("task", Classification.kind)].from_json(stored)
        return cls(
            task=task,
            method=stored["method"],
            pooling=POOLINGS[stored.get("pooling", MeanPooling.name)].from_arrays(select_prefix(arrays, "pooling")),
            code=Code.from_arrays(select_prefix(arrays, "code")),
            head=Head(stored["head"], arrays["present"], task.output_count, select_prefix(arrays, "head")),
            calibration=Calibration(stored["temperature"], arrays.get("offsets"), arrays.get("output_matrix")),
        )
