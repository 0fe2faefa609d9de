"""Plain images without tiles or levels: PNG, JPEG, BMP and WebP."""

from pathlib import Path

import numpy as np
from PIL import Image

from evoslide.slides.reader import WHITE, SlideReader, composite_on_white, paste_pixels
from evoslide.utils import limits
from evoslide.utils.arrays import Pixels


class ImageReader(SlideReader):
    """Holds a whole image in memory. Its resolution tag describes a printer, so `mpp` stays None."""

    backend = "pillow"

    def __init__(self, path: Path) -> None:
        self.path = path
        with Image.open(path) as image:
            pixel_count = image.width * image.height
            limits.require_within(path, pixel_count, limits.MAX_UNTILED_PIXELS, "pixels", "Convert it to a tiled TIFF.")
            self.level_sizes = [image.size]
            self._pixels = composite_on_white(image.convert("RGBA") if image.has_transparency_data else image)

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        region = np.full((height, width, 3), WHITE, np.uint8)
        paste_pixels(region, self._pixels, -x, -y)
        return region


def open_reader(path: Path) -> SlideReader:
    """Open `path` with Pillow, which raises if it is not an image."""
    return ImageReader(path)
