"""Reading levels that are stored as a grid of segments. A segment is one stored tile or strip."""

import math
from abc import abstractmethod
from functools import lru_cache
from pathlib import Path

import numpy as np

from evoslide.slides.description import Scene, Size
from evoslide.slides.reader import WHITE, DamagedRegionError, SlideReader, paste_pixels, reduce_pixels
from evoslide.utils import limits
from evoslide.utils.arrays import Pixels

SEGMENT_CACHE_BYTES = 2**25


class SegmentReader(SlideReader):
    """Assembles regions from cached segments. A subclass implements `_decode_segment`.

    Args:
        path: The slide file.
        scene: The scene to read.
        segment_sizes: The (width, height) of each level's segments.
        max_decoder_factors: For each level, the largest power of two by which its decoder can reduce a segment.
    """

    def __init__(self, path: Path, scene: Scene, segment_sizes: list[Size], max_decoder_factors: list[int]) -> None:
        super().__init__(path, scene)
        self._segment_sizes = segment_sizes
        self._decoder_factors = [
            math.gcd(factor, *size) for factor, size in zip(max_decoder_factors, segment_sizes, strict=True)
        ]
        pixel_count = max(map(math.prod, segment_sizes))
        remedy = "Save it with tiles."
        limits.require_within(path, pixel_count, limits.MAX_UNTILED_PIXELS, "pixels in one piece", remedy)
        self._get_segment = lru_cache(max(2, SEGMENT_CACHE_BYTES // (3 * pixel_count)))(self._decode_segment)

    @abstractmethod
    def _decode_segment(self, level: int, row: int, column: int, factor: int) -> Pixels | None:
        """Return a segment's RGB pixels reduced by `factor`, or None if a sparse file omits the segment."""

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self.read_reduced(level, x, y, width, height, 1)

    def read_reduced(self, level: int, x: int, y: int, width: int, height: int, factor: int) -> Pixels:
        decoder_factor = math.gcd(self._decoder_factors[level], factor)
        region = np.empty((-(-height // decoder_factor), -(-width // decoder_factor), 3), np.uint8)
        self._copy_segments(region, level, x // decoder_factor, y // decoder_factor, decoder_factor)
        return reduce_pixels(region, factor // decoder_factor)

    def read_into(self, output: Pixels, level: int, x: int, y: int, factor: int) -> None:
        if self._decoder_factors[level] % factor == 0:
            self._copy_segments(output, level, x // factor, y // factor, factor)
        else:
            super().read_into(output, level, x, y, factor)

    def clear_cache(self) -> None:
        self._get_segment.cache_clear()

    def _copy_segments(self, output: Pixels, level: int, x: int, y: int, factor: int) -> None:
        """Fill `output` from the segments that it overlaps. `x` and `y` are in pixels reduced by `factor`."""
        segment_width, segment_height = (length // factor for length in self._segment_sizes[level])
        level_width, level_height = (-(-length // factor) for length in self.level_sizes[level])
        rows = _list_overlaps(y, output.shape[0], segment_height, level_height)
        columns = _list_overlaps(x, output.shape[1], segment_width, level_width)
        if min(x, y, level_width - x - output.shape[1], level_height - y - output.shape[0]) < 0:
            output[:] = WHITE
        for row, output_rows, segment_rows in rows:
            for column, output_columns, segment_columns in columns:
                try:
                    segment = self._get_segment(level, row, column, factor)
                except (ValueError, RuntimeError, IndexError) as error:  # the decoders' errors derive from these
                    raise DamagedRegionError(str(error)) from error
                target = output[output_rows, output_columns]
                if segment is not None and (source := segment[segment_rows, segment_columns]).shape == target.shape:
                    target[:] = source
                    continue
                target[:] = WHITE
                if segment is not None:  # it is smaller than the file states
                    paste_pixels(target, source, 0, 0)


@lru_cache(maxsize=1024)
def _list_overlaps(start: int, length: int, segment_length: int, level_length: int) -> list[tuple[int, slice, slice]]:
    """Return each segment under a region along one axis: its index, and their overlap in the region and in it."""
    first, end = max(0, start), min(start + length, level_length)
    overlaps = []
    for offset in range(first - first % segment_length, end if first < end else 0, segment_length):
        low, high = max(first, offset), min(end, offset + segment_length)
        overlaps.append(
            (offset // segment_length, slice(low - start, high - start), slice(low - offset, high - offset))
        )
    return overlaps
