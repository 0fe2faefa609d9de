"""Olympus (Evident) VSI, through slideio. The pixels are in ETS files in a directory beside the .vsi."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from evoslide.slides.companions import require_data_directory
from evoslide.slides.description import Channel, Scene
from evoslide.slides.reader import SlideReader
from evoslide.slides.scenes import open_scenes
from evoslide.slides.segment_reader import SegmentReader
from evoslide.utils.arrays import Pixels
from evoslide.utils.extras import require_library


class VsiReader(SegmentReader):
    """Reads the focal plane `plane_index` of the slideio scene `source`, one stored tile at a time."""

    backend = "slideio"

    def __init__(self, path: Path, source: Any, plane_index: int, scene: Scene) -> None:
        self._source, self._plane_index = source, plane_index
        tile_sizes = [source.get_zoom_level_info(level).tile_size for level in range(source.num_zoom_levels)]
        super().__init__(path, scene, [(size.width, size.height) for size in tile_sizes], [1] * len(tile_sizes))

    def _decode_segment(self, level: int, row: int, column: int, factor: int) -> Pixels | None:
        width, height = self._segment_sizes[level]
        rectangle = column * width, row * height, width, height
        planes = self._plane_index, self._plane_index + 1
        return self._convert_to_rgb(self._source.read_block_from_level(level, rectangle, slices=planes))


def open_reader(path: Path) -> SlideReader | None:
    """Open a VSI. Return None for any other file. Its header is a TIFF's, so this goes by the suffix."""
    if path.suffix.lower() != ".vsi":
        return None
    require_library("slideio", path)
    require_data_directory(path)  # without it, the file's own small preview would pass for the slide
    import slideio

    slide = slideio.open_slide(str(path), "VSI")
    return open_scenes(path, [scene for index in range(slide.num_scenes) for scene in _describe(path, slide, index)])


def _describe(path: Path, slide: Any, index: int) -> Iterator[Scene]:
    """Yield each focal plane of the scene `index`."""
    source = slide.get_scene(index)
    levels = [source.get_zoom_level_info(level) for level in range(source.num_zoom_levels)]
    x_mpp, y_mpp = (1e6 * metres for metres in source.resolution)
    channels = [Channel(source.get_channel_name(channel)) for channel in range(source.num_channels)]
    for plane_index in range(source.num_z_slices):
        yield Scene(
            create_reader=partial(VsiReader, path, source, plane_index),
            level_sizes=[(level.size.width, level.size.height) for level in levels],
            stated_downsamples=[1 / level.scale for level in levels],
            mpp=(x_mpp, y_mpp) if x_mpp else None,
            objective_power=source.magnification or None,
            name=source.name,
            channels=channels,
            sample_type=np.dtype(source.get_channel_data_type(0)).name,
            stack=index,
        )
