"""Aperio files that need OpenSlide for some of their tiles: those with JPEG 2000, and those with missing tiles."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evoslide.slides.colour_spaces import CODESTREAM_START
from evoslide.slides.compressed import JPEG_2000, CompressedLevel
from evoslide.slides.description import Scene
from evoslide.slides.openslide_reader import OpenSlideReader
from evoslide.slides.reader import SlideReader
from evoslide.slides.tiff_reader import TiffReader, describe_compressed_page, is_tiled_jpeg
from evoslide.utils.arrays import Mask, Pixels

COMPRESSION_JPEG_2000_RGB = 33005  # the YCbCr variant, 33003, is left to OpenSlide
CODESTREAM_END = b"\xff\xd9"
THREE_8_BIT_COMPONENTS = b"\x00\x03" + 3 * b"\x07\x01\x01"


def create_aperio_reader(openslide_reader: OpenSlideReader, pages: list[Any], scene: Scene) -> SlideReader:
    """Return a reader that gives the pixels of `openslide_reader`, faster. `pages` holds each level's page."""
    path, levels = openslide_reader.path, [[page] for page in pages]
    missing_masks = _find_missing_tiles(pages)
    if scene.is_rgb8 and not all(map(is_tiled_jpeg, pages)):
        return AperioReader(path, levels, scene, missing_masks, openslide_reader)
    if any(mask.any() for mask in missing_masks):
        return SparseAperioReader(path, levels, scene, missing_masks, openslide_reader)
    return TiffReader(path, levels, scene)


class SparseAperioReader(TiffReader):
    """Decodes tiles directly, and has `fallback` render those in `missing_masks` from a finer level."""

    def __init__(
        self, path: Path, levels: list[list[Any]], scene: Scene, missing_masks: list[Mask], fallback: SlideReader
    ) -> None:
        super().__init__(path, levels, scene)
        self._missing_masks, self._fallback = missing_masks, fallback

    def get_compressed_level(self, level: int) -> CompressedLevel | None:
        compressed, is_missing = super().get_compressed_level(level), self._missing_masks[level].ravel()
        if compressed is None:
            return None
        return replace(
            compressed, read_stream=lambda index: b"" if is_missing[index] else compressed.read_stream(index)
        )

    def _decode_segment(self, level: int, row: int, column: int, factor: int) -> Pixels | None:
        if level == 0 or not self._missing_masks[level][row, column]:
            return super()._decode_segment(level, row, column, factor)
        width, height = self._segment_sizes[level]
        return self._fallback.read_reduced(level, column * width, row * height, width, height, factor)


class AperioReader(SlideReader):
    """Returns the pixels of `fallback`, but decodes a JPEG 2000 level directly where that gives the same ones."""

    backend = "openslide"

    def __init__(
        self, path: Path, levels: list[list[Any]], scene: Scene, missing_masks: list[Mask], fallback: SlideReader
    ) -> None:
        super().__init__(path, scene)
        self._direct_reader, self._fallback = TiffReader(path, levels, scene), fallback
        # OpenSlide interpolates at a fractional downsample.
        self._direct_pages = {
            level: page
            for level, ([page], is_missing) in enumerate(zip(levels, missing_masks, strict=True))
            if page.compression == COMPRESSION_JPEG_2000_RGB
            and self.get_downsample(level).is_integer()
            and not is_missing.any()
        }

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        reader = self._direct_reader if level in self._direct_pages else self._fallback
        return reader.read_region(level, x, y, width, height)

    def get_compressed_level(self, level: int) -> CompressedLevel | None:
        if level in self._direct_pages:
            return describe_compressed_page(self._direct_pages[level], JPEG_2000, _check_codestream)
        return None


def _find_missing_tiles(pages: list[Any]) -> list[Mask]:
    """Mark each level's tiles (rows, columns) that have no bytes, or that were reduced from such a tile.

    The scanner writes corrupt pixels into the latter, so OpenSlide ignores them too.
    """
    masks: list[Mask] = []
    for page in pages:
        shape = np.array([-(-page.imagelength // page.tilelength), -(-page.imagewidth // page.tilewidth)])
        mask = np.equal(page.databytecounts, 0).reshape(shape)
        if masks:
            factors = np.maximum(1, np.floor(masks[-1].shape / shape + 0.5)).astype(int)
            cells = np.argwhere(masks[-1]) // factors
            indices = cells[:, 0] * shape[1] + cells[:, 1]
            mask.flat[indices[indices < mask.size]] = True
        masks.append(mask)
    return masks


def _check_codestream(page: Any, stream: bytes) -> bytes:
    """Return `stream` if it is a complete codestream of one RGB tile of `page`. Otherwise raise `ValueError`."""
    size_and_origin = struct.pack(">IIII", page.tilewidth, page.tilelength, 0, 0)  # of the image, then of its one tile
    has_markers = stream.startswith(CODESTREAM_START) and stream.endswith(CODESTREAM_END)
    if not has_markers or stream[8:51] != 2 * size_and_origin + THREE_8_BIT_COMPONENTS:
        raise ValueError("the codestream is incomplete, or has an unexpected geometry")
    return stream
