"""Tissue and ink masks of a slide's thumbnail."""

import numpy as np
from scipy import ndimage

from evoslide.slides.appearance import (
    Appearance,
    StainProfile,
    estimate_stain_profile,
    measure_appearance,
    subtract_hues,
)
from evoslide.slides.background import estimate_background
from evoslide.slides.filters import (
    blur_image,
    dilate_mask,
    erode_mask,
    reduce_windows,
    select_components,
    split_channels,
)
from evoslide.slides.ink import InkDetector
from evoslide.slides.regions import DetailReader
from evoslide.utils.arrays import Floats, Mask, Pixels

MIN_FAINT_CHROMA = 0.008  # of fat and oedema, which must have the tissue's hue and adjoin it
MAX_FAINT_HUE_DIFFERENCE = 50
MAX_TINT_CHROMA = 0.1
MIN_GREY_TISSUE_DENSITY = 0.12  # of a silver stain, or of DAB beside haematoxylin
MAX_GAP_MICRONS = 100  # narrower spaces, such as fat cells and glands, belong to the tissue
MAX_HOLE_MICRONS = 250  # likewise enclosed spaces with less area than a square of this side
MIN_OPEN_GLASS_MICRONS = 40  # a gap of this width is glass if it leads to the background
MAX_GAP_RADIUS = 12  # pixels
EDGE_RADIUS = 2  # pixels; the blur of an edge in the thumbnail


def compute_tissue_masks(thumbnail: Pixels, mpp: float, read_detail: DetailReader | None = None) -> tuple[Mask, Mask]:
    """Return the tissue mask and the ink mask of a `thumbnail` (height, width, 3) with `mpp` microns per pixel.

    Tissue is what differs from the slide's own background and is not ink, with the small spaces within it. For
    `read_detail`, see `RegionAnalyser`.
    """
    background = estimate_background(split_channels(thumbnail))
    appearance = measure_appearance(background.densities)
    profile = estimate_stain_profile(appearance)
    is_ink = dilate_mask(InkDetector(appearance, profile, mpp, read_detail).find_ink(), 1)
    is_excluded = background.is_empty | dilate_mask(is_ink, EDGE_RADIUS)
    is_stained = _find_stained(appearance, profile, is_excluded)
    is_tissue = _fill_spaces(is_stained, mpp) & ~_find_open_glass(is_stained, background.is_empty, mpp)
    return _trim_blurred_edges(is_tissue, appearance.density) & ~is_ink, is_ink


def _find_stained(appearance: Appearance, profile: StainProfile, is_excluded: Mask) -> Mask:
    min_density = min(MIN_GREY_TISSUE_DENSITY, 0.6 * profile.density)
    is_grey_tissue = (appearance.density > min_density) & (appearance.roughness > 0.5 * profile.roughness)
    is_stained = (
        appearance.is_coloured | dilate_mask(blur_image(is_grey_tissue.astype(np.float32), 3) > 0.85, 3)
    ) & ~is_excluded
    has_tissue_hue = np.abs(subtract_hues(appearance.hue, profile.hue)) < MAX_FAINT_HUE_DIFFERENCE
    is_faint = (appearance.chroma > MIN_FAINT_CHROMA) & has_tissue_hue & (appearance.saturation > 0.2) & ~is_excluded
    if profile.is_textured:  # then what is both pale and smooth is a shadow, a halo or mounting medium
        is_stained &= (appearance.chroma > MAX_TINT_CHROMA) | (appearance.roughness > 0.3 * profile.roughness)
        is_faint &= appearance.roughness > np.maximum(0.6 * profile.roughness, 0.25 * appearance.contrast)
    return select_components(is_stained | is_faint, erode_mask(is_stained, 1))


def _fill_spaces(is_stained: Mask, mpp: float) -> Mask:
    radius = int(np.clip(round(MAX_GAP_MICRONS / 2 / mpp), 1, MAX_GAP_RADIUS))
    padded = np.pad(is_stained, radius)
    is_tissue = erode_mask(dilate_mask(np.pad(padded, 1), radius), radius)[
        radius + 1 : -radius - 1, radius + 1 : -radius - 1
    ]
    labels, _ = ndimage.label(np.pad(~is_tissue, 1, constant_values=True))
    is_small = np.bincount(labels.ravel()) < (MAX_HOLE_MICRONS / mpp) ** 2
    is_small[labels[0, 0]] = False
    return np.asarray(is_tissue | is_small.take(labels[1:-1, 1:-1]))


def _find_open_glass(is_stained: Mask, is_empty: Mask, mpp: float) -> Mask:
    """Mark the glass that adjoins the background `is_empty`, such as that between two cores that lie close together."""
    radius = int(np.clip(round(MIN_OPEN_GLASS_MICRONS / 2 / mpp), 1, MAX_GAP_RADIUS))
    return dilate_mask(select_components(erode_mask(~is_stained, radius), is_empty), radius)


def _trim_blurred_edges(is_tissue: Mask, density: Floats) -> Mask:
    """Remove the pixels near the outline that are much paler than their neighbours: they are mostly glass."""
    is_pale = density < 0.3 * reduce_windows(np.maximum, density, EDGE_RADIUS)
    return is_tissue & (erode_mask(is_tissue, EDGE_RADIUS) | ~is_pale)


def compute_sobel_mask(thumbnail: Pixels) -> tuple[Mask, Mask]:
    """Return OKEN's tissue mask, and an empty ink mask: the gradient over Otsu's threshold, opened and filled."""
    grey = thumbnail.mean(axis=2, dtype=np.float32)
    magnitude = np.hypot(ndimage.sobel(grey, 0), ndimage.sobel(grey, 1))
    gradient = np.sqrt(ndimage.uniform_filter(magnitude, 3).clip(0))
    mask = gradient > max(_compute_otsu_threshold(gradient), 2)
    return ndimage.binary_fill_holes(ndimage.binary_opening(mask)), np.zeros_like(mask)


def _compute_otsu_threshold(values: Floats) -> float:
    counts, edges = np.histogram(values, 256)
    count_below, sum_below = np.cumsum(counts)[:-1], np.cumsum(counts * edges[1:])
    separation = (sum_below[:-1] * counts.sum() - sum_below[-1] * count_below) ** 2
    between_class_variance = separation / np.maximum(count_below * (counts.sum() - count_below), 1)
    return float(edges[between_class_variance.argmax() + 1])
