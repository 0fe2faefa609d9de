"""The checks of slides/tile_quality.py for batches of (tiles, 3, side, side) uint8 tiles."""

import torch
from torch import Tensor

from evoslide.slides import tile_quality as host
from evoslide.slides.legacy_mask import detect_pen_colours
from evoslide.slides.tile_quality import TileStatus


def check_tiles(tiles: Tensor, checks_ink: bool = True) -> Tensor:
    """Return each tile's `TileStatus`. `checks_ink` is `TileGrid.checks_ink`."""
    statuses = torch.where(_detect_blur(tiles), int(TileStatus.BLURRED), int(TileStatus.SHARP))
    return statuses.masked_fill_(_detect_ink(tiles), int(TileStatus.INKED)) if checks_ink else statuses


def _detect_ink(tiles: Tensor) -> Tensor:
    block_count = tiles.shape[-1] // host.INK_BLOCK_SIDE
    side, step = block_count * host.INK_BLOCK_SIDE, host.INK_SAMPLE_STEP
    samples_per_block = host.INK_BLOCK_SIDE // step
    sample = tiles[..., :side:step, :side:step].to(torch.int16).transpose(0, 1)
    blocks = sample.reshape(3, len(tiles), block_count, samples_per_block, block_count, samples_per_block)

    # The variance is compared in integers, so that rounding cannot differ from the host's.
    sample_count = samples_per_block**2
    scaled_variance = sample_count * blocks.int().square().sum(dim=(3, 5)) - blocks.sum(dim=(3, 5)).square()
    is_flat = scaled_variance.amax(dim=0) < (sample_count * host.MAX_FLAT_STD) ** 2
    is_pen = detect_pen_colours(blocks, only_vivid_blue=False).all(dim=(2, 4))
    ink_fraction = (is_flat & is_pen).double().mean(dim=(1, 2))
    pen_fraction = is_pen.double().mean(dim=(1, 2))
    return ink_fraction > (host.MIN_FLAT_FRACTION * pen_fraction).clamp(min=host.MIN_INK_FRACTION)


def _detect_blur(tiles: Tensor) -> Tensor:
    step = host.BLUR_STEP
    rows = tiles[:, 1, ::step].float()
    fine_detail = (rows[..., 2:] - 2 * rows[..., 1:-1] + rows[..., :-2]).abs().mean(dim=(1, 2))
    coarse_detail = (rows[..., step:] - rows[..., :-step]).abs().mean(dim=(1, 2))
    return fine_detail < host.MIN_DETAIL_RATIO * coarse_detail


def compute_cellularities(tiles: Tensor) -> Tensor:
    """Return the fraction of each tile's pixels that are haematoxylin-positive."""
    densities = torch.tensor(host.OPTICAL_DENSITIES, device=tiles.device)[tiles[..., ::2, ::2].int()]
    weights = torch.tensor(host.HAEMATOXYLIN_WEIGHTS, device=tiles.device)
    haematoxylin = (densities * weights[:, None, None]).sum(dim=1)
    return (haematoxylin > host.MIN_HAEMATOXYLIN_DENSITY).double().mean(dim=(1, 2))
