"""Square-window filters for thumbnails. As sums of shifted slices, they are several times faster than SciPy's."""

from typing import Any

import numpy as np

from evoslide.utils.arrays import Floats, Ints, Mask, Pixels


def split_channels(pixels: Pixels) -> Ints:
    """Convert (..., 3) pixels to contiguous int16 planes (3, ...). NumPy is slow across a short last axis."""
    return np.moveaxis(pixels, -1, 0).astype(np.int16, order="C")


def reduce_windows(operation: np.ufunc, values: Any, radius: int) -> Any:
    """Reduce the window of `radius` around each pixel of `values` (..., height, width). Edge pixels are repeated."""
    height, width = values.shape[-2:]
    padded = np.pad(values, [(0, 0)] * (values.ndim - 2) + [(radius, radius)] * 2, "edge")
    rows = padded[..., :height, :].copy()
    for offset in range(1, 2 * radius + 1):
        operation(rows, padded[..., offset : offset + height, :], out=rows)
    result = rows[..., :width].copy()
    for offset in range(1, 2 * radius + 1):
        operation(result, rows[..., offset : offset + width], out=result)
    return result


def blur_image(values: Floats, radius: int) -> Floats:
    """Return the box blur of `values` (..., height, width)."""
    sums: Floats = reduce_windows(np.add, values, radius)
    sums /= (2 * radius + 1) ** 2
    return sums


def dilate_mask(mask: Mask, radius: int) -> Mask:
    return np.asarray(reduce_windows(np.logical_or, mask, radius))


def erode_mask(mask: Mask, radius: int) -> Mask:
    return np.asarray(reduce_windows(np.logical_and, mask, radius))


def select_components(mask: Mask, seeds: Mask) -> Mask:
    """Return the connected components of `mask` that contain one of `seeds`."""
    from scipy import ndimage

    labels, label_count = ndimage.label(mask)
    is_selected = np.zeros(label_count + 1, bool)
    is_selected[labels[seeds & mask]] = True
    return np.asarray(is_selected.take(labels))
