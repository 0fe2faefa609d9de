"""The fixed colour rules of release 0.1.0. Its models need these exact tiles, so nothing here may change."""

from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from evoslide.slides.filters import split_channels
from evoslide.utils.arrays import Floats, Ints, Mask, Pixels

MIN_STAIN_DENSITY = 0.035  # the smallest difference between the channels' optical densities that counts as stain
DEFAULT_GLASS_LEVEL = 245.0


def _estimate_glass_colour(thumbnail: Pixels) -> Floats:
    """Return the brightest common RGB colour that is not a stain. Pure white is ignored as a scanner's padding."""
    sample = split_channels(thumbnail.reshape(-1, 3)[:: 1 + thumbnail.size // 300_000])
    red, green, blue = sample
    darkest = sample.min(axis=0)
    is_padding = darkest == 255
    is_pale = (darkest > 170) & (sample.max(axis=0) - darkest < 25) & ~is_padding
    is_glass = is_pale & (2 * green >= red + blue - 8)
    if is_glass.mean() < 0.01 and is_padding.mean() < 0.01:
        is_glass = is_pale & (green > 225)
    if is_glass.mean() < 0.01:
        return np.full(3, DEFAULT_GLASS_LEVEL)
    is_bright = green >= np.quantile(green[is_glass], 0.7)
    return np.median(sample[:, is_glass & is_bright], axis=1)


def detect_pen_colours(planes: Any, only_vivid_blue: bool) -> Any:
    """Mark the pixels that have a green, black or blue marker's colour.

    `planes` is a signed NumPy array or torch tensor of shape (3, ...). Only vivid blue is beyond every stain.
    """
    red, green, blue = planes
    is_green = (green > red + 35) & (green > blue - 10)
    is_dark = (red < 70) & (green < 70) & (blue < 70)
    is_neutral = (abs(red - green) < 20) & (abs(red - blue) < 20) & (abs(green - blue) < 20)
    red_margin, green_margin = (125, 70) if only_vivid_blue else (80, 30)
    is_blue = (blue > red + red_margin) & (blue > green + green_margin)
    is_blue &= green > red - 6  # haematoxylin, however strong, absorbs more green than red
    return is_green | (is_dark & is_neutral) | is_blue


def compute_legacy_masks(thumbnail: Pixels) -> tuple[Mask, Mask]:
    """Return the tissue mask and the ink mask. Tissue is whatever differs in hue from the glass and is not ink.

    The threshold is fixed, because an adaptive one such as Otsu's moves when ink or a dark region is present.
    """
    planes = split_channels(thumbnail)
    glass = _estimate_glass_colour(thumbnail).astype(np.float32)[:, None, None]
    density = np.log((glass + 1) / (_smooth_planes(planes) + np.float32(1)))
    is_coloured = np.ptp(density, axis=0) > MIN_STAIN_DENSITY + 0.05 * density.min(axis=0)
    is_stained = is_coloured & (density.max(axis=0) > MIN_STAIN_DENSITY)
    is_stroke = _blur_mask(detect_pen_colours(planes, only_vivid_blue=True), 1) > 127
    is_ink = _blur_mask(is_stroke, 2) > 0  # dilated, since a stroke's blurred edge resembles tissue
    return is_stained & ~is_ink, is_ink


def _blur_mask(mask: Mask, radius: int) -> Pixels:
    """Return the box blur of `mask`, from 0 to 255."""
    grey = mask.view(np.uint8) * np.uint8(255)
    return np.asarray(Image.fromarray(grey).filter(ImageFilter.BoxBlur(radius))) if mask.any() else grey


def _smooth_planes(planes: Ints) -> Ints:
    """Filter (3, height, width) planes with the kernel (1, 2, 1) / 4, horizontally and then vertically."""
    planes = np.pad(planes, ((0, 0), (1, 1), (1, 1)), "edge")
    planes = (planes[:, :, :-2] + 2 * planes[:, :, 1:-1] + planes[:, :, 2:] + 2) >> 2
    return (planes[:, :-2] + 2 * planes[:, 1:-1] + planes[:, 2:] + 2) >> 2
