"""Choosing a slide's tiles: those on tissue and free of ink."""

import io
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from evoslide.io.feature_spec import FITTED_TILING, LEGACY_TILING
from evoslide.slides.annotations import compute_mask_coverage, rasterise_mask
from evoslide.slides.filters import dilate_mask, split_channels
from evoslide.slides.grid import TileGrid, create_grid
from evoslide.slides.legacy_mask import compute_legacy_masks
from evoslide.slides.reader import WHITE, NotBrightfieldError, SlideReader
from evoslide.slides.thumbnail import DAMAGED_COLOUR, Thumbnail, read_detail, read_thumbnail
from evoslide.utils import limits
from evoslide.utils.arrays import Floats, Ints, Mask, Pixels
from evoslide.utils.errors import EvoslideError

MIN_TISSUE_FRACTION = 0.1  # of a tile
MAX_INK_FRACTION = 0.02  # of a tile
MIN_UNFILLED_FRACTION = 0.99  # of tissue; a fitted tile with less has its glass filled
MAX_STEPS_PER_SIDE = 16  # of the lattice on which fitted tiles shift
MAX_UPSAMPLING = 2.1
MAX_UNREPORTED_UPSAMPLING = 1.2
MASK_MPP = 16.0
DETAIL_MPP = 4.0  # resolves nuclei
MAX_THUMBNAIL_PIXELS = 16_000_000
MAX_MASK_PIXELS = 2_000_000  # 22 mm square at `MASK_MPP`; a larger slide gets a coarser mask
STORED_THUMBNAIL_SIDE = 1024


class TileSizeError(EvoslideError):
    """The tiles do not suit a slide. `args` are the cause, a remedy in the slide, and a remedy in the settings."""

    def __str__(self) -> str:
        return " ".join(self.args)


@dataclass(frozen=True)
class TileSet:
    """Tiles in row-major order."""

    grid: TileGrid
    coordinates: Ints  # (tiles, 2): each tile's (x, y) in the level's pixels
    tissue_fractions: Floats  # (tiles,)
    weights: Floats | None = None  # (tiles,): the tissue that each stands for, in tile areas; None means equal


@dataclass(frozen=True)
class TilingResult:
    tiles: TileSet
    thumbnail: bytes  # a JPEG
    extent: tuple[float, float, float, float]  # of the thumbnail: (x, y, width, height) in level-0 pixels
    ink_fraction: float  # grid cells with ink, among those with tissue or ink
    warnings: list[str]

    @property
    def grid(self) -> TileGrid:
        return self.tiles.grid

    @property
    def coordinates(self) -> Ints:
        return self.tiles.coordinates


def encode_jpeg(image: Image.Image, longest: int, quality: int = 80) -> bytes:
    """Shrink `image` in place until no side exceeds `longest` pixels, and encode it as a JPEG."""
    image.thumbnail((longest, longest))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def find_tiles(
    reader: SlideReader, slide_mpp: float, mpp: float, tile_px: int, mask: str | Path, tiling: str = FITTED_TILING
) -> TilingResult:
    """Cover the tissue of a slide scanned at `slide_mpp` with tiles of `tile_px` at `mpp`.

    `mask` is "stain", "sobel", or the path of an annotation file. `tiling` is one of `TILINGS`.
    """
    grid = replace(_create_checked_grid(reader, slide_mpp, mpp, tile_px), checks_ink=tiling == LEGACY_TILING)
    warnings = [f"it is enlarged from {slide_mpp:.3g} um/px"] if slide_mpp > MAX_UNREPORTED_UPSAMPLING * mpp else []

    # The mask has at least 8 pixels per tile side and 448 along the slide, unless that would exceed its pixel limit.
    _, _, width, height = reader.get_scanned_area()
    mask_downsample = min(MASK_MPP / slide_mpp, grid.level0_side / 8, max(width, height) / 448)
    thumbnail = read_thumbnail(reader, max(mask_downsample, 2 * np.sqrt(width * height / MAX_THUMBNAIL_PIXELS), 1))
    _require_brightfield(reader.path, thumbnail.pixels)
    if tiling != LEGACY_TILING:
        thumbnail = thumbnail.shrink(MAX_MASK_PIXELS)
    tissue_mask, ink_mask = _compute_masks(reader, thumbnail, slide_mpp, mask, tiling)
    for x, y, width, height in reader.find_coarse_areas(MAX_UPSAMPLING * mpp):
        box = (np.array([[x, y], [x + width, y + height]]) - thumbnail.origin) / thumbnail.pixel_size
        (left, top), (right, bottom) = box.clip(0)
        tissue_mask[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = False
        warnings.append(f"a scene is too coarse for tiles at {mpp:g} um/px, and is left out")

    start, end = _get_level_area(reader, grid)
    columns, rows = (np.arange(start[axis], end[axis] - grid.side + 1, grid.side) for axis in (0, 1))
    coordinates = np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)
    corners = (coordinates * grid.downsample - thumbnail.origin) / thumbnail.pixel_size
    side = grid.level0_side / thumbnail.pixel_size
    tissue_fractions = compute_mask_coverage(tissue_mask, corners, side)
    has_tissue = tissue_fractions > MIN_TISSUE_FRACTION
    has_ink = compute_mask_coverage(ink_mask, corners, side) > MAX_INK_FRACTION
    if tiling == FITTED_TILING:
        tiles = _fit_tiles(grid, start, end, thumbnail, tissue_mask, ink_mask)
    else:
        tiles = TileSet(grid, coordinates[has_tissue & ~has_ink], tissue_fractions[has_tissue & ~has_ink])
    return TilingResult(
        tiles=tiles,
        thumbnail=encode_jpeg(Image.fromarray(thumbnail.pixels), STORED_THUMBNAIL_SIDE),
        extent=thumbnail.extent,
        ink_fraction=int(has_ink.sum()) / max(1, int((has_tissue | has_ink).sum())),
        warnings=warnings,
    )


def _create_checked_grid(reader: SlideReader, slide_mpp: float, mpp: float, tile_px: int) -> TileGrid:
    """Return the slide's grid. Raise `EvoslideError` if the slide is too coarse, too small or too large for it."""
    path = reader.path
    if slide_mpp > MAX_UPSAMPLING * mpp:
        raise TileSizeError(
            f"{path} has {slide_mpp:.3g} um/px, too coarse for tiles at {mpp:g}.",
            f"Give an image of {2 * mpp:g} um/px or finer.",
            f"Or give --mpp {slide_mpp:.3g}.",
        )
    grid = create_grid(reader, tile_px * mpp / slide_mpp, tile_px)
    _, _, width, height = reader.get_scanned_area()
    tile_count = width * height / grid.level0_side**2
    limits.require_within(path, tile_count, limits.MAX_TILES, "tiles", "Raise --mpp or --tile-px.")
    start, end = _get_level_area(reader, grid)
    if (end - start).min() < grid.side:
        max_mpp = math.floor(99 * min(width, height) * slide_mpp / tile_px) / 100
        raise TileSizeError(
            f"{path} covers {width * slide_mpp:.0f} by {height * slide_mpp:.0f} um at {slide_mpp:.3g} um/px, which is "
            f"smaller than one tile ({tile_px * mpp:g} um).",
            f"Give an image of at least {math.ceil(grid.level0_side)} pixels a side, or one of a lower magnification.",
            *([f"Or give --mpp {max_mpp:g}."] if max_mpp * MAX_UPSAMPLING >= slide_mpp and max_mpp >= 0.05 else []),
        )
    return grid


def _get_level_area(reader: SlideReader, grid: TileGrid) -> tuple[Ints, Ints]:
    """Return the (x, y) of the scanned area's start and end, in the pixels of the grid's level."""
    x, y, width, height = reader.get_scanned_area()
    end = np.minimum(np.ceil(np.array([x + width, y + height]) / grid.downsample), reader.level_sizes[grid.level])
    return (np.array([x, y]) / grid.downsample).astype(int), end.astype(int)


def _require_brightfield(path: Path, thumbnail: Pixels) -> None:
    sample = thumbnail[:: 1 + thumbnail.shape[0] // 512, :: 1 + thumbnail.shape[1] // 512]
    planes = split_channels(sample)
    brightest, darkest = planes.max(axis=0), planes.min(axis=0)
    if (brightest < 40).mean() > 0.4 and (darkest > 120).mean() < 0.02:
        raise NotBrightfieldError.for_slide(path, "its background is black")
    if (brightest == darkest).all() and (brightest < 180).mean() > 0.02:
        raise NotBrightfieldError.for_slide(path, "it has no colour")


def _compute_masks(
    reader: SlideReader, thumbnail: Thumbnail, slide_mpp: float, mask: str | Path, tiling: str
) -> tuple[Mask, Mask]:
    """Return the tissue mask and the ink mask, with the thumbnail's shape."""
    from evoslide.slides import tissue

    is_legacy = tiling == LEGACY_TILING
    if mask == "sobel":
        return tissue.compute_sobel_mask(thumbnail.pixels)
    if isinstance(mask, str) and is_legacy:
        return compute_legacy_masks(thumbnail.pixels)
    if isinstance(mask, str):
        mask_mpp = thumbnail.pixel_size * slide_mpp
        has_finer_level = slide_mpp <= DETAIL_MPP < mask_mpp / 1.5
        detail_reader = partial(read_detail, reader, thumbnail, DETAIL_MPP / slide_mpp) if has_finer_level else None
        if not thumbnail.is_damaged:
            return tissue.compute_tissue_masks(thumbnail.pixels, mask_mpp, detail_reader)
        # Damaged blocks are flat like ink, so they are hidden. Their tiles must be tried, and reported.
        is_damaged = dilate_mask((thumbnail.pixels == DAMAGED_COLOUR).all(axis=2), 1)
        pixels = np.where(is_damaged[..., None], np.uint8(WHITE), thumbnail.pixels)
        tissue_mask, ink_mask = tissue.compute_tissue_masks(pixels, mask_mpp, detail_reader)
        return tissue_mask | is_damaged, ink_mask & ~is_damaged
    origin = thumbnail.origin - reader.get_scanned_area()[:2]  # QuPath's coordinates start at the scanned area
    annotated = rasterise_mask(mask, origin, thumbnail.pixel_size, thumbnail.pixels.shape, ignores_classes=is_legacy)
    if is_legacy:
        return annotated, np.zeros_like(annotated)
    tissue_mask, ink_mask = _compute_masks(reader, thumbnail, slide_mpp, "stain", tiling)
    return tissue_mask & annotated, ink_mask & annotated


def _fit_tiles(
    grid: TileGrid, start: Ints, end: Ints, thumbnail: Thumbnail, tissue_mask: Mask, ink_mask: Mask
) -> TileSet:
    """Place tiles to fit `tissue_mask`, clear of `ink_mask` and between `start` and `end` in the level's pixels."""
    from evoslide.slides.placement import compute_window_means, place_tiles

    step_count = int(np.clip(2 ** round(math.log2(grid.level0_side / thumbnail.pixel_size)), 1, MAX_STEPS_PER_SIDE))
    step = grid.side / step_count
    lattice_size = (end - start) * step_count // grid.side
    box = (np.array([start, start + lattice_size * step]) * grid.downsample - thumbnail.origin) / thumbnail.pixel_size
    tissue = _resample_mask(tissue_mask, box, lattice_size)

    is_allowed = np.zeros(tissue.shape, bool)
    is_allowed[: len(tissue) - step_count + 1, : tissue.shape[1] - step_count + 1] = True
    if ink_mask.any():
        ink = _resample_mask(ink_mask, box, lattice_size) / np.float32(255)
        is_allowed &= compute_window_means(ink, step_count) <= MAX_INK_FRACTION
    placement = place_tiles(tissue / np.float32(255), is_allowed, step_count, MIN_TISSUE_FRACTION)

    factor = grid.get_reduction_factor(0, 0)  # shifts are multiples of it, so that every tile is decoded alike
    coordinates = start + placement.positions[:, ::-1] * grid.side // (step_count * factor) * factor
    has_glass = placement.tissue_fractions < MIN_UNFILLED_FRACTION
    fill_masks = {
        (x, y): tissue[row : row + step_count, column : column + step_count].copy()
        for (x, y), (row, column) in zip(
            coordinates[has_glass].tolist(), placement.positions[has_glass].tolist(), strict=True
        )
    }
    return TileSet(replace(grid, fill_masks=fill_masks), coordinates, placement.tissue_fractions, placement.weights)


def _resample_mask(mask: Mask, box: Floats, size: Ints) -> Pixels:
    """Resample the area between the (x, y) corners `box` (2, 2) of `mask` to (width, height) `size`, from 0 to 255."""
    margin = max(0, math.ceil(max((box[1] - mask.shape[::-1]).max(), -box[0].min()))) + 1
    image = Image.fromarray(np.pad(mask, margin, "edge") * np.uint8(255))
    left, top, right, bottom = (box + margin).ravel().tolist()
    is_reduced = right - left >= 2 * size[0]
    resampling = Image.Resampling.BOX if is_reduced else Image.Resampling.BILINEAR
    return np.asarray(image.resize((int(size[0]), int(size[1])), resampling, (left, top, right, bottom)))
