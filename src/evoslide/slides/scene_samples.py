"""Questions about a scene that its metadata cannot answer, decided from a bounded sample of its pixels."""

import itertools
import math
from contextlib import suppress

import numpy as np

from evoslide.slides.canvas_reader import read_resampled
from evoslide.slides.description import compute_size_ratio
from evoslide.slides.reader import WHITE, DamagedRegionError, SlideReader
from evoslide.utils.arrays import Floats, Pixels

BLOCK_SIDE = 64
TISSUE_SEARCH_GRIDS = (12, 32, 80)  # blocks per axis; a finer grid is read only if the last one missed the tissue
MIN_TISSUE_SCORE = 20  # texture times the spread of chroma; the noise of glass scores under 5
POINT_COUNT = 12
FOCUS_PATCH_SIDE = 128
COMPARISON_PATCH_SIDE = 24
PLANE_COMPARISON_DOWNSAMPLE = 8  # coarse enough to hide defocus
MIN_GRADIENT_AGREEMENT = 0.65  # unrelated images give 0.5
DARK_LEVEL, BRIGHT_LEVEL, SPECIMEN_LEVEL = 40, 120, 180
MAX_GREY_CHROMA = 3
MIN_BRIGHT_FRACTION = 0.1
BACKGROUND_PATCH_SIDE = 16
MIN_BACKGROUND_FRACTION = 0.2


def sample_blocks(
    reader: SlideReader, blocks_per_axis: int = TISSUE_SEARCH_GRIDS[0], applies_alpha: bool = True
) -> tuple[Floats, Pixels]:
    """Read a grid of blocks from the coarsest level, without those that are damaged.

    Without `applies_alpha`, a fourth sample is ignored: writers store four fluorescence channels as RGBA.

    Returns:
        Their corners (blocks, 2) in that level's pixels, and their pixels (blocks, height, width, 3).
    """
    level = len(reader.level_sizes) - 1
    x, y, *size = (int(length / reader.get_downsample(level)) for length in reader.get_scanned_area())
    width, height = (int(np.clip(length, 1, BLOCK_SIDE)) for length in size)
    starts = [
        start + np.linspace(0, max(0, length - side), min(blocks_per_axis, length // side + 1)).astype(int)
        for start, length, side in zip((x, y), size, (width, height), strict=True)
    ]
    corners, blocks = [], []
    reader.applies_alpha = applies_alpha
    for top, left in itertools.product(starts[1].tolist(), starts[0].tolist()):
        with suppress(DamagedRegionError):
            blocks.append(reader.read_region(level, left, top, width, height))
            corners.append((left, top))
    reader.applies_alpha = True
    reader.clear_cache()
    if not blocks:
        raise ValueError("none of the sampled tiles can be decoded")
    return np.array(corners, float), np.stack(blocks)


def fit_white_level(reader: SlideReader, sample_type: str) -> None:
    """Set `reader.white_level` to the maximum of the bit depth that the samples use.

    A 16-bit file often holds 10, 12 or 14 bits, and its stated bit depth is too often the container's to be trusted.
    """
    bit_depths = list(range(16, 7, -1))
    if np.dtype(sample_type).kind == "f":
        bit_depths.append(1)  # values from 0 to 1
    while True:
        reader.white_level = white_level = 2 ** bit_depths.pop(0) - 1
        pixels = sample_blocks(reader, applies_alpha=False)[1].reshape(-1, 3)
        pixels = pixels[pixels.min(axis=1) < WHITE]  # missing tiles are white at any depth
        peak = (np.quantile(pixels, 0.999) if len(pixels) else WHITE) / WHITE * white_level
        # The true peak is within one step of `peak`. Try the least depth that certainly holds it, or else the next.
        step = white_level / WHITE
        bit_depths = [depth for depth in bit_depths if 2**depth >= peak - step / 2]
        if not bit_depths:
            return
        while len(bit_depths) > 1 and 2 ** bit_depths[1] >= peak + step:
            bit_depths.pop(0)


def has_dark_background(blocks: Pixels, is_rgb8: bool) -> bool:
    """Return whether `blocks` show light against darkness, as fluorescence does, and not stain against light.

    The test is lenient if `is_rgb8`, since that is how brightfield scanners store pixels.
    """
    brightest, darkest = blocks.max(axis=-1), blocks.min(axis=-1)
    bright_count = (darkest > BRIGHT_LEVEL).sum()
    if is_rgb8:
        return bool((brightest < DARK_LEVEL).mean() > 0.4 and bright_count < 0.02 * darkest.size)
    is_scanned = brightest > 0  # unscanned areas are often black
    dark_count = (is_scanned & (brightest < DARK_LEVEL)).sum()
    if bright_count <= max(dark_count, MIN_BRIGHT_FRACTION * is_scanned.sum()):
        return True
    # A camera's offset can make a dark background look bright, but it stays darker than the specimen.
    corners = blocks[:, :BACKGROUND_PATCH_SIDE, :BACKGROUND_PATCH_SIDE]
    patches = corners[corners.any(axis=-1).all(axis=(1, 2))]
    textures, means = _measure_texture(patches), patches.mean(axis=(1, 2, 3))
    is_background = textures < textures.max(initial=0) / 8
    if is_background.sum() <= MIN_BACKGROUND_FRACTION * len(patches):
        return False
    return bool(np.median(means[is_background]) < np.median(means[~is_background]) - 10)


def is_grey(blocks: Pixels) -> bool:
    """Return whether `blocks` show a specimen, but their channels differ by no more than noise or focus."""
    means = blocks.mean(axis=(1, 2))
    has_specimen = (blocks.max(axis=-1) < SPECIMEN_LEVEL).mean() > 0.02
    return bool(has_specimen and np.ptp(means, axis=-1).max() < MAX_GREY_CHROMA)


def find_sharpest(planes: list[SlideReader]) -> int:
    """Return the index of the plane that is sharpest on tissue. Each patch has the same weight."""
    energies = np.zeros((len(planes), POINT_COUNT))
    centre_index = len(planes) // 2
    points = _find_tissue_points(planes[centre_index])
    for index, reader in enumerate(planes):
        for point_index, point in enumerate(points):
            patch = _read_patch(reader, point, 1.0, FOCUS_PATCH_SIDE)
            energies[index, point_index] = _measure_texture(patch[None])[0] ** 2
        reader.clear_cache()
    scores = (energies / energies.max(axis=0).clip(1e-6)).sum(axis=1)
    return centre_index if scores[centre_index] == scores.max() else int(scores.argmax())


def shows_same_area(larger: SlideReader, smaller: SlideReader) -> bool:
    """Return whether `smaller` is a reduced copy of `larger` or, at the same size, another of its focal planes."""
    ratio = compute_size_ratio(larger.level_sizes[0], smaller.level_sizes[0])
    downsample = math.ceil(PLANE_COMPARISON_DOWNSAMPLE / ratio)
    products = []
    for point in _find_tissue_points(smaller):
        first = _read_patch(larger, point * ratio, downsample * ratio, COMPARISON_PATCH_SIDE).sum(axis=-1, dtype=int)
        second = _read_patch(smaller, point, downsample, COMPARISON_PATCH_SIDE).sum(axis=-1, dtype=int)
        products += [np.diff(first, axis=axis) * np.diff(second, axis=axis) for axis in (0, 1)]
    larger.clear_cache()
    smaller.clear_cache()
    signs = np.sign(np.concatenate([product[abs(product) > 9] for product in products]))
    return len(signs) > 0 and bool((signs > 0).mean() > MIN_GRADIENT_AGREEMENT)


def _measure_texture(blocks: Pixels) -> Floats:
    """Return, for each of `blocks`, the root mean square difference of green values two pixels apart (Brenner's)."""
    green = blocks[..., 1].astype(np.float32)
    differences = (green[:, 2:] - green[:, :-2], green[:, :, 2:] - green[:, :, :-2])
    return np.sqrt(sum((values**2).sum(axis=(1, 2)) for values in differences) / math.prod(green.shape[1:]))


def _find_tissue_points(reader: SlideReader) -> Floats:
    """Return level-0 points (points, 2): the most coloured pixel of each of the most coloured, textured blocks."""
    for blocks_per_axis in TISSUE_SEARCH_GRIDS:
        corners, blocks = sample_blocks(reader, blocks_per_axis)
        chroma = np.ptp(np.moveaxis(blocks, -1, 0).copy(), axis=0)  # NumPy is slow across a short last axis
        scores = _measure_texture(blocks) * chroma.std(axis=(1, 2))
        if (scores > MIN_TISSUE_SCORE).sum() >= 3 or max(reader.level_sizes[-1]) <= blocks_per_axis * BLOCK_SIDE:
            break
    indices = np.argsort(-scores, kind="stable")[:POINT_COUNT]
    indices = indices[scores[indices] >= scores.max() / 10]
    rows, columns = np.unravel_index(chroma[indices].reshape(len(indices), -1).argmax(axis=1), chroma.shape[1:])
    points = corners[indices] + np.column_stack([columns, rows])
    return points * reader.get_downsample(len(reader.level_sizes) - 1)


def _read_patch(reader: SlideReader, centre: Floats, downsample: float, side: int) -> Pixels:
    """Return `side` by `side` pixels at `downsample` around the level-0 point `centre`, or white if it is damaged."""
    max_corner = np.rint(np.divide(reader.level_sizes[0], downsample) - side).clip(0)
    x, y = np.rint(centre / downsample - side / 2).clip(0, max_corner).astype(int).tolist()
    patch = np.empty((side, side, 3), np.uint8)
    try:
        read_resampled(reader, patch, downsample, x, y)
    except DamagedRegionError:
        patch[:] = WHITE
    return patch
