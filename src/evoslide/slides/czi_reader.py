"""Zeiss CZI. OpenSlide reads uncompressed and Zstandard files; czifile reads JPEG XR, focal planes and 16 bits."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openslide

from evoslide.slides.description import Channel, Scene
from evoslide.slides.openslide_reader import OpenSlideReader
from evoslide.slides.reader import WHITE, DamagedRegionError, SlideReader, paste_pixels
from evoslide.slides.scenes import open_scenes
from evoslide.utils.arrays import Mask, Pixels
from evoslide.utils.extras import is_installed, require_library

MAGIC = b"ZISRAWFILE"
SUBBLOCK_CACHE_BYTES = 2**27  # a subblock is a whole camera frame
OPENSLIDE_COMPRESSIONS = (0, 5, 6)  # none, and two variants of Zstandard

type Subblocks = list[list[Any]]  # for each position, its colour entry or one grey entry for each channel


class CziReader(SlideReader):
    """Composites overlapping subblocks. `levels` maps each downsample to its subblocks, in drawing order."""

    backend = "czifile"

    def __init__(self, path: Path, file: Any, levels: dict[int, Subblocks], scene: Scene) -> None:
        super().__init__(path, scene)
        self._file, self._levels = file, list(levels.values())
        self.downsamples = [float(factor) for factor in levels]
        origin = np.tile(_get_boxes(self._levels[0])[:, :2].min(axis=0), 2)
        self._boxes = [
            np.floor((_get_boxes(blocks) - origin) / factor).astype(int) for factor, blocks in levels.items()
        ]
        subblock_bytes = max(entries[0].stored_size * len(entries) for entries in self._levels[0])
        self._get_subblock = lru_cache(max(4, SUBBLOCK_CACHE_BYTES // subblock_bytes))(self._decode_subblock)

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        region = np.full((height, width, 3), WHITE, np.uint8)
        boxes = self._boxes[level] - [x, y, x, y]
        for index in np.flatnonzero((boxes[:, :2] < (width, height)).all(axis=1) & (boxes[:, 2:] >= 0).all(axis=1)):
            pixels, is_valid = self._get_subblock(level, int(index))
            left, top = boxes[index, :2].tolist()
            if is_valid is None:
                paste_pixels(region, pixels, left, top)
            else:
                layer, layer_mask = np.empty_like(region), np.zeros((height, width, 1), np.uint8)
                paste_pixels(layer, pixels, left, top)
                paste_pixels(layer_mask, is_valid[..., None].view(np.uint8), left, top)
                np.copyto(region, layer, where=layer_mask.view(bool))
        return region

    def clear_cache(self) -> None:
        self._get_subblock.cache_clear()

    def _decode_subblock(self, level: int, index: int) -> tuple[Pixels, Mask | None]:
        """Return a subblock's pixels, and the mask of those that were scanned if it has one."""
        try:
            segments = [entry.read_segment_data(self._file) for entry in self._levels[level][index]]
            planes = [segment.data() for segment in segments]
            samples = np.concatenate([plane.reshape(plane.shape[-3:]) for plane in planes], axis=-1)
            return self._convert_to_rgb(samples), segments[0].mask()
        except Exception as error:  # czifile lets each codec's and each parser's own error through
            raise DamagedRegionError(str(error)) from error


def open_reader(path: Path) -> SlideReader | None:
    """Open a CZI. Return None for any other file."""
    with path.open("rb") as stream:
        if stream.read(len(MAGIC)) != MAGIC and path.suffix.lower() != ".czi":
            return None
    if not is_installed("czifile"):
        with suppress(openslide.OpenSlideError):
            return OpenSlideReader(path)
        require_library("czifile", path)
    import czifile

    file = czifile.CziFile(path)
    scenes = list(_describe_scenes(path, file))
    is_plain = all(entry.compression in OPENSLIDE_COMPRESSIONS for entry in file.subblock_directory)
    if is_plain and not any(scene.channels for scene in scenes):
        with suppress(openslide.OpenSlideError):
            reader = OpenSlideReader(path)
            if all(scene.is_rgb8 for scene in scenes) or _uses_16_bits(path, scenes):
                return reader
    return open_scenes(path, scenes)


def _uses_16_bits(path: Path, scenes: list[Scene]) -> bool:
    """OpenSlide keeps each sample's high byte, which darkens a file that uses fewer bits."""
    return open_scenes(path, scenes[:1]).white_level == 2**16 - 1


def _get_start(entry: Any, dimension: str) -> int:
    return int(entry.start[entry.dims.index(dimension)]) if dimension in entry.dims else 0


def _get_boxes(subblocks: Subblocks) -> np.ndarray:
    """Return each subblock's (left, top, right, bottom) in the file's level-0 coordinates."""
    entries = [entry for entry, *_ in subblocks]
    return np.array([[ends[e.dims.index(axis)] for ends in (e.start, e.stop) for axis in "XY"] for e in entries])


def _compute_downsample(entry: Any) -> int:
    """Return the downsample of a subblock from its longer side, which rounding affects less."""
    axis = max((entry.dims.index(name) for name in "XY"), key=lambda axis: entry.shape[axis])
    return max(1, round(entry.shape[axis] / entry.stored_shape[axis]))


def _describe_scenes(path: Path, file: Any) -> Iterator[Scene]:
    """Yield each scene's focal planes at the first time point. A colour channel takes precedence over grey ones."""
    first_time = min(_get_start(entry, "T") for entry in file.subblock_directory)
    planes = defaultdict(list)
    for entry in sorted(file.subblock_directory, key=lambda entry: (entry.mosaic_index, _get_start(entry, "C"))):
        if _get_start(entry, "T") == first_time:
            planes[entry.scene_index, _get_start(entry, "Z")].append(entry)

    root = file.xml_element
    distances = (
        [root.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XY"] if root is not None else []
    )
    x_mpp, y_mpp = (1e6 * float(distance or 0) for distance in distances or (0, 0))
    elements = [] if root is None else root.findall(".//Information/Image/Dimensions/Channels/Channel")
    channels = [
        Channel(element.get("Name", ""), "fluorescence" in element.findtext("ContrastMethod", "").casefold())
        for element in elements
    ]
    for (scene_index, _), entries in sorted(planes.items()):
        colour_channels = [_get_start(entry, "C") for entry in entries if entry.pixel_type.samples > 1]
        if colour_channels:
            entries = [entry for entry in entries if _get_start(entry, "C") == colour_channels[0]]
        levels = _group_levels(entries)
        if 1 not in levels:
            continue  # reduced subblocks that span several scenes
        boxes = _get_boxes(levels[1])
        width, height = (boxes[:, 2:].max(axis=0) - boxes[:, :2].min(axis=0)).tolist()
        channel_count = 0 if colour_channels else len({_get_start(entry, "C") for entry in entries})
        yield Scene(
            create_reader=partial(CziReader, path, file, levels),
            level_sizes=[(math.ceil(width / factor), math.ceil(height / factor)) for factor in levels],
            mpp=(x_mpp, y_mpp or x_mpp) if x_mpp else None,
            channels=(channels + [Channel()] * channel_count)[:channel_count],
            sample_type=entries[0].dtype.name,
            stack=scene_index,
        )


def _group_levels(entries: list[Any]) -> dict[int, Subblocks]:
    """Group one plane's `entries` by downsample, finest first, and then by position."""
    positions = defaultdict(list)
    for entry in entries:
        key = _compute_downsample(entry), entry.mosaic_index, _get_start(entry, "X"), _get_start(entry, "Y")
        positions[key].append(entry)
    # ZEN reduces by powers of 2 or 3. The ratio of a sliver at the edge is too rounded to tell, so take the nearest.
    largest = max(entries, key=lambda entry: (_compute_downsample(entry) > 1, entry.stored_size))
    base = 3 if _compute_downsample(largest) % 3 == 0 else 2
    levels = defaultdict(list)
    for (factor, *_), channel_entries in positions.items():
        levels[base ** round(math.log(factor, base))].append(channel_entries)
    return dict(sorted(levels.items()))
