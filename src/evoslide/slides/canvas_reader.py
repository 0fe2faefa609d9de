"""Presenting the scenes of a file as one image, at the scale of the finest."""

import math
from collections import deque
from pathlib import Path

import numpy as np
from PIL import Image

from evoslide.slides.description import SIZE_TOLERANCE, Scene, Size
from evoslide.slides.grid import select_level
from evoslide.slides.reader import WHITE, SlideReader
from evoslide.utils.arrays import Pixels

# Scenes start on multiples of this many microns. The usual tile sides divide it (112, 128, 224, 256 and 448 um), so
# a scene meets the tile grid as it would in a file of its own.
ALIGNMENT_MICRONS = 1792
DEFAULT_MPP = 0.5  # for the layout alone, if the file states no scale
MAX_CACHED_SCENES = 4
MAX_UNREDUCED_PIXELS = 2**24  # a level of this size can stand in for coarser ones
BICUBIC_RADIUS = 2


class CanvasReader(SlideReader):
    """Lays `readers` out in rows on a white canvas, the first at the origin. Either all have an `mpp`, or none."""

    def __init__(self, path: Path, readers: list[SlideReader], has_scale: bool) -> None:
        mpps = [reader.mpp[0] if has_scale and reader.mpp else DEFAULT_MPP for reader in readers]
        finest = readers[mpps.index(min(mpps))]
        self.backend, self.has_strips = finest.backend, any(reader.has_strips for reader in readers)
        self._readers, self._scene_mpps = readers, mpps if has_scale else []
        self._scales = [mpp / min(mpps) for mpp in mpps]  # the side of a scene's pixel in the canvas's
        sizes = np.ceil([np.multiply(r.level_sizes[0], s) for r, s in zip(readers, self._scales, strict=True)])
        corners = _arrange_in_rows(sizes.astype(int).tolist(), round(ALIGNMENT_MICRONS / min(mpps)))
        self._boxes = np.hstack([corners, corners + sizes])  # (scenes, 4): left, top, right and bottom at level 0
        self._cached_readers: deque[SlideReader] = deque()

        downsamples = _list_downsamples(readers, self._scales)
        width, height = self._boxes[:, 2:].max(axis=0)
        level_sizes = [(math.ceil(width / factor), math.ceil(height / factor)) for factor in downsamples]
        super().__init__(path, Scene(lambda _: self, level_sizes, (), finest.mpp, finest.objective_power))
        self.downsamples = downsamples

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self.read_reduced(level, x, y, width, height, 1)

    def read_reduced(self, level: int, x: int, y: int, width: int, height: int, factor: int) -> Pixels:
        region = np.empty((-(-height // factor), -(-width // factor), 3), np.uint8)
        self.read_into(region, level, x, y, factor)
        return region

    def read_into(self, output: Pixels, level: int, x: int, y: int, factor: int) -> None:
        output[:] = WHITE
        downsample = self.downsamples[level] * factor
        boxes = np.rint(self._boxes / downsample).astype(int) - [x // factor, y // factor] * 2
        overlaps = boxes.clip(0, [output.shape[1], output.shape[0]] * 2)
        for index in np.flatnonzero((overlaps[:, 2:] > overlaps[:, :2]).all(axis=1)):
            left, top, right, bottom = overlaps[index].tolist()
            scene_x, scene_y = (overlaps[index, :2] - boxes[index, :2]).tolist()
            reader = self._readers[index]
            self._limit_caches(reader)
            read_resampled(reader, output[top:bottom, left:right], downsample / self._scales[index], scene_x, scene_y)

    def find_coarse_areas(self, max_mpp: float) -> list[tuple[int, int, int, int]]:
        boxes = self._boxes[np.flatnonzero(np.greater(self._scene_mpps, max_mpp))].astype(int).tolist()
        return [(left, top, right - left, bottom - top) for left, top, right, bottom in boxes]

    def _limit_caches(self, reader: SlideReader) -> None:
        """Record that `reader` is in use, and clear the cache of the earliest reader beyond the limit."""
        if reader not in self._cached_readers:
            self._cached_readers.append(reader)
            if len(self._cached_readers) > MAX_CACHED_SCENES:
                self._cached_readers.popleft().clear_cache()


def read_resampled(reader: SlideReader, output: Pixels, downsample: float, x: int, y: int) -> None:
    """Fill `output` with pixels of `downsample` level-0 pixels each. `x` and `y` are in such pixels."""
    level = select_level(reader, downsample)
    ratio = downsample / reader.get_downsample(level)
    level_size, factor = reader.level_sizes[level], max(1, round(ratio))
    if max(level_size) * abs(1 / ratio - 1 / factor) <= SIZE_TOLERANCE:
        reader.read_into(output, level, x * factor, y * factor, factor)
        return

    factor = 2 ** int(math.log2(max(1, ratio / 2)))
    ratio /= factor
    height, width = output.shape[:2]
    box = np.array([x, y, x + width, y + height]) * ratio
    margin = BICUBIC_RADIUS * max(1, ratio)
    left, top = np.maximum(0, box[:2] - margin).astype(int).tolist()
    # The margin stops at the level's edge, so that the filter does not reach the white beyond it.
    margin_end = np.minimum(box[2:] + margin, np.divide(level_size, factor))
    right, bottom = np.ceil(np.maximum(box[2:], margin_end)).astype(int).tolist()
    source = np.empty((bottom - top, right - left, 3), np.uint8)
    reader.read_into(source, level, left * factor, top * factor, factor)
    source_box = tuple((box - [left, top] * 2).tolist())
    output[:] = np.asarray(Image.fromarray(source).resize((width, height), Image.Resampling.BICUBIC, source_box))


def _arrange_in_rows(sizes: list[Size], alignment: int) -> np.ndarray:
    """Return corners (scenes, 2) on multiples of `alignment`, at least half of it apart, in a roughly square layout."""
    cells = np.ceil(np.divide(sizes, alignment) + 0.5).astype(int)
    row_length = math.sqrt(cells.prod(axis=1).sum())
    corners, x, y, row_height = [], 0, 0, 0
    for width, height in cells.tolist():
        if x > row_length:
            x, y, row_height = 0, y + row_height, 0
        corners.append((x, y))
        x, row_height = x + width, max(row_height, height)
    return np.multiply(corners, alignment)


def _list_downsamples(readers: list[SlideReader], scales: list[float]) -> list[float]:
    """Return the canvas's downsamples: those of every scene's levels, up to the coarsest that is cheap for all."""
    downsamples, limits = set(), [math.inf]
    for reader, scale in zip(readers, scales, strict=True):
        factors = [scale * reader.get_downsample(level) for level in range(len(reader.level_sizes))]
        downsamples |= {round(factor) for factor in factors if math.isclose(factor, round(factor), rel_tol=0.03)}
        if math.prod(reader.level_sizes[-1]) > MAX_UNREDUCED_PIXELS:
            limits.append(1.03 * factors[-1])
    return [float(factor) for factor in sorted(downsamples) if factor <= min(limits)]
