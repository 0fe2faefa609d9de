"""Choosing the reader for a TIFF file: the direct one wherever it gives OpenSlide's pixels or OpenSlide gives none."""

import math
import re
import struct
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import openslide
import tifffile

from evoslide.slides.aperio_reader import create_aperio_reader
from evoslide.slides.description import Scene
from evoslide.slides.openslide_reader import OpenSlideReader
from evoslide.slides.reader import NotBrightfieldError, SlideReader
from evoslide.slides.scenes import open_scenes
from evoslide.slides.tiff_scenes import describe_tiff, get_page_size

NDPI_FLUORESCENCE_TAG = 65434  # holds the name of a fluorescence filter
_OPENSLIDE_LIMITATION = re.compile("Unsupported TIFF compression|ImageDepth|dissimilar main|Can't find main|macro")


def open_reader(path: Path) -> SlideReader | None:
    """Open an Aperio, Hamamatsu, Leica, OME or generic TIFF. Return None for any other file."""
    with path.open("rb") as stream:
        if stream.read(4) not in (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+"):
            return None
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor not in (None, "aperio", "generic-tiff", "hamamatsu", "leica"):
        return None

    file = tifffile.TiffFile(path)
    if vendor == "hamamatsu":
        if filter_tag := file.pages.first.tags.get(NDPI_FLUORESCENCE_TAG):
            raise NotBrightfieldError.for_slide(path, f"filter {filter_tag.value}")
        return OpenSlideReader(path)
    if vendor and file.pages.first.photometric == tifffile.PHOTOMETRIC.CIELAB:
        return OpenSlideReader(path)
    if vendor == "leica":
        has_focal_planes = re.search(r'<dimension[^>]* z="[1-9]', file.pages.first.description)
        if not has_focal_planes and (leica_reader := _open_if_supported(path)):
            return leica_reader

    scenes = describe_tiff(path, file)
    is_plain = not scenes[0].channels and not file.is_ome and vendor in ("aperio", "generic-tiff")
    if is_plain and (openslide_reader := _open_if_supported(path)):
        scenes[0] = _merge_openslide_metadata(scenes[0], file, openslide_reader, vendor == "aperio")
    reader = open_scenes(path, scenes)
    if _has_broken_page_chain(file):
        reader.warnings += ("its list of images ends early, so a scene may be missing",)
    return reader


def _open_if_supported(path: Path) -> OpenSlideReader | None:
    """Return None if the file uses a feature that OpenSlide lacks. Damage still raises."""
    try:
        return OpenSlideReader(path)
    except openslide.OpenSlideError as error:
        if _OPENSLIDE_LIMITATION.search(str(error)):
            return None
        raise


def _merge_openslide_metadata(scene: Scene, file: Any, reader: OpenSlideReader, is_aperio: bool) -> Scene:
    """Add OpenSlide's scale and bounds to `scene`, the file's first, and let it read what only it reads correctly."""
    if scene.level_sizes[0] != reader.level_sizes[0]:
        return scene
    has_same_mpp = scene.mpp and reader.mpp and math.isclose(scene.mpp[0], reader.mpp[0], rel_tol=1e-4)
    mpp = reader.mpp if has_same_mpp or not scene.mpp else scene.mpp
    scene = replace(
        scene, mpp=mpp, objective_power=reader.objective_power or scene.objective_power, bounds=reader.bounds
    )
    if not is_aperio or scene.level_sizes != reader.level_sizes:
        return scene
    pages_by_size = {get_page_size(page): page for page in file.pages[::-1] if page.is_tiled}
    pages = [pages_by_size[size] for size in scene.level_sizes]
    return replace(scene, create_reader=partial(create_aperio_reader, reader, pages))


def _has_broken_page_chain(file: Any) -> bool:
    """Return whether the last page that could be read points to another."""
    position, handle = file.pages.next_page_offset, file.filehandle
    if position is None or position + file.tiff.offsetsize > handle.size:
        return False
    handle.seek(position)
    return bool(struct.unpack(file.tiff.offsetformat, handle.read(file.tiff.offsetsize))[0])
