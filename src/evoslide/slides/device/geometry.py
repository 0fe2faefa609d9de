"""Cropping tiles out of decoded segments and resizing them, for batches of (count, 3, height, width) uint8 images."""

from functools import lru_cache

import torch
from torch import Tensor

from evoslide.slides.resizing import compute_bands

BAND_SIZE = 32  # wider than on the host, since each band is a kernel launch


def crop_tiles(segments: Tensor, segment_indices: Tensor, corners: Tensor, side: int) -> Tensor:
    """Return the tiles (tiles, 3, side, side) that a `CompressedTiles` describes, from its decoded `segments`."""
    _, _, height, width = segments.shape
    tile_indices = torch.arange(len(corners), device=segments.device)
    channels = torch.arange(3, device=segments.device)

    # First gather whole rows of segments, eight bytes at a time, into one strip for each tile.
    y = corners[:, 1:] + torch.arange(side, device=segments.device)
    row_segments = segment_indices[tile_indices[:, None], y // height]  # (tiles, side, columns)
    row_indices = (3 * row_segments[:, None] + channels[:, None, None]) * height + (y % height)[:, None, :, None]
    rows = segments.reshape(-1, width)
    strips = (rows.view(torch.int64) if width % 8 == 0 else rows)[row_indices].view(torch.uint8).flatten(3)

    windows = strips.unfold(3, side, 1)  # a view: (tiles, 3, side, x offsets, side)
    return windows[tile_indices, :, :, corners[:, 0]]


@lru_cache(maxsize=16)
def _upload_bands(input_size: int, output_size: int, device: torch.device) -> list[tuple[slice, Tensor]]:
    bands = compute_bands(input_size, output_size, 1, BAND_SIZE)
    return [(band.source, torch.tensor(band.weights, device=device)) for band in bands]


def _round_in_place(values: Tensor) -> Tensor:
    return values.add_(0.5).clamp_(0, 255).floor_()


def resize_tiles(tiles: Tensor, side: int) -> Tensor:
    """Resize square tiles to (tiles, 3, side, side) with the arithmetic of `resize_tile`."""
    if tiles.shape[-1] == side:
        return tiles
    bands = _upload_bands(tiles.shape[-1], side, tiles.device)
    values = tiles.to(torch.float32, memory_format=torch.contiguous_format)
    values = _round_in_place(torch.cat([values[..., source] @ weights.T for source, weights in bands], dim=-1))
    values = _round_in_place(torch.cat([weights @ values[..., source, :] for source, weights in bands], dim=-2))
    return values.to(torch.uint8)
