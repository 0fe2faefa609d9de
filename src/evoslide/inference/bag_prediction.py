"""The prediction for one bag of tiles that a Python program holds or names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evoslide.data.ids import FEATURE_SUFFIXES
from evoslide.io.bag import Bag, TileLayout
from evoslide.io.bag_file import BagFile
from evoslide.tasks.positive_class import choose_explained_output
from evoslide.training.predictor import Predictor
from evoslide.training.tile_codes import encode_tiles
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError

ARRAY_NAME = Path("features")  # stands for the path in messages about an array


@dataclass(frozen=True)
class BagPrediction:
    """The result of `Model.predict_bag`. Its arrays have one value for each row of the bag, in the bag's order.

    Attributes
    ----------
    predicted : str
        The predicted class.
    probabilities : dict of str to float
        By class.
    explained : str
        The class that `tile_evidence` is for: the positive of two classes, or else `predicted`.
    tile_evidence : ndarray of shape (tiles,)
        Each tile's log-odds for `explained`, or 0 for a tile with NaN or infinite features.
    tile_weights : ndarray of shape (tiles,)
        The pooling's weights, which sum to 1. Under the logistic head, `tile_weights @ tile_evidence` is the slide's
        log-odds.
    code : ndarray of shape (code size,)
        The slide code: the mean of the tiles' codes under `tile_weights`.
    """

    predicted: str
    probabilities: dict[str, float]
    explained: str
    tile_evidence: Floats = field(repr=False)
    tile_weights: Floats = field(repr=False)
    code: Floats = field(repr=False)


@contextmanager
def open_bag(features: ArrayLike | str | Path, coords: ArrayLike | None, encoder: str | None) -> Iterator[Bag]:
    """Yield the file or array `features` as a bag. `encoder` chooses among a store's features."""
    if isinstance(features, str | Path):
        if Path(features).suffix.lower() not in FEATURE_SUFFIXES:
            raise EvoslideError(
                f"{features} is not a feature file ({', '.join(FEATURE_SUFFIXES)}). For slides, use query."
            )
        with BagFile(Path(features), encoder).open() as bag:
            yield bag
        return
    bag = Bag(ARRAY_NAME, _convert_to_array(features, "features"))
    if coords is not None:
        layout = _convert_to_array(coords, "coords")
        if layout.shape != (bag.tile_count, 2):
            raise EvoslideError(f"coords must have the shape ({bag.tile_count}, 2); got {layout.shape}.")
        bag.layout = lambda: TileLayout.from_grid(layout)
    yield bag


def _convert_to_array(values: Any, name: str) -> Floats:
    """Convert the argument `name` to float32. A torch tensor may have any floating-point type, device or gradient."""
    try:
        return np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values, np.float32)
    except (ValueError, TypeError) as error:
        raise EvoslideError(f"{name} must be a rectangular array of numbers ({error}).") from error


def predict_bag(predictor: Predictor, bag: Bag, explain: str | None) -> BagPrediction:
    """Predict `bag`, and attribute the output `explain`, or the default one, to its tiles."""
    if len(bag.features.shape) == 1:
        predictor.require_mean_input()
    tile_weights, tile_evidence = predictor.pooling.compute_weights(bag), np.zeros(bag.tile_count)
    tiles, rows = encode_tiles(predictor.code, bag)
    code = (tile_weights[rows] @ tiles.codes).astype(np.float32)
    outputs = (
        predictor.compute_network_outputs(bag) if predictor.reads_tiles else predictor.compute_code_outputs(code[None])
    )
    task, predictions = predictor.task, predictor.task.compute_predictions(outputs)
    [predicted] = task.decode_decisions(predictor.decide(predictions)).tolist()
    output_index = choose_explained_output(task.output_names, predicted, explain)
    tile_evidence[rows] = predictor.compute_evidence(tiles, tile_weights[rows], output_index)
    probabilities = dict(zip(task.output_names, predictions[0].tolist(), strict=True))
    return BagPrediction(predicted, probabilities, task.output_names[output_index], tile_evidence, tile_weights, code)
