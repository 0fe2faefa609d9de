"""Readers for LazySlide's SpatialData stores (.zarr) and AnnData exports (.h5ad)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from evoslide.io.bag import Bag, TileLayout
from evoslide.io.coordinate_files import read_coords
from evoslide.io.encoder_names import is_same_encoder
from evoslide.utils import extras
from evoslide.utils.arrays import Floats
from evoslide.utils.errors import EvoslideError, format_list

_DEFAULT_REGION = "tiles"
_WKB_HEADER_BYTES = 13  # the offset of the vertices in a well-known binary polygon with one ring


def read_zarr_bag(path: Path, encoder: str | None) -> Bag:
    """Read the SpatialData store at `path`. `encoder` selects a feature table, by its encoder or its full name."""
    root = extras.import_optional("zarr").open_group(path, mode="r")
    table = _select_feature_table(root, path, encoder)
    region = _get_region(table)

    def read_layout() -> TileLayout | None:
        from pyarrow import parquet

        shapes_path = path / "shapes" / region / "shapes.parquet"
        if not shapes_path.exists():
            return None
        shapes = parquet.read_table(shapes_path).to_pydict()
        polygons = shapes["geometry"]
        if "tile_id" in shapes and "obs/tile_id" in table:  # otherwise LazySlide matches them by position
            polygons_by_id = dict(zip(shapes["tile_id"], polygons, strict=True))
            polygons = [polygons_by_id[tile_id] for tile_id in table["obs/tile_id"][:].tolist()]
        flat_vertices = [np.frombuffer(polygon, "<f8", offset=_WKB_HEADER_BYTES) for polygon in polygons]
        vertices = np.stack(flat_vertices).reshape(len(polygons), -1, 2)
        side = float(np.ptp(vertices[0, :, 0]))
        return _create_layout(vertices.min(axis=1), side, root.attrs.get("slide_properties") or {})

    tile_spec = root.attrs.get("tile_spec", {}).get(region, {})
    spec_fields = {"encoder": _get_encoder_name(table)} | _parse_tile_spec(tile_spec)
    features = table["X"]
    return Bag(path, features, spec_fields, read_layout, chunk_row_count=features.chunks[0])


def read_anndata_bag(file: h5py.File, path: Path) -> Bag:
    """Read the AnnData `file`, opened from `path`. The bag is valid while `file` is open."""
    if not _has_features(file):
        raise EvoslideError(f"{path} has no dense matrix X. Export the table of features that LazySlide extracted.")
    tile_spec = _read_mapping(file, "uns/tile_spec")

    def read_layout() -> TileLayout | None:
        if "obsm/spatial" not in file or not tile_spec:
            return None
        side = float(int(tile_spec["width"] * (_parse_positive(tile_spec.get("base_downsample")) or 1)))
        return _create_layout(read_coords(file["obsm/spatial"]), side, _read_mapping(file, "uns/slide_properties"))

    return Bag(path, file["X"], _parse_tile_spec(tile_spec), read_layout)


def _read_mapping(file: h5py.File, name: str) -> dict[str, Any]:
    """Read the dictionary that AnnData stored as the group `name`. It stores None as a dataset without a shape."""
    group = file.get(name)
    members = group.items() if isinstance(group, h5py.Group) else ()
    return {key: member[()] for key, member in members if getattr(member, "shape", None) is not None}


def _has_features(table: Any) -> bool:
    shape: tuple[int, ...] = getattr(table.get("X"), "shape", None) or ()
    return len(shape) == 2 and shape[1] > 0


def _get_region(table: Any) -> str:
    """Return the name of the shapes that the rows of `table` describe."""
    return str(np.ravel(table.attrs.get("region") or _DEFAULT_REGION)[0])


def _get_encoder_name(table: Any) -> str:
    return str(table.basename).removesuffix(f"_{_get_region(table)}")


def _select_feature_table(root: Any, path: Path, encoder: str | None) -> Any:
    """Return the Zarr group of the feature table for `encoder`, or of the store's only one.

    Feature tables are named `<encoder>_<region>` by default. Others hold tile graphs and results of later analyses.
    """
    groups = root["tables"].groups() if "tables" in root else ()
    tables = {name: table for name, table in groups if _has_features(table) and not name.endswith("_graph")}
    if not tables:
        raise EvoslideError(f"{path} has no table of features. Run LazySlide's feature extraction, and write it.")
    if encoder in tables:
        return tables[encoder]
    if encoder is None:
        names = [name for name, table in tables.items() if _get_encoder_name(table) != name] or list(tables)
    else:
        names = [name for name, table in tables.items() if is_same_encoder(_get_encoder_name(table), encoder)]
    if not names:
        raise EvoslideError(
            f"{path} has no features of {encoder}, only {format_list(sorted(tables))}. "
            "Extract them, or name one of those with --encoder."
        )
    if len(names) > 1:
        listing = format_list(sorted(names))
        raise EvoslideError(f"{path} holds several feature tables: {listing}. Name one with --encoder.")
    return tables[names[0]]


def _create_layout(coords: Floats, side: float, slide_properties: Mapping[str, Any]) -> TileLayout:
    bounds = slide_properties.get("bounds")  # x, y, width and height of the scanned area
    origin = (0, 0) if bounds is None else (float(bounds[0]), float(bounds[1]))
    return TileLayout(coords, side, in_pixels=True, mpp=_parse_positive(slide_properties.get("mpp")), origin=origin)


def _parse_tile_spec(tile_spec: Mapping[str, Any]) -> dict[str, Any]:
    """Convert LazySlide's `tile_spec` to the keys of `FeatureSpec.to_json`."""
    if not tile_spec:
        return {}
    return {"tile_px": int(tile_spec["width"]), "mpp": _parse_positive(tile_spec.get("mpp"))}


def _parse_positive(value: object) -> float | None:
    """Return `value` if it is a positive number. An unknown one may be stored as None, NaN, 0 or text."""
    return float(value) if isinstance(value, int | float | np.integer | np.floating) and value > 0 else None
