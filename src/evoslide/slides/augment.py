"""OKEN's tile augmentation: flips, rotations, a crop, lens distortions and colour jitter."""

import numpy as np
from PIL import Image, ImageEnhance

from evoslide.utils.arrays import Pixels

MESH_SIZE = 8  # cells per side of the mesh that approximates the distortions


def augment_tile(tile: Pixels, rng: np.random.Generator) -> Pixels:
    """Return a random view of a square RGB tile, with the same shape."""
    flipped = tile[:, :: rng.choice([1, -1])]
    rotated = np.rot90(flipped, int(rng.integers(4)))
    image = _warp_image(Image.fromarray(np.ascontiguousarray(rotated)), rng)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.8, 1.2))
    return np.asarray(_shift_hue(image, rng.uniform(-0.05, 0.05)))


def _shift_hue(image: Image.Image, turns: float) -> Image.Image:
    hue, saturation, value = image.convert("HSV").split()
    lookup_table = (np.arange(256) + round(255 * turns)) % 256
    return Image.merge("HSV", [hue.point(lookup_table.tolist()), saturation, value]).convert("RGB")


def _warp_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply four to seven local lens distortions and a central crop to 80-100 %, in one resampling."""
    edges = np.linspace(0, image.width, MESH_SIZE + 1).round().astype(int)
    points = np.stack(np.meshgrid(edges, edges), axis=-1) / image.width
    for centre in rng.random((rng.integers(4, 8), 2)):
        radius = rng.uniform(0.1, 0.25)
        falloff = np.exp(-(((points - centre) / radius) ** 2).sum(axis=-1, keepdims=True))
        points = points + (points - centre) * falloff * rng.uniform(-0.3, 0.3)
    points = (0.5 + (points - 0.5) * rng.uniform(0.8, 1)).clip(0, 1) * image.width

    mesh = []
    for row, column in np.ndindex(MESH_SIZE, MESH_SIZE):
        target_box = edges[column], edges[row], edges[column + 1], edges[row + 1]
        source_corners = points[[row, row + 1, row + 1, row], [column, column, column + 1, column + 1]]
        mesh.append((target_box, source_corners.ravel().tolist()))
    return image.transform(image.size, Image.Transform.MESH, mesh, Image.Resampling.BILINEAR)
