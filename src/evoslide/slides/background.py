"""A slide's background, estimated from its thumbnail: tinted glass, uneven lighting and the scanner's padding."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from evoslide.slides.filters import dilate_mask, erode_mask, reduce_windows, select_components
from evoslide.utils.arrays import Floats, Ints, Mask

DEFAULT_GLASS_LEVEL = 245.0  # for an image that shows no glass
DARK_OFFSET = 8  # added to every channel, so that noise in dark pixels is not amplified by the logarithm
SAMPLES_PER_SIDE = 250
MAX_FLAT_RANGE = 3  # between neighbouring samples of the background, in channel values; noise is added to it
MIN_GLASS_LEVEL = 100
MIN_GLASS_CHANNEL_RATIO = 0.72  # the darkest channel over the brightest
MIN_GLASS_GREEN_RATIO = 0.91  # over the other channels; anything pinker is eosin
MIN_AREA_FRACTION = 0.003  # of the image, for one area of background
MIN_WHITE_PADDING_LEVEL, MAX_BLACK_PADDING_LEVEL = 253, 3
FIELD_SIGMA = 0.06  # the scale on which the glass colour may vary, as a fraction of the image's longer side


@dataclass(frozen=True)
class Background:
    densities: Floats  # (3, height, width): each pixel's optical density (natural logarithm) relative to the glass
    is_empty: Mask  # (height, width): featureless areas that are certainly background


def estimate_background(planes: Ints) -> Background:
    """Find the featureless pale areas of `planes` (3, height, width), and interpolate their colour over the image."""
    height, width = planes.shape[1:]
    step = max(1, round(max(height, width) / SAMPLES_PER_SIDE))
    samples = planes[:, ::step, ::step]
    is_empty = _find_empty_areas(samples)
    is_glass = is_empty & (samples.min(axis=0) < MIN_WHITE_PADDING_LEVEL)
    if is_glass.mean() < MIN_AREA_FRACTION:
        is_glass = is_empty
    log_levels = np.log(np.arange(256, dtype=np.float32) + DARK_OFFSET)
    densities = np.empty(planes.shape, np.float32)
    for channel, field in enumerate(_interpolate_glass(samples, is_glass)):
        log_field = Image.fromarray(np.log(field + DARK_OFFSET)).resize((width, height), Image.Resampling.BILINEAR)
        np.subtract(np.asarray(log_field), log_levels.take(planes[channel]), out=densities[channel])
    np.maximum(densities, 0, out=densities)
    if (is_black := planes.max(axis=0) <= MAX_BLACK_PADDING_LEVEL).any():
        densities[:, dilate_mask(select_components(is_black, _create_border(is_black.shape)), 2)] = 0
    return Background(densities, is_empty.repeat(step, axis=0).repeat(step, axis=1)[:height, :width])


def _create_border(shape: tuple[int, ...]) -> Mask:
    is_border = np.ones(shape, bool)
    is_border[1:-1, 1:-1] = False
    return is_border


def _find_empty_areas(samples: Ints) -> Mask:
    """Mark the background among the large areas that are flat and pale. Others may be colloid, mucin or faint tissue.

    The background is the brightest area, those at the image's border, and any that surrounds textured tissue.
    """
    darkest, brightest = samples.min(axis=0), samples.max(axis=0)
    is_pale = (darkest > MIN_GLASS_LEVEL) & (darkest > MIN_GLASS_CHANNEL_RATIO * brightest)
    is_pale &= 2 * samples[1] > MIN_GLASS_GREEN_RATIO * (samples[0] + samples[2])
    if not is_pale.any():
        return np.zeros_like(is_pale)
    ranges = (reduce_windows(np.maximum, samples, 1) - reduce_windows(np.minimum, samples, 1)).max(axis=0)
    is_unclipped = is_pale & (darkest < MIN_WHITE_PADDING_LEVEL)
    noise = min(float(np.quantile(ranges[is_unclipped], 0.2)), 6) if is_unclipped.any() else 0
    is_flat = ranges <= MAX_FLAT_RANGE + 1.5 * noise
    labels, _ = ndimage.label(erode_mask(is_flat & is_pale, 1))
    areas = np.bincount(labels.ravel())
    candidates = np.flatnonzero(areas[1:] >= MIN_AREA_FRACTION * labels.size) + 1
    if not len(candidates):
        return np.zeros_like(is_pale)
    is_selected = np.zeros(len(areas), bool)
    is_selected[candidates[ndimage.mean(darkest, labels, candidates).argmax()]] = True
    is_textured = dilate_mask(erode_mask(~is_flat, 3), 3)
    is_outside = ~ndimage.binary_fill_holes(is_textured)
    is_selected[labels[dilate_mask(is_textured, 3) & is_outside]] = True
    is_selected[labels[_create_border(labels.shape)]] = True
    return np.isin(labels, candidates[is_selected[candidates]])


def _interpolate_glass(samples: Ints, is_glass: Mask) -> Floats:
    """Return the glass colour at every sample: that of the nearest glass, smoothed."""
    if not is_glass.any():
        return np.full(samples.shape, DEFAULT_GLASS_LEVEL, np.float32)
    window = max(1, round(FIELD_SIGMA * max(is_glass.shape)))
    weights = ndimage.uniform_filter(is_glass.astype(np.float32), window)
    sums = ndimage.uniform_filter((samples * is_glass).astype(np.float32), window, axes=(1, 2))
    is_supported = weights >= 0.3 * weights.max()
    rows, columns = ndimage.distance_transform_edt(~is_supported, return_distances=False, return_indices=True)
    return np.asarray(ndimage.uniform_filter(sums[:, rows, columns] / weights[rows, columns], window, axes=(1, 2)))
