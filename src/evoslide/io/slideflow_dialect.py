"""Slideflow's bags: tensors beside a bags_config.json, each with an index file of its tiles' centres."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoslide.io.bag import Bag, TileLayout
from evoslide.io.coordinate_files import read_coords

CONFIG_FILENAME = "bags_config.json"


def read_bag(path: Path, features: NDArray[Any], config: dict[str, Any]) -> Bag:
    """Combine the `features` that were loaded from `path` with their directory's `config`."""
    tile_px, tile_um = config.get("tile_px"), config.get("tile_um")
    spec_fields = {"encoder": _get_encoder_name(config.get("extractor")), "tile_px": tile_px}
    if isinstance(tile_um, str):  # such as "20x"
        spec_fields["magnification"] = float(tile_um.casefold().removesuffix("x"))
    elif tile_um and tile_px:
        spec_fields["mpp"] = tile_um / tile_px

    def read_layout() -> TileLayout | None:
        if (index_path := path.with_suffix(".index.npz")).is_file():
            with np.load(index_path) as arrays:
                centres = read_coords(arrays["arr_0"])
        elif (index_path := path.with_suffix(".index.npy")).is_file():
            centres = read_coords(np.load(index_path))
        else:
            return None
        side = TileLayout.from_grid(centres).side
        return TileLayout(centres - side / 2, side)

    return Bag(path, features, spec_fields, read_layout)


def _get_encoder_name(extractor: Any) -> str | None:
    """Return `Virchow` for the class `...virchow.VirchowFeatures`, or the architecture of a generic extractor."""
    if not isinstance(extractor, dict):
        return None
    class_name = str(extractor.get("class", "")).rpartition(".")[2]
    return (extractor.get("kwargs") or {}).get("model_name") or class_name.removesuffix("Features")
