"""Readers for the HDF5 feature files of TRIDENT, CLAM, STAMP and AtlasPatch."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import h5py

from evoslide.io import bag_format
from evoslide.io.bag import Bag, TileLayout
from evoslide.io.coordinate_files import get_tile_side, read_coords, read_separate_layout
from evoslide.io.encoder_names import CODE_HASH_SUFFIX, is_same_encoder
from evoslide.io.toolkit_directories import infer_spec_fields
from evoslide.utils.errors import EvoslideError, format_list

# The oldest STAMP files give coordinates in pixels of a resized image, in which a 256 um tile spans 224 px.
_LEGACY_STAMP_TILE_MICRONS = 256.0
_LEGACY_STAMP_TILE_PIXELS = 224


def read_hdf5_bag(file: h5py.File, path: Path, encoder: str | None) -> Bag:
    """Detect the dialect of `file`, opened from `path`, and read it. The bag is valid while `file` is open.

    `encoder` selects the features if the file has those of several.
    """
    if h5py.h5a.exists(file.id, bag_format.HEADER_ATTRIBUTE.encode()):
        return bag_format.read_bag(file, path)
    if file.id.links.exists(b"features"):
        return _read_trident_bag(file, path, encoder)
    for dataset_name in ("feats", "patch_embeddings"):
        if file.id.links.exists(dataset_name.encode()):
            return _read_stamp_bag(file, path, file[dataset_name])
    raise EvoslideError(
        f"{path} has no dataset named features, feats or patch_embeddings, only {format_list(file) or 'nothing'}. "
        "Give the directory that holds the extracted features."
    )


def _read_attribute(attributes: Mapping[str, Any], name: str, value_type: type) -> Any:
    """Return the attribute `name` converted to `value_type`, or None if it is missing or is the string "None"."""
    if name not in attributes:  # faster than h5py's `get` for a missing key
        return None
    value = attributes[name]
    if isinstance(value, bytes):
        value = value.decode()
    return None if str(value) == "None" else value_type(value)


def _read_trident_bag(file: h5py.File, path: Path, encoder: str | None) -> Bag:
    """Read TRIDENT's layout or one of its two variants.

    CLAM writes the same datasets without attributes. AtlasPatch makes `features` a group with one dataset per
    encoder, and puts the tiling attributes on the root.
    """
    features, tiling_attributes = file["features"], {}
    spec_fields: dict[str, Any] = {}
    if isinstance(features, h5py.Group):
        names = [name for name in features if encoder is None or is_same_encoder(name, encoder)]
        if len(names) != 1:
            raise EvoslideError(f"{path} holds the features of {format_list(features)}. Name one with --encoder.")
        spec_fields["encoder"], features, tiling_attributes = names[0], features[names[0]], file.attrs
    else:
        if h5py.h5a.get_num_attrs(features.id):
            # Slide-level and early files name their encoder only in the path that they were saved to.
            original_directory = PureWindowsPath(_read_attribute(features.attrs, "savetodir", str) or "")
            inferred_encoder = infer_spec_fields(original_directory).get("encoder")
            spec_fields["encoder"] = _read_attribute(features.attrs, "encoder", str) or inferred_encoder
        if file.id.links.exists(b"coords") and h5py.h5a.exists(file.id, b"patch_size", obj_name=b"coords"):
            tiling_attributes = file["coords"].attrs
    spec_fields["tile_px"] = _read_attribute(tiling_attributes, "patch_size", int)
    spec_fields["magnification"] = _read_attribute(tiling_attributes, "target_magnification", float)

    def read_layout() -> TileLayout | None:
        if "coords" not in file:
            return read_separate_layout(path)
        coords, side = read_coords(file["coords"]), get_tile_side({**file.attrs, **file["coords"].attrs})
        if not side and (separate_layout := read_separate_layout(path)):
            side = separate_layout.side
        return TileLayout(coords, side) if side else TileLayout.from_grid(coords)

    return Bag(path, features, spec_fields, read_layout)


def _read_stamp_bag(file: h5py.File, path: Path, features: Any) -> Bag:
    """Read any of STAMP's three layouts. None of them has coordinates in level-0 pixels."""
    attributes = file.attrs
    tile_microns = _read_attribute(attributes, "tile_size_um", float)
    if tile_microns is None and _read_attribute(attributes, "unit", str) == "um":
        tile_microns = _read_attribute(attributes, "tile_size", float)

    def read_layout() -> TileLayout | None:
        if "coords" not in file:
            return None
        coords = read_coords(file["coords"])
        if tile_microns:
            return TileLayout(coords, tile_microns, in_pixels=False, mpp=1.0)
        layout = TileLayout.from_grid(coords, in_pixels=False)
        if round(layout.side) != _LEGACY_STAMP_TILE_PIXELS:
            return layout
        micron_coords = coords * _LEGACY_STAMP_TILE_MICRONS / _LEGACY_STAMP_TILE_PIXELS
        return TileLayout(micron_coords, _LEGACY_STAMP_TILE_MICRONS, in_pixels=False, mpp=1.0)

    side_microns = tile_microns
    if not tile_microns and (legacy_layout := read_layout()) and legacy_layout.mpp:
        side_microns = legacy_layout.side
    encoder = _read_attribute(attributes, "encoder", str) or _read_attribute(attributes, "extractor", str)
    tile_pixels = _read_attribute(attributes, "tile_size_px", int)
    spec_fields = {
        "encoder": encoder and CODE_HASH_SUFFIX.sub("", encoder),
        "tile_px": tile_pixels,
        "mpp": side_microns and side_microns / (tile_pixels or _LEGACY_STAMP_TILE_PIXELS),
    }
    return Bag(path, features, spec_fields, read_layout)
