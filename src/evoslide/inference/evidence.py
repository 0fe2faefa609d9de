"""What a query's page shows: each tile's evidence and cluster, and images of tiles and of similar cases."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from evoslide.data.case_table import CaseTable
from evoslide.inference.answers import Answer
from evoslide.inference.session import InferenceSession
from evoslide.io.bag import Bag, BagImages, TileLayout
from evoslide.pooling.mean import MeanPooling
from evoslide.reduction.code import Code
from evoslide.retrieval.case_store import CaseImages
from evoslide.slides.tiling import encode_jpeg
from evoslide.tasks.positive_class import choose_explained_output
from evoslide.training.predictor import Predictor
from evoslide.training.tile_codes import encode_tiles
from evoslide.utils.arrays import Floats, Ints, compute_group_means
from evoslide.utils.neighbours import find_nearest

CLUSTER_COUNT = 4
MAX_CLUSTERED_TILES = 2000  # the others join the nearest cluster
EXTREME_TILE_COUNT = 6  # tiles with the highest evidence, and as many with the lowest, get an image
RANDOM_TILE_COUNT = 80  # further tiles that get an image
CROP_SIDE = 64


@dataclass(frozen=True)
class TileEvidence:
    """The finite tiles of one bag, sorted by y and then x."""

    codes: Floats  # (tiles, code size), in the search space
    values: Floats  # (tiles,): the evidence for the explained output
    weights: Floats  # (tiles,): the pooling's; under a linear head, `weights @ values` is the slide's own value
    coords: Floats | None  # (tiles, 2)
    layout: TileLayout | None


@dataclass(frozen=True)
class TileImages:
    bag_images: BagImages
    jpegs: dict[int, bytes]  # by index into the `TileEvidence`
    from_slide: bool  # `jpegs` were read from the slide, not cropped from the thumbnail
    detailed_jpegs: list[bytes]  # tiles at full detail, to pair with those of similar cases
    detailed_codes: Floats  # (detailed tiles, code size), in the search space


@dataclass(frozen=True)
class SimilarCase:
    thumbnail: bytes | None = None
    tile_pair: tuple[bytes, bytes] | None = None  # the query's and the case's most similar tiles


@dataclass(frozen=True)
class Explanation:
    output_name: str  # such as the class that the evidence is for
    tiles: TileEvidence | None = None  # None for a slide vector
    clusters: Ints | None = None  # (tiles,)
    images: TileImages | None = None  # None for a bag without pixels
    similar_cases: list[SimilarCase] = field(default_factory=list)  # one for each neighbour


def explain_answer(
    session: InferenceSession, case: CaseTable, answer: Answer, class_name: str | None, slide_path: Path | None
) -> Explanation:
    """Explain `answer`, which is for the one `case`.

    `class_name` overrides the class that the evidence is for. Tile images are read from `slide_path`, if given.
    """
    space = session.model.archive.spaces[answer.organ]
    predictor, output_index, explanation = None, 0, Explanation("")
    if answer.predicted is not None:
        predictor = session.model.get_predictor(answer.organ)
        output_index = choose_explained_output(predictor.task.output_names, answer.predicted, class_name)
        explanation = Explanation(predictor.task.output_names[output_index])
    if case.features.has_tiles:
        rng = np.random.default_rng(0)
        with case.features.get_bag_file(0).open() as bag:
            tiles = (
                compute_tile_evidence(predictor, bag, output_index)
                if predictor
                else _encode_unlabelled_tiles(space.code, bag)
            )
            shown_indices = _choose_shown_tiles(tiles.values, rng)
            images = _load_tile_images(session, space.code, bag, tiles, shown_indices, slide_path)
        explanation = replace(explanation, tiles=tiles, clusters=_cluster_tiles(tiles.codes, rng), images=images)
    store = space.cases
    rows = store.find_rows([neighbour.slide_id for neighbour in answer.neighbours])
    similar_cases = [_pair_tiles(explanation.images, store.read_images(row)) for row in rows.tolist()]
    return replace(explanation, similar_cases=similar_cases)


def compute_tile_evidence(predictor: Predictor, bag: Bag, output_index: int) -> TileEvidence:
    """Return each tile's code, pooling weight and evidence for the output at `output_index`."""
    tiles, tile_indices = encode_tiles(predictor.code, bag)
    weights = predictor.pooling.compute_weights(bag)[tile_indices]
    return TileEvidence(
        codes=predictor.code.to_search_space(tiles.codes),
        values=predictor.compute_evidence(tiles, weights, output_index),
        weights=weights,
        coords=tiles.coords,
        layout=bag.get_tile_layout(),
    )


def _encode_unlabelled_tiles(code: Code, bag: Bag) -> TileEvidence:
    """Return each tile's code with no evidence, for an organ without a predictor."""
    tiles, tile_indices = encode_tiles(code, bag)
    weights = MeanPooling().compute_weights(bag)[tile_indices]
    return TileEvidence(tiles.codes, np.zeros(len(weights)), weights, tiles.coords, bag.get_tile_layout())


def _choose_shown_tiles(values: Floats, rng: np.random.Generator) -> Ints:
    order = np.argsort(values)
    extremes = [*order[:EXTREME_TILE_COUNT], *order[-EXTREME_TILE_COUNT:]]
    return np.unique([*extremes, *rng.permutation(len(values))[:RANDOM_TILE_COUNT]])


def _cluster_tiles(codes: Floats, rng: np.random.Generator) -> Ints:
    from sklearn.cluster import AgglomerativeClustering

    if len(codes) <= CLUSTER_COUNT:
        return np.arange(len(codes))
    sampled = np.sort(rng.permutation(len(codes))[:MAX_CLUSTERED_TILES])
    sampled_clusters = AgglomerativeClustering(CLUSTER_COUNT).fit_predict(codes[sampled])
    clusters = find_nearest(codes, compute_group_means(codes[sampled], sampled_clusters), 1)[:, 0]
    clusters[sampled] = sampled_clusters
    return clusters


def _load_tile_images(
    session: InferenceSession,
    code: Code,
    bag: Bag,
    tiles: TileEvidence,
    shown_indices: Ints,
    slide_path: Path | None,
) -> TileImages | None:
    bag_images = bag.read_images()
    if bag_images is None or tiles.layout is None or tiles.coords is None:
        return None
    if slide_path:
        jpegs = session.read_tile_images(slide_path, tiles.coords[shown_indices], tiles.layout.side)
        detailed_jpegs, detailed_codes = jpegs, tiles.codes[shown_indices]
    else:
        jpegs = _crop_thumbnail(bag_images, tiles.coords[shown_indices], tiles.layout.side)
        detailed_jpegs = bag_images.tiles
        detailed_codes = code.to_search_space(code.transform(bag.read_rows(bag_images.rows)))
    jpeg_by_index = dict(zip(shown_indices.tolist(), jpegs, strict=True))
    return TileImages(bag_images, jpeg_by_index, slide_path is not None, detailed_jpegs, detailed_codes)


def _crop_thumbnail(bag_images: BagImages, coords: Floats, side: float) -> list[bytes]:
    """Cut the squares at `coords` (tiles, 2) with `side`, all in level-0 pixels, out of the bag's thumbnail."""
    thumbnail = Image.open(io.BytesIO(bag_images.thumbnail))
    scale = thumbnail.width / bag_images.extent[2]
    corners = (coords - bag_images.extent[:2]) * scale
    boxes = np.rint(np.hstack([corners, corners + max(1, side * scale)])).astype(int).tolist()
    return [encode_jpeg(thumbnail.crop(box).resize((CROP_SIDE, CROP_SIDE)), CROP_SIDE) for box in boxes]


def _pair_tiles(query_images: TileImages | None, case_images: CaseImages | None) -> SimilarCase:
    """Find the most similar pair among the tiles that the query and an archived case have images of."""
    if case_images is None:
        return SimilarCase()
    if query_images is None or not query_images.detailed_jpegs:
        return SimilarCase(case_images.thumbnail)
    distances = np.linalg.norm(query_images.detailed_codes[:, None] - case_images.tile_codes, axis=2)
    query_index, case_index = np.unravel_index(distances.argmin(), distances.shape)
    return SimilarCase(case_images.thumbnail, (query_images.detailed_jpegs[query_index], case_images.tiles[case_index]))
