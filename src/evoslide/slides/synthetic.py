"""Synthetic slides for the demo and the tests. They imitate no real disease."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFilter

from evoslide.utils.arrays import Floats, Pixels

GLASS_COLOUR = (243, 242, 244)
STROMA_COLOUR = (228, 168, 200)
NUCLEUS_COLOUR = (95, 60, 145)
PATTERNS = ("glands", "sheets", "fibres")
PIXELS_PER_CLUSTER = 3000


def draw_tissue(pattern: str, width: int, height: int, rng: np.random.Generator) -> Pixels:
    """Draw an irregular section at 1 um/px: stroma with regions of `pattern`, on glass. Return (height, width, 3)."""
    tint = rng.normal(0, 5, 3)
    stroma = STROMA_COLOUR + tint + 9 * _generate_smooth_noise(width, height, width // 12, rng)[..., None]
    image = Image.fromarray(stroma.clip(0, 255).astype(np.uint8))

    draw = ImageDraw.Draw(image)
    lesion_score = _generate_smooth_noise(width, height, 4, rng)
    threshold = np.quantile(lesion_score[::8, ::8], 0.35)
    centres = rng.random((width * height // PIXELS_PER_CLUSTER, 2)) * (width, height)
    for x, y in centres.astype(int).tolist():
        _draw_cluster(draw, pattern if lesion_score[y, x] > threshold else "fibres", x, y, tint, rng)

    radius = np.hypot(np.linspace(-1, 1, width), np.linspace(-1, 1, height)[:, None])
    is_tissue = radius + 0.07 * _generate_smooth_noise(width, height, 7, rng) < 0.88
    tissue = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)))
    pixels = np.where(is_tissue[..., None], tissue, np.array(GLASS_COLOUR, np.uint8))
    sensor_noise = rng.integers(-3, 4, (height, width, 1), np.int16)
    return (pixels + sensor_noise).clip(0, 255).astype(np.uint8)


def _generate_smooth_noise(width: int, height: int, grid_size: int, rng: np.random.Generator) -> Floats:
    """Interpolate a `grid_size` by `grid_size` grid of Gaussian noise to (height, width)."""
    noise = Image.fromarray(rng.standard_normal((grid_size, grid_size)).astype(np.float32))
    return np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC))


def _sample_nuclei(pattern: str, rng: np.random.Generator) -> list[tuple[float, float, float, float]]:
    """Return one cluster's nuclei: each one's (x, y) offset from the centre, and (x, y) half of its long axis."""
    if pattern == "glands":
        angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        ring = np.column_stack([np.cos(angles), np.sin(angles)])
        return [tuple(row) for row in np.column_stack([ring * rng.uniform(20, 28), ring * 3]).tolist()]
    if pattern == "sheets":
        return [(*rng.normal(0, 18, 2), *rng.normal(0, 1.5, 2)) for _ in range(26)]
    angle = rng.uniform(0, np.pi)
    half_axis = 9 * np.array([np.cos(angle), np.sin(angle)])
    return [(*rng.normal(0, 24, 2), *half_axis) for _ in range(7)]


def _draw_cluster(
    draw: ImageDraw.ImageDraw, pattern: str, x: int, y: int, tint: Floats, rng: np.random.Generator
) -> None:
    if pattern == "glands":
        draw.ellipse((x - 17, y - 17, x + 17, y + 17), GLASS_COLOUR)
    colour = tuple(int(value) for value in rng.normal(0, 8) + tint + np.array(NUCLEUS_COLOUR))
    for x_offset, y_offset, x_axis, y_axis in _sample_nuclei(pattern, rng):
        centre_x, centre_y = x + x_offset, y + y_offset
        if pattern != "fibres":
            draw.ellipse((centre_x - 4, centre_y - 4, centre_x + 4, centre_y + 4), colour)
        draw.line((centre_x - x_axis, centre_y - y_axis, centre_x + x_axis, centre_y + y_axis), colour, 3)


def write_slide(path: Path, pixels: Pixels, mpp: float | None, downsamples: tuple[int, ...] = (1, 4)) -> None:
    """Write `pixels` as a tiled JPEG TIFF with one level for each of `downsamples`. `mpp` None states no scale."""
    image = Image.fromarray(pixels)
    with tifffile.TiffWriter(path) as file:
        for factor in downsamples:
            tags: dict[str, Any] = {"subfiletype": int(factor > 1), "metadata": None}
            if mpp:
                tags |= {"resolution": (1e4 / mpp / factor,) * 2, "resolutionunit": "centimeter"}
            file.write(np.asarray(image.reduce(factor)), tile=(256, 256), compression="jpeg", **tags)
