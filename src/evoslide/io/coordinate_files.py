"""Tile coordinates as CLAM, TRIDENT and torchmil store them: beside the features, or in a file of their own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from evoslide.io.bag import TileLayout
from evoslide.utils.arrays import Floats

MIN_PIXEL_STRIDE = 8  # coordinates with a smaller stride are grid indices


def read_coords(dataset: Any) -> Floats:
    """Read x and y (tiles, 2) from `dataset` of shape (tiles, columns), (1, tiles, columns) or (columns,)."""
    coords = np.asarray(dataset[()], np.float64)
    return coords.reshape(-1, max(2, coords.shape[-1]))[:, :2]


def get_tile_side(attributes: Mapping[str, Any]) -> float | None:
    """Return the level-0 side of tiles, if the `attributes` of TRIDENT's or CLAM's coordinates state it."""
    if str(attributes.get("patch_size_level0")) != "None":
        return float(attributes["patch_size_level0"])
    if "downsample" in attributes and "patch_size" in attributes:
        return float(attributes["patch_size"] * int(np.ravel(attributes["downsample"])[0]))
    return None


def read_separate_layout(feature_path: Path) -> TileLayout | None:
    """Read the layout from the file of coordinates that belongs to `feature_path`, if there is one."""
    directory, stem = feature_path.absolute().parent, feature_path.stem
    torchmil_root = directory.parent.parent if directory.parent.name == "features" else directory.parent
    candidates = [
        directory.parent / "patches" / f"{stem}_patches.h5",
        directory.parent / "patches" / f"{stem}.h5",
        torchmil_root / "coords" / f"{stem}.h5",
        torchmil_root / "coords" / f"{stem}.npy",
    ]
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return None
    if path.suffix == ".npy":
        coords, side = read_coords(np.load(path)), None
    else:
        with h5py.File(path, "r", locking=False) as file:
            if "coords" not in file:
                return None
            coords, side = read_coords(file["coords"]), get_tile_side(file["coords"].attrs)
    side = side or TileLayout.from_grid(coords).side
    return TileLayout(coords, side, in_pixels=side >= MIN_PIXEL_STRIDE)
