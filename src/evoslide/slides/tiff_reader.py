"""Direct decoding of TIFF tiles and strips, which is several times faster than OpenSlide and never resamples."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from evoslide.slides import colour_spaces
from evoslide.slides.colour_spaces import MAX_JPEG_REDUCTION, decode_jpeg
from evoslide.slides.compressed import JPEG, CompressedLevel
from evoslide.slides.description import Scene, Size
from evoslide.slides.reader import WHITE, composite_on_white, scale_to_uint8
from evoslide.slides.segment_reader import SegmentReader
from evoslide.utils.arrays import Pixels

JPEG_2000_COMPRESSIONS = {33003, 33004, 33005, 34712}
APERIO_YCBCR_COMPRESSION = 33003
COLOUR_PHOTOMETRICS = {PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED}


def is_tiled_jpeg(page: Any) -> bool:
    """Return whether each tile of `page` is one 8-bit JPEG with three colour components."""
    is_interleaved = page.samplesperpixel == 3 and page.planarconfig == 1 and page.bitspersample == 8
    is_colour = page.photometric in COLOUR_PHOTOMETRICS
    return bool(page.compression == COMPRESSION.JPEG and page.is_tiled and is_interleaved and is_colour)


class TiffReader(SegmentReader):
    """Reads one scene of an open TIFF file.

    Args:
        path: The file.
        levels: For each level, its colour page, or one grey page for each channel.
        scene: The scene's description.
        depth_index: The focal plane to read from pages that have an ImageDepth.
    """

    backend = "tifffile"

    def __init__(self, path: Path, levels: list[list[Any]], scene: Scene, depth_index: int = 0) -> None:
        self._levels = [[_load_page(page) for page in pages] for pages in levels]
        self._is_jpeg = [is_tiled_jpeg(pages[0]) for pages in self._levels]
        self._depth_index = depth_index
        self.has_strips = not self._levels[0][0].is_tiled
        segment_sizes = [_get_segment_size(pages[0]) for pages in self._levels]
        super().__init__(
            path, scene, segment_sizes, [MAX_JPEG_REDUCTION if is_jpeg else 1 for is_jpeg in self._is_jpeg]
        )

    def get_compressed_level(self, level: int) -> CompressedLevel | None:
        if not self._is_jpeg[level] or self._depth_index:
            return None
        return describe_compressed_page(self._levels[level][0], JPEG, _prepare_jpeg)

    def _decode_segment(self, level: int, row: int, column: int, factor: int) -> Pixels | None:
        pages, (width, height) = self._levels[level], self._segment_sizes[level]
        page = pages[0]
        column_count, row_count = -(-page.imagewidth // width), -(-page.imagelength // height)
        first_index = (self._depth_index * row_count + row) * column_count + column
        if self._is_jpeg[level]:
            stream = _read_segment_bytes(page, first_index)
            return decode_jpeg(_complete_jpeg(page, stream), (width, height), factor) if stream else None

        # A planar page stores one segment for each sample.
        step = page.imagedepth * row_count * column_count
        indices = [first_index + sample * step for sample in range(page.shaped[0])]
        segments = [(plane, index, _read_segment_bytes(plane, index)) for plane in pages for index in indices]
        if not all(stream for _, _, stream in segments):
            return None
        samples = np.concatenate([_decode_samples(*segment) for segment in segments], axis=-1)
        if page.photometric not in COLOUR_PHOTOMETRICS:
            return self._convert_to_rgb(samples)
        if page.photometric == PHOTOMETRIC.PALETTE:
            return scale_to_uint8(page.colormap.T, 65535 if page.colormap.max() > WHITE else WHITE)[samples[..., 0]]
        is_unspecified = page.extrasamples[:1] == (EXTRASAMPLE.UNSPECIFIED,)
        if page.photometric == PHOTOMETRIC.RGB and (is_unspecified or not self.applies_alpha):
            samples = samples[..., :3]
        return _convert_colour_space(page, scale_to_uint8(samples, self.white_level), segments[0][2])


def describe_compressed_page(page: Any, codec: str, prepare_stream: Callable[[Any, bytes], bytes]) -> CompressedLevel:
    """Expose the tiles of `page`. `prepare_stream(page, stored)` completes one, or raises `ValueError` if damaged."""

    def read_stream(index: int) -> bytes:
        try:
            return prepare_stream(page, _read_segment_bytes(page, index))
        except ValueError, IndexError:
            return b""

    return CompressedLevel(codec, page.tilewidth, page.tilelength, -(-page.imagewidth // page.tilewidth), read_stream)


def _load_page(frame: Any) -> Any:
    """Return `frame` with all of its tags. It may lie in a companion file, which tifffile leaves closed."""
    frame.parent.filehandle.open()
    return frame.aspage()


def _get_segment_size(page: Any) -> Size:
    return (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)


def _read_segment_bytes(page: Any, index: int) -> bytes:
    file = page.parent.filehandle
    if page.dataoffsets[index] + page.databytecounts[index] > file.size:
        raise ValueError("the file ends early")
    file.seek(page.dataoffsets[index])
    return bytes(file.read(page.databytecounts[index]))


def _has_raw_ycbcr(page: Any) -> bool:
    """Return whether `page` holds YCbCr samples under a compression that knows nothing of colour."""
    return page.photometric == PHOTOMETRIC.YCBCR and page.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS


def _decode_samples(page: Any, index: int, stream: bytes) -> Any:
    """Return the stored samples (height, width, samples) of one segment."""
    block_width, block_height = (page.subsampling or (2, 2)) if _has_raw_ycbcr(page) else (1, 1)
    if block_width * block_height == 1:
        return page.decode(stream, index, jpegtables=page.jpegtables)[0][0]

    # tifffile does not decode subsampled YCbCr. Each block holds its pixels' luma, then one Cb and one Cr.
    stored = np.frombuffer(tifffile.TIFF.DECOMPRESSORS[page.compression](stream), np.uint8)
    column_count = -(-_get_segment_size(page)[0] // block_width)
    blocks = stored.reshape(-1, column_count, block_width * block_height + 2)
    luma = blocks[..., :-2].reshape(len(blocks), column_count, block_height, block_width).swapaxes(1, 2)
    chroma = blocks[..., -2:].repeat(block_height, axis=0).repeat(block_width, axis=1)
    return np.dstack([luma.reshape(chroma.shape[:2]), chroma])


def _convert_colour_space(page: Any, samples: Pixels, stream: bytes) -> Pixels:
    """Convert the decoded 8-bit `samples` of the segment `stream` to RGB, with white behind transparent pixels."""
    if _has_raw_ycbcr(page):
        coefficients = _read_rationals(page, "YCbCrCoefficients") or colour_spaces.LUMA_COEFFICIENTS
        reference = _read_rationals(page, "ReferenceBlackWhite") or colour_spaces.FULL_RANGE
        return colour_spaces.convert_ycbcr(samples, coefficients, reference)
    if page.compression in JPEG_2000_COMPRESSIONS and colour_spaces.is_plain_codestream(stream):
        is_aperio_ycbcr = page.compression == APERIO_YCBCR_COMPRESSION and page.parent.is_svs
        if is_aperio_ycbcr or page.photometric == PHOTOMETRIC.YCBCR:
            return colour_spaces.convert_ycbcr(samples)
    if samples.shape[-1] == 3:
        return samples
    if page.photometric == PHOTOMETRIC.SEPARATED:
        inverted = WHITE - samples.astype(np.uint16)
        return (inverted[..., :3] * inverted[..., 3:4] // WHITE).astype(np.uint8)
    if page.extrasamples[:1] == (EXTRASAMPLE.UNASSALPHA,):
        return composite_on_white(Image.fromarray(samples[..., :4]))
    transparency = WHITE - samples[..., 3:4]  # premultiplied alpha, which libtiff also assumes without ExtraSamples
    return np.minimum(samples[..., :3], samples[..., 3:4]) + transparency


def _read_rationals(page: Any, tag_name: str) -> list[float]:
    values = page.tags.valueof(tag_name, ())
    return [numerator / denominator for numerator, denominator in zip(values[::2], values[1::2], strict=True)]


def _complete_jpeg(page: Any, stream: bytes) -> bytes:
    """Return `stream` with the page's shared tables and colour space."""
    if page.jpegtables:
        stream = page.jpegtables[:-2] + stream[2:]
    return colour_spaces.set_jpeg_colour_space(stream, page.photometric == PHOTOMETRIC.RGB)


def _prepare_jpeg(page: Any, stream: bytes) -> bytes:
    """Check and complete a JPEG. Decoding at the smallest scale reads every code, but skips the transforms."""
    complete_stream = _complete_jpeg(page, stream)
    decode_jpeg(complete_stream, _get_segment_size(page), MAX_JPEG_REDUCTION)
    return complete_stream
