"""The page that `query` writes for one slide."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from evoslide.inference.answers import Answer
from evoslide.inference.evidence import EXTREME_TILE_COUNT, Explanation
from evoslide.pooling.mean import MeanPooling
from evoslide.report import geojson, slide_maps
from evoslide.report.document import REPORT_FILENAME
from evoslide.report.embeddings import compute_tsne
from evoslide.report.pages import is_free, write_page
from evoslide.training.predictor import Predictor
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.errors import EvoslideError
from evoslide.utils.files import sanitize_filename

type TileJpegs = Mapping[int, bytes]  # by tile index
type ScoredTiles = list[tuple[bytes, float]]  # JPEG images with their evidence

MAX_EMBEDDED_TILES = 400  # in addition to those that have an image


@dataclass
class TileFigures:
    """The JPEG images of a slide's tiles. One that the input does not allow is None or empty."""

    embedding: bytes | None = None
    cluster_map: bytes | None = None
    heat_map: bytes | None = None
    weight_map: bytes | None = None  # only under a learned pooling
    supporting_tiles: ScoredTiles = field(default_factory=list)
    opposing_tiles: ScoredTiles = field(default_factory=list)


def require_page_writable(output_directory: Path, slide_id: str) -> Path:
    """Return the path of the page of `slide_id`. Refuse if it, or its GeoJSON files, would replace a user's file."""
    stem = sanitize_filename(slide_id)
    path = output_directory / f"{stem}.html"
    if not is_free(path) or (path.name == REPORT_FILENAME and path.exists()):
        raise EvoslideError(f"{path} exists and is not a query page. Give -o another directory.")
    for geojson_path in (output_directory / f"{stem}.{kind}.geojson" for kind in ("evidence", "clusters")):
        if geojson_path.exists() and not path.exists():
            raise EvoslideError(f"{geojson_path} exists and belongs to no query page. Give -o another directory.")
    return path


def write_query_page(
    output_directory: Path, answer: Answer, predictor: Predictor | None, explanation: Explanation
) -> Path:
    """Write the page of `answer`, and GeoJSON files if its tiles have pixel coordinates. Return the page's path.

    `predictor` is None for an organ that had no labels.
    """
    path = require_page_writable(output_directory, answer.slide_id)
    has_evidence = len(answer.probabilities) > 1
    has_learned_weights = predictor is not None and predictor.pooling.name != MeanPooling.name
    _write_geojson_files(output_directory, path.stem, explanation)
    write_page(
        path,
        "query",
        title=answer.slide_id,
        answer=answer,
        predictor=predictor,
        output_name=explanation.output_name,
        similar_cases=explanation.similar_cases,
        thumbnail=explanation.images.bag_images.thumbnail if explanation.images else None,
        figures=_render_tile_figures(explanation, has_evidence, has_learned_weights),
        limitations=list(_describe_limitations(explanation)),
        evidence_note=_describe_evidence(predictor) if predictor else "",
    )
    return path


def _write_geojson_files(output_directory: Path, stem: str, explanation: Explanation) -> None:
    tiles, clusters = explanation.tiles, explanation.clusters
    if tiles is None or clusters is None or tiles.coords is None or tiles.layout is None or not tiles.layout.in_pixels:
        return
    evidence_path = output_directory / f"{stem}.evidence.geojson"
    if explanation.output_name:
        geojson.write_evidence_geojson(
            evidence_path, tiles.coords, tiles.layout, tiles.values, tiles.weights, explanation.output_name
        )
    geojson.write_cluster_geojson(output_directory / f"{stem}.clusters.geojson", tiles.coords, tiles.layout, clusters)


def _render_tile_figures(explanation: Explanation, has_evidence: bool, has_learned_weights: bool) -> TileFigures:
    """Render the figures that the input allows. `has_evidence` is false for a model with a single class."""
    tiles, clusters, figures = explanation.tiles, explanation.clusters, TileFigures()
    if tiles is None or clusters is None:
        return figures
    jpegs = explanation.images.jpegs if explanation.images else {}
    figures.embedding = _render_embedding(tiles.codes, clusters, jpegs)
    if tiles.coords is None or tiles.layout is None:
        return figures
    images = explanation.images.bag_images if explanation.images else None
    figures.cluster_map = slide_maps.render_cluster_map(tiles.coords, tiles.layout, images, clusters)
    if has_evidence:
        output_name = explanation.output_name
        figures.heat_map = slide_maps.render_heat_map(tiles.coords, tiles.layout, images, tiles.values, output_name)
        figures.supporting_tiles, figures.opposing_tiles = _find_extreme_tiles(tiles.values, jpegs)
    if has_learned_weights:
        figures.weight_map = slide_maps.render_weight_map(tiles.coords, tiles.layout, images, tiles.weights)
    return figures


def _render_embedding(codes: Floats, clusters: Ints, jpegs: TileJpegs) -> bytes:
    """Render t-SNE of the `codes` (tiles, code size) of every tile in `jpegs` and a sample of the others."""
    other_indices = np.setdiff1d(np.arange(len(codes)), list(jpegs))
    indices = [*jpegs, *np.random.default_rng(0).permutation(other_indices)[:MAX_EMBEDDED_TILES].tolist()]
    points = compute_tsne(codes[indices])
    return slide_maps.render_tile_embedding(points, clusters[indices], [jpegs.get(index) for index in indices])


def _find_extreme_tiles(evidence: Floats, jpegs: TileJpegs) -> tuple[ScoredTiles, ScoredTiles]:
    """Return the tiles with the most positive and with the most negative `evidence` (tiles,), strongest first."""
    ascending = np.argsort(evidence).tolist()
    highest, lowest = ascending[::-1][:EXTREME_TILE_COUNT], ascending[:EXTREME_TILE_COUNT]
    supporting = [(jpegs[index], evidence[index]) for index in highest if index in jpegs and evidence[index] > 0]
    opposing = [(jpegs[index], evidence[index]) for index in lowest if index in jpegs and evidence[index] < 0]
    return supporting, opposing


def _describe_limitations(explanation: Explanation) -> Iterator[str]:
    """Yield a sentence for each part of the page that the input cannot provide."""
    tiles, similar_cases = explanation.tiles, explanation.similar_cases
    if tiles is None:
        yield "There are no tiles, only a slide vector, so there is no image, heat map or cluster map."
    elif tiles.layout is None:
        yield "This file has no tile coordinates and no pixels, so there is no image, heat map or cluster map."
    elif explanation.images is None:
        yield "This file has no pixels, so the maps show only the tiles' positions, and there are no tile images."
        if not tiles.layout.in_pixels:
            yield "Its coordinates are not in pixels, so there is no GeoJSON."
    elif not explanation.images.from_slide:
        yield "Tile images are cropped from the bag's thumbnail. Query the slide itself for full resolution."
    if similar_cases and not any(case.thumbnail for case in similar_cases):
        yield "The archive has no images of these cases: they were given as features."


def _describe_evidence(predictor: Predictor) -> str:
    """Return how the tiles' values relate to the slide's prediction under the head of `predictor`."""
    if predictor.head.name == "logistic":
        return "The weighted mean of the tiles' values is exactly the slide's."
    if predictor.head.spec.reads_tiles:
        return "Values are gradient times input, an approximate attribution of the network's output."
    return "Each value is the head's output for that tile alone; they need not average to the slide's."
