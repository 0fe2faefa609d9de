"""slide2vec's arrays: each has a .meta.json beside it, and its coordinates are in the run's `tiles` directory."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.io.bag import Bag, TileLayout
from evoslide.io.toolkit_directories import read_sidecar

LEVELS_BY_DIRECTORY = {
    "tile_embeddings": "tile",
    "hierarchical_embeddings": "tile",
    "slide_embeddings": "slide",
    "patient_embeddings": "patient",
}


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return slide2vec's description of the array file `path`, or None if it has none."""
    metadata = read_sidecar(path.with_suffix(".meta.json"))
    return metadata if str(metadata.get("artifact_type")).endswith("_embeddings") else None


def get_encoder_name(metadata: dict[str, Any]) -> str | None:
    """Return the encoder that `metadata` names. A slide encoder's saved tile features are its tile encoder's."""
    identity = metadata.get("compatibility") or {}
    is_tile_level = LEVELS_BY_DIRECTORY.get(metadata["artifact_type"]) == "tile"
    return (is_tile_level and identity.get("tile_encoder")) or metadata.get("encoder_name")


def read_bag(path: Path, features: NDArray[Any], metadata: dict[str, Any]) -> Bag:
    """Combine the `features` that were loaded from `path` with their `metadata`."""
    coordinates_path = _find_coordinates(path.absolute())
    tiling_metadata = read_sidecar(coordinates_path.with_suffix(".meta.json"))
    tiling = tiling_metadata.get("tiling", {}) | {key: value for key, value in metadata.items() if value}
    spec_fields = {
        "encoder": get_encoder_name(metadata),
        "mpp": tiling.get("requested_spacing_um"),
        "tile_px": tiling.get("requested_tile_size_px"),
    }
    if metadata["artifact_type"] == "hierarchical_embeddings":  # its coordinates are those of regions
        return Bag(path, features.reshape(-1, features.shape[-1]), spec_fields)

    def read_layout() -> TileLayout | None:
        if not coordinates_path.is_file():
            return None
        with np.load(coordinates_path) as arrays:
            coords = np.column_stack([arrays["x"], arrays["y"]]).astype(np.float64)
        side = tiling.get("tile_size_lv0") or TileLayout.from_grid(coords).side
        return TileLayout(coords, float(side), mpp=tiling_metadata.get("slide", {}).get("base_spacing_um"))

    return Bag(path, features, spec_fields, read_layout)


def _find_coordinates(path: Path) -> Path:
    """Return the expected path of the coordinates. The one in the metadata is wrong once a run has been moved."""
    directory = path.parent
    if directory.parent.name in LEVELS_BY_DIRECTORY:  # one subdirectory for each annotated class
        tiles_directory = directory.parents[1] / "tiles" / directory.name
    else:
        tiles_directory = directory.parent / "tiles"
    return tiles_directory / f"{path.stem}.coordinates.npz"
