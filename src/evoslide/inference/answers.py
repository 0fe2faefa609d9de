"""A model's prediction and nearest cases for each query."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evoslide.data.case_table import CaseTable
from evoslide.inference.model import Model
from evoslide.pooling.mean import MeanPooling
from evoslide.retrieval.search_space import Neighbour, SearchOptions, SearchSpace, TileMatch
from evoslide.tasks.task import LABEL_TARGET
from evoslide.training.tile_codes import encode_tiles
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError

type Region = tuple[float, float, float, float]  # x, y, width and height in level-0 pixels


@dataclass(frozen=True)
class Answer:
    """The result of `query` for one slide."""

    slide_id: str
    organ: str
    predicted: str | None  # None, with no probabilities, for an organ that had no labels
    probabilities: dict[str, float]  # by class
    unfamiliar: bool  # out of distribution
    neighbours: list[Neighbour]  # nearest first
    copy_of: str | None = None  # the archive's id of the same slide
    tiles: list[TileMatch] | None = None  # from a region search

    def to_json(self) -> dict[str, Any]:
        """Serialise the answer as `query --json` prints it."""
        stored = {
            "slide_id": self.slide_id,
            "organ": self.organ,
            "predicted": self.predicted,
            "probabilities": self.probabilities,
            "unfamiliar": self.unfamiliar,
            "neighbours": [neighbour.to_json() for neighbour in self.neighbours],
            "copy_of": self.copy_of,
        }
        return stored | {"tiles": self.tiles} if self.tiles else stored


def answer_queries(
    model: Model, organ: str, cases: CaseTable, options: SearchOptions, region: Region | None = None
) -> list[Answer]:
    """Predict and search for each of `cases`, which are of `organ`. With `region`, also search for its tiles."""
    space = model.archive.spaces[organ]
    decisions, probabilities = _predict_cases(model, organ, cases)
    is_unfamiliar = model.detectors[organ].detect(cases.features.means).tolist()
    search_results = space.search_cases(cases, options)
    answers = []
    for index, slide_id in enumerate(cases.slide_ids.tolist()):
        tile_matches = None
        if region:
            case = cases.get_case(index)
            tile_matches = space.search_tiles(case, _encode_region(space, case, region), options)
        answer = Answer(
            slide_id=slide_id,
            organ=organ,
            predicted=decisions[index],
            probabilities=probabilities[index],
            unfamiliar=is_unfamiliar[index],
            neighbours=search_results[index].neighbours,
            copy_of=search_results[index].duplicate_of,
            tiles=tile_matches,
        )
        answers.append(answer)
    return answers


def _predict_cases(model: Model, organ: str, cases: CaseTable) -> tuple[list[str | None], list[dict[str, float]]]:
    """Return each case's class, and its probabilities by class."""
    predictor = model.predictors.get((organ, LABEL_TARGET))
    if predictor is None:
        return [None] * len(cases), [{} for _ in range(len(cases))]
    task, predictions = predictor.task, predictor.predict(cases.features)
    probabilities = [dict(zip(task.output_names, row, strict=True)) for row in predictions.tolist()]
    return task.decode_decisions(predictor.decide(predictions)).tolist(), probabilities


def _encode_region(space: SearchSpace, case: CaseTable, region: Region) -> Floats:
    """Return the mean code of the tiles of the one `case`, weighted by their tissue inside `region`."""
    slide_id, layout = case.slide_ids[0], None
    if case.features.has_tiles:
        with case.features.get_bag_file(0).open() as bag:
            tiles, tile_indices = encode_tiles(space.code, bag)
            masses = MeanPooling().compute_weights(bag)[tile_indices]
            layout = bag.get_tile_layout()
    if layout is None or not layout.in_pixels or tiles.coords is None:
        raise EvoslideError(f"{slide_id} has no tile coordinates in pixels, which --region needs. Give the slide.")
    start = np.array(region[:2])
    end = start + region[2:]
    overlap_sizes = np.minimum(tiles.coords + layout.side, end) - np.maximum(tiles.coords, start)
    areas = overlap_sizes.clip(0).prod(axis=1) * masses
    if not areas.any():
        raise EvoslideError(f"--region touches no tile of {slide_id}. Give x, y, width and height in level-0 pixels.")
    return np.asarray(areas @ tiles.codes / areas.sum())
