"""The training tiles of a stand-alone tumour classifier: from annotated slides, or from directories of images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from evoslide import progress
from evoslide.data.case_table import CaseTable
from evoslide.data.ids import IMAGE_SUFFIXES
from evoslide.extraction.engine import ExtractionEngine
from evoslide.extraction.extractor import BagExtractor
from evoslide.io.feature_spec import FeatureSpec
from evoslide.slides.reader import composite_on_white
from evoslide.training.tumour import find_annotated_tumour
from evoslide.utils.arrays import Floats, Ints, Mask, encode_labels
from evoslide.utils.errors import EvoslideError, format_list, wrap_read_errors
from evoslide.utils.seeds import create_rng

NORMAL_DIRECTORY = re.compile(r"normal|benign|stroma|non.?tumou?r|(^|_)n$", re.IGNORECASE)
MAX_TILES_PER_SLIDE = 1000
MIN_GROUPS = 5


@dataclass(frozen=True)
class TumourTiles:
    features: Floats  # (tiles, features)
    is_tumour: Mask
    groups: Ints  # tiles that are held out together
    slide_indices: Ints | None  # None for loose images
    spec: FeatureSpec


def read_annotated_tiles(cases: CaseTable, annotations: Path, class_list: str | None) -> TumourTiles:
    """Sample the tiles of `cases`, each of which has a bag and a file in `annotations`.

    `class_list` is the value of --tumour-classes.
    """
    features, masks = [], []
    for index, slide_id in enumerate(cases.slide_ids.tolist()):
        with cases.features.get_bag_file(index).open() as bag:
            tile_indices = np.sort(create_rng(0, slide_id).permutation(bag.tile_count)[:MAX_TILES_PER_SLIDE])
            tiles = bag.read_rows(tile_indices)
            is_tumour = np.asarray(find_annotated_tumour(annotations, slide_id, bag.get_tile_layout(), class_list))
        is_finite = np.isfinite(tiles).all(axis=1)
        features.append(tiles[is_finite])
        masks.append(is_tumour[tile_indices][is_finite])
    slide_indices = np.repeat(np.arange(len(cases)), [len(mask) for mask in masks])
    groups = cases.groups[slide_indices]
    return TumourTiles(np.concatenate(features), np.concatenate(masks), groups, slide_indices, cases.features.spec)


def read_tile_directories(directory: Path, normal_names: Sequence[str], extractor: BagExtractor) -> TumourTiles:
    """Embed the images in the subdirectories of `directory`. Those in `normal_names` hold no tumour.

    Without `normal_names`, such subdirectories are recognised by their names.
    """
    suffixes = (*IMAGE_SUFFIXES, ".tif", ".tiff")
    paths = sorted(path for path in directory.glob("*/[!.]*") if path.suffix.lower() in suffixes)
    names = sorted({path.parent.name for path in paths})
    normal_names = normal_names or [name for name in names if NORMAL_DIRECTORY.search(name)]
    if not normal_names or not set(normal_names) < set(names):
        raise EvoslideError(
            f"{directory} needs directories of tumour tiles and of other tiles, and has {format_list(names) or 'none'}."
            " Name those without tumour with --normal, or give --outlines."
        )
    tumour_names = [name for name in names if name not in normal_names]
    progress.log_message(f"Tumour: {format_list(tumour_names)}. Not tumour: {format_list(normal_names)}.")
    # Tiles whose names agree up to the first underscore come from one image or slide.
    groups = encode_labels([f"{path.parent.name}/{path.stem.partition('_')[0]}" for path in paths])
    if groups.max() + 1 < MIN_GROUPS:
        groups = np.arange(len(paths))
        progress.log_message("The file names give no groups (<group>_<tile>), so tiles were taken to be independent.")
    is_tumour = np.array([path.parent.name in tumour_names for path in paths])
    spec = replace(extractor.engine.spec, mpp=extractor.config.mpp, tile_filter=None, tiling=None)
    return TumourTiles(encode_images(extractor.engine, paths), is_tumour, groups, None, spec)


def encode_images(engine: ExtractionEngine, paths: Sequence[Path]) -> Floats:
    """Embed each image at `paths` whole, as one tile: (images, features)."""
    runtime, size = engine.get_runtime(), (engine.encoder.tile_px, engine.encoder.tile_px)

    def encode_image(path: Path) -> Floats:
        with wrap_read_errors(path, "Replace it, or remove it."), Image.open(path) as image:
            tile = composite_on_white(image.convert("RGBA").resize(size, Image.Resampling.BICUBIC))
            return runtime(tile[None])

    rows = []
    with progress.track_progress("Embedding tiles", len(paths)) as on_progress:
        for row in engine.map_ordered(encode_image, paths):
            rows.append(row)
            on_progress(1)
    return np.concatenate(rows)
