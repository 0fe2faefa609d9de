"""Fitting a predictor's head."""

from collections.abc import Callable

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.heads.head import HEADS, Head
from evoslide.heads.inputs import HeadConfig, HeadTrainingData, TileCodes
from evoslide.io.slide_features import SlideFeatures
from evoslide.pooling.pooling import Pooling
from evoslide.reduction.code import Code
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.predictor import get_head_input
from evoslide.training.tile_codes import encode_network_input
from evoslide.utils.arrays import Floats

MAX_CACHED_TILE_BYTES = 2**29


def fit_slide_head(cases: LabelledCaseTable, vectors: Floats, code: Code, config: HeadConfig, seed: int) -> Head:
    """Fit a head on slide codes to the training rows of `cases`, whose pooled `vectors` are (cases, features)."""
    inputs = get_head_input(code, config.name, code.transform(vectors)[cases.train_mask])
    return Head.fit(HeadTrainingData(inputs, cases.targets[cases.train_mask], cases.task, seed, config))


def fit_head(
    cases: LabelledCaseTable, pooling: Pooling, code: Code, config: TrainingConfig, seed: int, context: ExecutionContext
) -> Head:
    """Fit the head of `config`. One that reads tiles stops early on the validation rows of `cases`."""
    if not HEADS[config.head.name].reads_tiles:
        return fit_slide_head(cases, pooling.pool_for_head(cases.features), code, config.head, seed)
    data = HeadTrainingData(
        codes=np.empty(0),
        targets=cases.targets,
        task=cases.task,
        seed=seed,
        config=config.head,
        read_tiles=_create_tile_reader(cases.features, pooling, code, config),
        validation_mask=~cases.train_mask,
        device=context.device,
        on_progress=context.on_progress,
    )
    return Head.fit(data)


def _create_tile_reader(
    features: SlideFeatures, pooling: Pooling, code: Code, config: TrainingConfig
) -> Callable[[int], TileCodes]:
    """Return a function from a slide's index to its tile codes, which caches up to `MAX_CACHED_TILE_BYTES`."""
    cache: dict[int, TileCodes] = {}
    free_bytes = MAX_CACHED_TILE_BYTES

    def read_tiles(index: int) -> TileCodes:
        nonlocal free_bytes
        if index in cache:
            return cache[index]
        with features.get_bag_file(index).open() as bag:
            tiles = encode_network_input(pooling, code, bag, config.head.name, config.augment)
        free_bytes -= tiles.codes.nbytes
        if free_bytes > 0:
            cache[index] = tiles
        return tiles

    return read_tiles
