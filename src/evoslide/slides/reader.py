"""The interface that every slide format implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from evoslide.slides.compressed import CompressedLevel
from evoslide.slides.description import RGB_INDICES, Scene, compute_size_ratio
from evoslide.utils.arrays import Pixels
from evoslide.utils.errors import EvoslideError

WHITE = 255  # the value of pixels that were not scanned


class DamagedRegionError(Exception):
    """A region of a slide cannot be decoded. Other regions may be intact."""


class NotBrightfieldError(EvoslideError):
    """A slide is not an RGB brightfield image."""

    @classmethod
    def for_slide(cls, path: Path, reason: str) -> NotBrightfieldError:
        return cls(f"{path} is a fluorescence or grey image ({reason}). Give a brightfield slide in colour.")


class SlideReader(ABC):
    """An open slide. `__init__` sets the attributes from a `Scene`, and a subclass implements `read_region`."""

    backend: str  # recorded in bags
    path: Path
    level_sizes: list[tuple[int, int]]  # (width, height) of each level, largest first
    mpp: tuple[float, float] | None = None  # (x, y) microns per pixel at level 0
    objective_power: float | None = None
    has_strips = False  # whether the file stores whole rows of pixels together
    bounds: tuple[int, int, int, int] | None = None  # (x, y, width, height) of the scanned area at level 0
    downsamples: Sequence[float] = ()  # of each level; if empty, they follow from `level_sizes`
    warnings: tuple[str, ...] = ()  # about parts of the file that are not read
    white_level: float = WHITE  # the stored sample value that becomes 255
    applies_alpha = True  # whether transparent pixels become white

    def __init__(self, path: Path, scene: Scene) -> None:
        self.path = path
        self.level_sizes, self.downsamples = scene.level_sizes, scene.compute_downsamples()
        self.mpp, self.objective_power, self.bounds = scene.mpp, scene.objective_power, scene.bounds
        self._rgb_indices = scene.find_rgb_indices() or RGB_INDICES

    @abstractmethod
    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        """Return RGB pixels (height, width, 3), or raise `DamagedRegionError`. `x` and `y` are in `level`'s pixels."""

    def read_reduced(self, level: int, x: int, y: int, width: int, height: int, factor: int) -> Pixels:
        """Return a region with each `factor` by `factor` block averaged. `x` and `y` are multiples of `factor`."""
        return reduce_pixels(self.read_region(level, x, y, width, height), factor)

    def read_into(self, output: Pixels, level: int, x: int, y: int, factor: int) -> None:
        """Fill `output` as `read_reduced` would. A subclass may override this to save a copy."""
        height, width = output.shape[:2]
        output[:] = self.read_reduced(level, x, y, width * factor, height * factor, factor)

    def get_compressed_level(self, level: int) -> CompressedLevel | None:
        """Return the layout of `level`'s compressed tiles, or None if a GPU cannot decode them."""
        return None

    def get_downsample(self, level: int) -> float:
        """Return the size of one of `level`'s pixels in level-0 pixels."""
        if self.downsamples:
            return self.downsamples[level]
        return compute_size_ratio(self.level_sizes[0], self.level_sizes[level])

    def get_scanned_area(self) -> tuple[int, int, int, int]:
        """Return `bounds`, or all of level 0 if the file states none."""
        return self.bounds or (0, 0, *self.level_sizes[0])

    def find_coarse_areas(self, max_mpp: float) -> list[tuple[int, int, int, int]]:
        """Return (x, y, width, height) at level 0 of each scene that is enlarged from a scale above `max_mpp`."""
        return []

    def clear_cache(self) -> None:  # noqa: B027
        """Discard any decoded pixels that the reader holds."""

    def _convert_to_rgb(self, samples: Any) -> Pixels:
        """Convert stored `samples` (height, width, channels) of any type to 8-bit RGB."""
        if samples.shape[-1] != 3 or self._rgb_indices != RGB_INDICES:
            samples = samples.take(self._rgb_indices, axis=-1)
        return scale_to_uint8(samples, self.white_level)


def scale_to_uint8(samples: Any, white_level: float) -> Pixels:
    """Scale `samples` linearly so that `white_level` becomes 255. 8-bit samples are returned unchanged."""
    if samples.dtype == np.uint8:
        return np.asarray(samples)
    scaled = np.nan_to_num(samples.astype(np.float32), copy=False) * np.float32(WHITE / white_level)
    return np.asarray(np.rint(scaled.clip(0, WHITE)), np.uint8)


def paste_pixels(output: Pixels, pixels: Pixels, x: int, y: int) -> None:
    """Copy `pixels` into `output` with their corner at (`x`, `y`), dropping whatever lies outside `output`."""
    overlap = pixels[max(0, -y) : max(0, len(output) - y), max(0, -x) : max(0, output.shape[1] - x)]
    output[max(0, y) :, max(0, x) :][: overlap.shape[0], : overlap.shape[1]] = overlap


def reduce_pixels(pixels: Pixels, factor: int) -> Pixels:
    """Average each `factor` by `factor` block of an RGB image."""
    return pixels if factor == 1 else np.asarray(Image.fromarray(pixels).reduce(factor))


def composite_on_white(image: Image.Image) -> Pixels:
    """Convert `image` to RGB pixels (height, width, 3), with white behind transparent pixels."""
    if image.mode == "RGBA" and image.getchannel("A").getextrema()[0] < 255:  # type: ignore[operator]
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.asarray(image.convert("RGB"))
