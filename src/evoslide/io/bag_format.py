"""evoslide's bag format: TRIDENT's HDF5 layout plus extraction settings, images and augmented views.

docs/formats.md specifies the datasets and the header.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from evoslide.io.bag import AugmentedViews, Bag, BagImages, TileLayout
from evoslide.io.feature_spec import LEGACY_TILING, FeatureSpec
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.errors import EvoslideError

VERSION = 2  # a bag with the legacy tiling has version 1, which release 0.1.0 reads correctly
HEADER_ATTRIBUTE = "evoslide"  # the root attribute that contains the JSON header

_CHUNK_VALUES = 2**16  # feature values per HDF5 chunk
_INK_FRACTION_THRESHOLD = 0.02  # a slide above this is flagged as having pen ink


@dataclass(frozen=True)
class TileRecords:
    """What a bag stores about each tile besides its features."""

    coords: Floats  # (tiles, 2): top-left corners in level-0 pixels
    is_blurred: Mask
    tissue_fractions: Floats
    weights: Floats | None  # see `Bag.read_tile_weights`


class BagWriter:
    """Writes a bag incrementally, so that memory use does not depend on the tile count.

    Args:
        file: An empty HDF5 file, open for writing.
        feature_count: The length of each tile's feature vector.
        expected_tile_count: An estimate, used only to limit the chunk size.

    Attributes:
        features: The HDF5 dataset (tiles, features) of the rows appended so far.
    """

    def __init__(self, file: h5py.File, feature_count: int, expected_tile_count: int) -> None:
        self._file = file
        chunk_row_count = max(1, min(expected_tile_count, _CHUNK_VALUES // feature_count))
        self.features = file.create_dataset(
            "features",
            (0, feature_count),
            np.float32,
            maxshape=(None, feature_count),
            chunks=(chunk_row_count, feature_count),
            fletcher32=True,
        )

    def append(self, features: Floats) -> None:
        """Append `features` (tiles, features) to the bag."""
        start = len(self.features)
        self.features.resize(start + len(features), axis=0)
        self.features[start:] = features

    def finish(
        self,
        spec: FeatureSpec,
        tiles: TileRecords,
        images: BagImages,
        views: AugmentedViews | None,
        slide_metadata: dict[str, Any],
    ) -> None:
        """Write everything except the features. Call this once, after the last `append`.

        Args:
            spec: The extraction settings, which must include `mpp`.
            tiles: One record for each row of the features.
            images: The thumbnail and representative tiles.
            views: The augmented views, if any.
            slide_metadata: The header's `slide` object, whose keys docs/formats.md lists.
        """
        assert spec.mpp
        file = self._file
        file["coords"] = np.rint(tiles.coords).astype(np.int64)
        file["blurred"] = tiles.is_blurred
        file["tissue_fraction"] = tiles.tissue_fractions.astype(np.float32)
        if tiles.weights is not None:
            file["weights"] = tiles.weights.astype(np.float32)
        trident_attributes = {
            "patch_size": spec.tile_px,
            "patch_size_level0": round(slide_metadata["side"]),
            "level0_magnification": 10 / slide_metadata["mpp"],
            "target_magnification": 10 / spec.mpp,
            "overlap": 0,
            "level0_width": slide_metadata["width"],
            "level0_height": slide_metadata["height"],
        }
        file["coords"].attrs.update(trident_attributes)
        self.features.attrs["encoder"] = spec.encoder
        for index, jpeg in enumerate([images.thumbnail, *images.tiles]):
            file[f"pictures/{index}"] = np.frombuffer(jpeg, np.uint8)
        file["pictures"].attrs.update({"extent": images.extent, "rows": images.rows})
        if views is not None:
            file["views"] = views.features
            file["view_rows"] = views.rows
        version = 1 if spec.tiling == LEGACY_TILING else VERSION
        header = {"version": version, "recipe": spec.to_json(), "slide": slide_metadata}
        file.attrs[HEADER_ATTRIBUTE] = json.dumps(header)


def read_header(file: h5py.File, path: Path) -> dict[str, Any]:
    """Parse the JSON header of `file`. Raise `EvoslideError`, naming `path`, if its version is unsupported."""
    header: dict[str, Any] = json.loads(file.attrs[HEADER_ATTRIBUTE])
    if header["version"] > VERSION:
        raise EvoslideError(f"{path} was written by a newer evoslide (bag format {header['version']}). Upgrade.")
    return header


def read_bag(file: h5py.File, path: Path) -> Bag:
    """Read `file`, opened from `path`, as a bag that `BagWriter` wrote. The bag is valid while `file` is open."""
    header = read_header(file, path)

    def read_layout() -> TileLayout:
        slide = header["slide"]
        coords = file["coords"][:].astype(np.float64)
        return TileLayout(coords, slide["side"], in_pixels=True, mpp=slide["mpp"], origin=tuple(slide["origin"]))

    def read_views() -> AugmentedViews | None:
        return AugmentedViews(file["views"][:], file["view_rows"][:]) if "views" in file else None

    def read_images() -> BagImages:
        group = file["pictures"]
        thumbnail, *tiles = (group[str(index)][:].tobytes() for index in range(len(group)))
        return BagImages(thumbnail, tuple(group.attrs["extent"].tolist()), tiles, group.attrs["rows"])

    return Bag(
        path,
        file["features"],
        header["recipe"],
        read_layout,
        read_views,
        read_images,
        has_ink=header["slide"]["ink"] > _INK_FRACTION_THRESHOLD,
        tile_weights=file.get("weights"),
    )
