"""Large synthetic slides, pasted together from real H&E tiles."""

from functools import cache

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

CELL_SIDE = 1024  # level-0 pixels that one source image covers
TILE_SIDE = 256  # of the file's stored tiles
STRIP_HEIGHT = 8
GLASS_CELL, GLASS_COLOUR = -1, (243, 242, 244)
APERIO_JPEG_2000_RGB = 33005
APERIO_TAGS = {"photometric": "rgb", "description": "Aperio Image Library\n|AppMag = 40|MPP = 0.25", "metadata": None}


class Mosaic:
    """A grid of cells. Those in a central ellipse that covers `tissue_fraction` hold a random source image."""

    def __init__(self, data, width, height, tissue_fraction):
        self._source_paths = sorted((data / "lung_tiles").rglob("*.jpg"))[::80]
        rows, columns = (np.linspace(-1, 1, -(-length // CELL_SIDE)) for length in (height, width))
        radius = np.hypot(rows[:, None], columns)
        sources = np.random.default_rng(0).integers(len(self._source_paths), size=radius.shape)
        self.cells = np.where(radius <= np.quantile(radius, tissue_fraction), sources, GLASS_CELL)
        self.render_cell = cache(self._render_cell)
        self._size = width, height

    def _render_cell(self, cell, side):
        image = Image.new("RGB", (1, 1), GLASS_COLOUR) if cell == GLASS_CELL else Image.open(self._source_paths[cell])
        return np.asarray(image.resize((side, side)))

    def render_level(self, downsample):
        """Return the whole image at `downsample`, as (height, width, 3)."""
        side, (width, height) = CELL_SIDE // downsample, self._size
        pixels = np.vstack([np.hstack([self.render_cell(cell, side) for cell in row]) for row in self.cells])
        return pixels[: height // downsample, : width // downsample]


def write_slide(data, path, width, height, tissue_fraction=0.4, jpeg2000=False):
    """Write an Aperio file at 0.25 um/px with downsamples 1, 4 and 16. Return `path`."""
    mosaic = Mosaic(data, width, height, tissue_fraction)

    @cache
    def encode_tile(cell, cell_side, row, column):
        pixels = mosaic.render_cell(cell, cell_side)[row * TILE_SIDE :, column * TILE_SIDE :]
        pixels = np.ascontiguousarray(pixels[:TILE_SIDE, :TILE_SIDE])
        if jpeg2000:
            return imagecodecs.jpeg2k_encode(pixels, level=40, codecformat="j2k")
        return imagecodecs.jpeg8_encode(pixels, 70, colorspace="rgb", outcolorspace="rgb", subsampling="444")

    def encode_level(shape, downsample):
        tiles_per_cell = CELL_SIDE // TILE_SIDE // downsample
        for row, column in np.ndindex(-(-shape[0] // TILE_SIDE), -(-shape[1] // TILE_SIDE)):
            cell = mosaic.cells[row // tiles_per_cell, column // tiles_per_cell]
            yield encode_tile(cell, CELL_SIDE // downsample, row % tiles_per_cell, column % tiles_per_cell)

    tags = APERIO_TAGS | {"tile": (TILE_SIDE, TILE_SIDE), "compression": APERIO_JPEG_2000_RGB}
    if not jpeg2000:
        tags |= {"compression": "jpeg", "subsampling": (1, 1), "compressionargs": {"outcolorspace": "rgb"}}
    coarsest_level = mosaic.render_level(16)
    with tifffile.TiffWriter(path, bigtiff=width * height > 2**33) as file:
        for downsample in (1, 4):
            shape = height // downsample, width // downsample, 3
            file.write(encode_level(shape, downsample), shape=shape, dtype=np.uint8, **tags)
            if downsample == 1:
                file.write(coarsest_level[::4, ::4], **APERIO_TAGS)  # Aperio's thumbnail
        file.write(coarsest_level, **tags)
    return path


def write_strip_slide(data, path, width, height, tissue_fraction=0.4):
    """Write one level at 0.25 um/px as full-width JPEG strips of 8 rows, like an NDPI file's. Return `path`."""
    pixels = Mosaic(data, width, height, tissue_fraction).render_level(1)
    tags = {"resolution": (4e4, 4e4), "resolutionunit": "centimeter", "rowsperstrip": STRIP_HEIGHT}
    tifffile.imwrite(path, pixels, compression="jpeg", subsampling=(1, 1), metadata=None, **tags)
    return path
