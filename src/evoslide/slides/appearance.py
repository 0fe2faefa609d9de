"""Each thumbnail pixel's colour and texture, and those of the slide's own tissue."""

from dataclasses import dataclass

import numpy as np

from evoslide.slides.filters import blur_image, dilate_mask, erode_mask
from evoslide.utils.arrays import Floats, Mask

MIN_STAIN_CHROMA = 0.035  # a fixed threshold, since an adaptive one moves when ink or a dark region is present
NEUTRAL_CHROMA_RATIO = 0.07  # the chroma that a grey object may have, relative to its density
TEXTURE_RADIUS = 2
MIN_TISSUE_ROUGHNESS = 0.025
MIN_TEXTURED_PIXELS = 60
HAEMATOXYLIN_HUE, EOSIN_HUE = -58.0, 34.0
BROWN_HUES = 62, 130  # DAB, melanin and haemosiderin
MIN_HUE_TOLERANCE, MAX_HUE_TOLERANCE = 13.0, 45.0
MAX_PROFILE_SAMPLES = 50_000


@dataclass(frozen=True)
class Appearance:
    """Arrays of shape (height, width), computed from optical densities.

    Attributes:
        densities: Those densities, of shape (3, height, width).
        density: The mean of the channels' densities.
        chroma: The difference between the largest and the smallest of them.
        hue: In degrees. 0 absorbs green (magenta), 120 absorbs blue (yellow), and -120 absorbs red (cyan).
        saturation: `chroma` over the largest density. 0 is grey.
        roughness: The gradient in the direction where it is weakest, over the density. An edge or a streak has none.
        contrast: The same in the direction where it is strongest.
        is_coloured: Whether the pixel differs in hue from the glass.
    """

    densities: Floats
    density: Floats
    chroma: Floats
    hue: Floats
    saturation: Floats
    roughness: Floats
    contrast: Floats
    is_coloured: Mask


@dataclass(frozen=True)
class StainProfile:
    """The bulk of a slide's tissue. The defaults describe H&E, for a slide with no textured area."""

    hue: float = (HAEMATOXYLIN_HUE + EOSIN_HUE) / 2
    hue_tolerance: float = (EOSIN_HUE - HAEMATOXYLIN_HUE) / 2
    saturation: float = 0.55
    density: float = 0.5
    roughness: float = 0.1
    is_textured: bool = False


def subtract_hues(hues: Floats | float, reference: float) -> Floats:
    """Return `hues` less `reference`, from -180 to 180 degrees."""
    differences = np.asarray(hues) - np.float32(reference)
    return np.asarray(differences - 360 * np.rint(differences / 360))


def compute_hue(densities: Floats) -> Floats:
    """Return the hue of `densities` (3, ...), as `Appearance` defines it."""
    red, green, blue = densities
    return np.asarray(np.arctan2(3**0.5 * (blue - red), 2 * green - red - blue) * np.float32(180 / np.pi))


def measure_appearance(densities: Floats) -> Appearance:
    """Describe each pixel of `densities` (3, height, width)."""
    smoothed = blur_image(densities, 1)
    smallest, largest = smoothed.min(axis=0), smoothed.max(axis=0)
    chroma = largest - smallest
    density = densities.mean(axis=0)
    roughness, contrast = measure_texture(density)
    return Appearance(
        densities=densities,
        density=density,
        chroma=chroma,
        hue=compute_hue(smoothed),
        saturation=chroma / (largest + 1e-3),
        roughness=roughness,
        contrast=contrast,
        is_coloured=chroma > MIN_STAIN_CHROMA + NEUTRAL_CHROMA_RATIO * smallest,
    )


def measure_texture(density: Floats) -> tuple[Floats, Floats]:
    """Return the roots of the structure tensor's two eigenvalues, relative to the local density."""
    padded = np.pad(density, 1, "edge")
    x, y = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    xx, yy, xy, scale = (blur_image(values, TEXTURE_RADIUS) for values in (x * x, y * y, x * y, density))
    mean, spread = (xx + yy) / 2, np.sqrt(np.square(xx - yy) / 4 + np.square(xy))
    scale = 2 * (scale + 0.02)  # the differences span two pixels
    return np.sqrt(np.abs(mean - spread)) / scale, np.sqrt(mean + spread) / scale


def estimate_stain_profile(appearance: Appearance) -> StainProfile:
    """Describe the commonest colour among the textured pixels. H&E is preferred, since ink may outweigh a biopsy."""
    is_solid = erode_mask(appearance.is_coloured, TEXTURE_RADIUS + 2)
    is_bulk = is_solid & ~dilate_mask(appearance.roughness < MIN_TISSUE_ROUGHNESS, 1)
    indices = np.flatnonzero(is_bulk)
    if len(indices) < max(MIN_TEXTURED_PIXELS, 0.01 * np.count_nonzero(is_solid)):
        return StainProfile()
    indices = indices[:: 1 + len(indices) // MAX_PROFILE_SAMPLES]
    hues = appearance.hue.take(indices)
    counts, edges = np.histogram(hues, 24, (-180, 180))
    centres = (edges[1:] + edges[:-1]) / 2
    mode = centres[np.argmax(counts * np.where((centres > HAEMATOXYLIN_HUE) & (centres < EOSIN_HUE), 5, 1))]
    offsets = subtract_hues(hues, mode)
    is_near = np.abs(offsets) < MAX_HUE_TOLERANCE
    lower, median, upper = np.quantile(offsets[is_near], [0.25, 0.5, 0.75])
    saturation, density, roughness = (
        float(np.median(values.take(indices[is_near])))
        for values in (appearance.saturation, appearance.density, appearance.roughness)
    )
    tolerance = float(np.clip(1.7 * (upper - lower), MIN_HUE_TOLERANCE, MAX_HUE_TOLERANCE))
    return StainProfile(float(mode + median), tolerance, saturation, density, roughness, is_textured=True)
