"""Tiles as QuPath's GeoJSON objects. `coords` (tiles, 2) are top-left corners in level-0 pixels."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evoslide.io.bag import TileLayout
from evoslide.report.slide_maps import compute_tile_polygons, get_cluster_colours, get_evidence_colours
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.files import write_text


def write_evidence_geojson(
    path: Path, coords: Floats, layout: TileLayout, evidence: Floats, weights: Floats, output_name: str
) -> None:
    """Write each tile with its `evidence` (tiles,) for `output_name` and its pooling weight as measurements."""
    properties = [
        {"measurements": {f"Log-odds for {output_name}": round(value, 4), "Pooling weight": round(weight, 8)}}
        for value, weight in zip(evidence.tolist(), weights.tolist(), strict=True)
    ]
    _write_tiles(path, coords, layout, get_evidence_colours(evidence), properties)


def write_cluster_geojson(path: Path, coords: Floats, layout: TileLayout, clusters: Ints) -> None:
    """Write each tile with its index in `clusters` (tiles,), counted from 1, as a class and a measurement."""
    colours = get_cluster_colours(clusters)
    properties = [  # QuPath rejects a classification that has no colour
        {"classification": {"name": f"Cluster {number}", "color": colour}, "measurements": {"Cluster": number}}
        for number, colour in zip((clusters + 1).tolist(), _convert_to_rgb(colours), strict=True)
    ]
    _write_tiles(path, coords, layout, colours, properties)


def _convert_to_rgb(colours: Floats) -> list[list[int]]:
    """Convert RGBA fractions (tiles, 4) to RGB bytes."""
    return [*(255 * colours[:, :3]).astype(int).tolist()]


def _write_tiles(
    path: Path, coords: Floats, layout: TileLayout, colours: Floats, properties: Sequence[dict[str, Any]]
) -> None:
    """Write a tile object for each row. As in QuPath, the origin is the corner of the scanned area."""
    polygons = compute_tile_polygons(coords - layout.origin, layout.side).round(1).tolist()
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [polygon]},
            "properties": {"objectType": "tile", "color": colour} | tile_properties,
        }
        for polygon, colour, tile_properties in zip(polygons, _convert_to_rgb(colours), properties, strict=True)
    ]
    write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))
