"""Philips iSyntax, through pyisyntax. A file has one scene, of 8-bit colour."""

from pathlib import Path

from PIL import Image

from evoslide.slides.description import Scene
from evoslide.slides.reader import DamagedRegionError, SlideReader, composite_on_white
from evoslide.utils.arrays import Pixels
from evoslide.utils.extras import require_library

HEADER_BYTES = 256
CACHED_TILE_COUNT = 500  # a tile's wavelet coefficients take about 0.4 MB


class ISyntaxReader(SlideReader):
    backend = "pyisyntax"

    def __init__(self, path: Path) -> None:
        from isyntax import ISyntax

        self._slide = slide = ISyntax.open(path, CACHED_TILE_COUNT)
        super().__init__(path, Scene(lambda _: self, slide.level_dimensions, mpp=(slide.mpp_x, slide.mpp_y)))
        self.downsamples = [float(factor) for factor in slide.level_downsamples]

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        from isyntax.lowlevel.libisyntax import LibISyntaxError

        try:
            return composite_on_white(Image.fromarray(self._slide.read_region(x, y, width, height, level)))
        except LibISyntaxError as error:
            raise DamagedRegionError(str(error)) from error


def open_reader(path: Path) -> SlideReader | None:
    """Open an iSyntax file. Return None for any other file."""
    with path.open("rb") as stream:
        if b'"DPUfsImport"' not in stream.read(HEADER_BYTES) and path.suffix.lower() != ".isyntax":
            return None
    require_library("isyntax", path)
    return ISyntaxReader(path)
