"""Polygon annotations in QuPath's GeoJSON, with coordinates in level-0 pixels."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from evoslide.slides.annotation_classes import ClassRole, infer_class_role
from evoslide.utils import limits
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.errors import EvoslideError, format_list, wrap_read_errors

type Polygon = list[Floats]  # rings of (points, 2): the exterior, then the holes
type Layer = tuple[Polygon, bool]  # a polygon, and whether it adds to or subtracts from the layers before it
type Feature = dict[str, Any]  # a GeoJSON feature, or a bare geometry

ANNOTATION_SUFFIXES = (".geojson", ".json")  # in order of preference
SAMPLES_PER_SIDE = 8  # points at which a tile's coverage is sampled
MASK_PIXELS_PER_SIDE = 16  # the resolution at which polygons are rasterised, per tile


@dataclass(frozen=True)
class Annotation:
    polygon: Polygon
    class_name: str  # empty if it has no class

    def compute_area(self) -> float:
        """Return the area within the exterior ring."""
        x, y = self.polygon[0].T
        return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def require_file_per_slide(source: Path, slide_count: int) -> None:
    """Refuse a `source` that is one file, if there are several slides: its coordinates belong to one of them."""
    if slide_count > 1 and source.is_file():
        raise EvoslideError(
            f"{source} holds the annotations of one slide, and there are {slide_count:,}. "
            "Give a directory with one <slide id>.geojson for each slide."
        )


def find_annotation_file(source: Path, slide_id: str) -> Path | None:
    """Return the annotation file of `slide_id`. `source` is that file, or a directory of such files.

    A file's name is the slide id, optionally followed by the slide file's suffix.
    """
    if not source.exists():
        raise EvoslideError(f"{source} was not found. Give a directory with one <slide id>.geojson for each slide.")
    if source.is_file():
        return source
    for suffix in ANNOTATION_SUFFIXES:
        if (path := source / f"{slide_id}{suffix}").is_file():
            return path
    filenames = _index_directory(source.absolute(), source.stat().st_mtime_ns).get(slide_id, [])
    filenames = [name for name in filenames if name.lower().endswith(ANNOTATION_SUFFIXES[0])] or filenames
    if len(filenames) > 1:
        raise EvoslideError(f"{source} has several files for {slide_id}: {format_list(filenames)}. Keep one of them.")
    return source / filenames[0] if filenames else None


@lru_cache(maxsize=4)
def _index_directory(directory: Path, modification_time: int) -> dict[str, list[str]]:
    """Map slide ids to the names of their annotation files. `modification_time` is part of the cache key."""
    from evoslide.slides.formats import list_slide_suffixes

    slide_suffixes = {".ome", *list_slide_suffixes()}
    index: dict[str, list[str]] = {}
    for path in sorted(directory.iterdir()):
        if path.suffix.lower() in ANNOTATION_SUFFIXES:
            name = Path(path.stem)
            index.setdefault(name.name, []).append(path.name)
            while name.suffix.lower() in slide_suffixes:
                name = Path(name.stem)
                index.setdefault(name.name, []).append(path.name)
    return index


def read_annotations(path: Path) -> list[Annotation]:
    """Read a file's polygons."""
    with wrap_read_errors(path, "Export it again from QuPath: File, Export objects as GeoJSON."):
        byte_count = path.stat().st_size
        limits.require_within(path, byte_count, limits.MAX_SHEET_BYTES, "bytes", "Export only the annotations.")
        document = json.loads(path.read_bytes())
        features = document if isinstance(document, list) else document.get("features", [document])
        return [
            Annotation(polygon, _get_class_name(feature))
            for feature in features
            for polygon in _list_polygons(feature.get("geometry", feature) or {})
        ]


def _get_class_name(feature: Feature) -> str:
    classification = (feature.get("properties") or {}).get("classification") or {}
    if isinstance(classification, str):
        return classification.strip()
    return str(classification.get("name") or ": ".join(classification.get("names", []))).strip()


def _list_polygons(geometry: dict[str, Any]) -> list[Polygon]:
    if not geometry.get("type", "").endswith("Polygon"):
        return []
    polygons = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    return [[np.array(ring, float)[:, :2] for ring in rings] for rings in polygons if rings]


def select_tumour_classes(path: Path, class_names: Collection[str], requested: Sequence[str] = ()) -> set[str]:
    """Return those of `class_names`, from the file `path`, that mark tumour. The empty name is no class.

    These are the `requested` ones, in any letter case. If none is requested, they are inferred from the names, and a
    name that leaves doubt raises `EvoslideError`.
    """
    roles = {name: infer_class_role(name) for name in class_names if name}
    if "" in class_names and set(roles.values()) <= {ClassRole.EXCLUDED, ClassRole.CONTAINER}:
        return {""}
    if requested:
        return {name for name in roles if name.casefold() in map(str.casefold, requested)}
    tumour_names = {name for name, role in roles.items() if role is ClassRole.TUMOUR}
    unclear_roles = [ClassRole.DOUBTFUL] if tumour_names else [ClassRole.DOUBTFUL, ClassRole.UNKNOWN]
    if unclear := sorted(name for name, role in roles.items() if role in unclear_roles):
        example = ",".join(sorted([*tumour_names, *unclear]))
        raise EvoslideError(
            f"{path} has the classes {format_list(sorted(roles), 20)}, and {format_list(unclear, 20)} may or may not "
            f"be tumour. List the classes that are, such as --tumour-classes {example!r}."
        )
    return tumour_names


def read_tumour_layers(path: Path, requested_classes: Sequence[str] = ()) -> list[Layer]:
    """Read the layers that draw a file's tumour. Where classes overlap the smaller polygon wins, or else Ignore*."""
    annotations = read_annotations(path)
    class_names = {annotation.class_name for annotation in annotations}
    tumour_names = select_tumour_classes(path, class_names, requested_classes)
    roles = {name: infer_class_role(name) if name else ClassRole.CONTAINER for name in class_names - tumour_names}

    def get_drawing_order(annotation: Annotation) -> tuple[bool, float, bool]:
        role = roles.get(annotation.class_name)
        return role is ClassRole.EXCLUDED, -annotation.compute_area(), role is not None

    return [
        (annotation.polygon, annotation.class_name in tumour_names)
        for annotation in sorted(annotations, key=get_drawing_order)
        if roles.get(annotation.class_name) is not ClassRole.CONTAINER
    ]


def rasterise_mask(
    path: Path, origin: Floats, pixel_size: float, shape: tuple[int, ...], ignores_classes: bool = False
) -> Mask:
    """Draw the area that the file `path` gives to `--mask`: its polygons, less those of a class such as Ignore*.

    A file with only such classes gives everything else. For the other parameters, see `rasterise_layers`.
    """
    annotations = read_annotations(path)
    names = set() if ignores_classes else {annotation.class_name for annotation in annotations}
    excluded_names = {name for name in names if infer_class_role(name) is ClassRole.EXCLUDED}
    included, excluded = (
        [(item.polygon, True) for item in annotations if (item.class_name in excluded_names) == is_excluded]
        for is_excluded in (False, True)
    )
    mask = ~rasterise_layers(excluded, origin, pixel_size, shape)
    return mask if excluded and not included else mask & rasterise_layers(included, origin, pixel_size, shape)


def rasterise_layers(layers: Iterable[Layer], origin: Floats, pixel_size: float, shape: tuple[int, ...]) -> Mask:
    """Draw `layers` in order on a mask of `shape[:2]`. `origin` and `pixel_size` are in level-0 pixels."""
    mask = np.zeros(shape[:2], bool)
    for polygon, is_added in layers:
        rings = [((ring - origin) / pixel_size).clip(-1e6, 1e6) for ring in polygon]
        left, top = np.floor(rings[0].min(axis=0)).astype(int).clip(0)
        right, bottom = np.ceil(rings[0].max(axis=0)).astype(int).clip(0)
        window = mask[top : bottom + 1, left : right + 1]
        if not window.size:
            continue
        image = Image.new("1", window.shape[::-1])  # a separate image, so that holes erase no other polygon
        for index, ring in enumerate(rings):
            ImageDraw.Draw(image).polygon((ring - (left, top)).ravel().tolist(), fill=int(index == 0))
        window[np.asarray(image)] = is_added
    return mask


def compute_mask_coverage(mask: Mask, corners: Floats, side: float) -> Floats:
    """Return the fraction of each square that is on `mask`. `corners` (squares, 2) and `side` are in its pixels."""
    steps = (np.arange(SAMPLES_PER_SIDE) + 0.5) * side / SAMPLES_PER_SIDE
    columns = (corners[:, :1] + steps).astype(int).clip(0, mask.shape[1] - 1)
    rows = (corners[:, 1:] + steps).astype(int).clip(0, mask.shape[0] - 1)
    return np.asarray(mask[rows[:, :, None], columns[:, None, :]].mean(axis=(1, 2)))


def compute_coverage(layers: Iterable[Layer], coords: Floats, side: float) -> Floats:
    """Return the fraction of each tile that `layers` cover. `coords` (tiles, 2) and `side` are in level-0 pixels."""
    origin, pixel_size = coords.min(axis=0), side / MASK_PIXELS_PER_SIDE
    width, height = np.ceil((np.ptp(coords, axis=0) + side) / pixel_size).astype(int)
    mask = rasterise_layers(layers, origin, pixel_size, (height, width))
    return compute_mask_coverage(mask, (coords - origin) / pixel_size, MASK_PIXELS_PER_SIDE)
