"""The shape and texture of a thumbnail's regions, from which ink is told from stain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from evoslide.slides.appearance import (
    BROWN_HUES,
    TEXTURE_RADIUS,
    Appearance,
    StainProfile,
    compute_hue,
    measure_texture,
    subtract_hues,
)
from evoslide.slides.background import DARK_OFFSET, DEFAULT_GLASS_LEVEL
from evoslide.slides.filters import blur_image, dilate_mask
from evoslide.utils.arrays import Mask, Pixels

type DetailReader = Callable[[int, int], Pixels | None]

MIN_INK_DENSITY = 0.1
MAX_GLASS_CHROMA, MAX_GLASS_ROUGHNESS = 0.02, 0.1  # fat is as pale as glass, but exceeds both
MIN_REGION_PIXELS = 24
MAX_REGIONS = 100  # of each colour class, largest first
MIN_STROKE_ELONGATION = 2.2  # area over squared width; a disc has about 0.4
MAX_SMOOTH_ROUGHNESS = 0.03
BROWN_ROUGHNESS_RATIO = 0.35  # scales that limit for brown regions, since dense DAB has little relative contrast
MIN_FINE_ROUGHNESS = 0.03  # of tissue, at a scale that resolves nuclei
PROBE_COUNT, MAX_SMOOTH_PROBES = 8, 1  # in a region of tissue
EDGE_ROUGHNESS = 0.12  # the roughness that pixelation gives an edge, relative to its contrast
MIN_SMOOTH_FRACTION = 0.3
MIN_OVERLAY_DENSITY, MAX_OVERLAY_ROUGHNESS = 1.6, 0.65  # of ink over tissue, relative to the tissue's
MIN_OVERLAY_MICRONS = 150  # the root of its area; smaller spots are nuclei and pigment
MIN_OVERLAY_WIDTH = 6  # pixels; the texture of a narrower region cannot be measured


@dataclass(frozen=True, eq=False)
class Region:
    """A connected set of pixels of one colour class, darker than its surroundings."""

    window: tuple[slice, ...]
    mask: Mask  # within `window`
    interior: Mask  # `mask` without the pixels whose texture is that of its edge
    hue: float | None  # None for grey
    width: int  # in pixels, where it is widest
    is_stroke: bool
    glass_fraction: float  # of its surroundings
    is_smooth: bool  # whether much of its interior has no texture
    is_faint: bool  # whether it is paler than the slide's tissue
    is_overlay: bool  # whether it is much denser than the slide's tissue, without more texture to match

    def has_hue_within(self, bounds: tuple[float, float]) -> bool:
        return self.hue is not None and bounds[0] < self.hue <= bounds[1]


class RegionAnalyser:
    """Measures the regions of one thumbnail against the `profile` of its tissue. It has `mpp` microns per pixel.

    Dense tissue can be smooth at that scale. `read_detail(row, column)` returns the slide around a pixel at a scale
    that resolves nuclei, and is used to confirm the smoothness of suspected ink.
    """

    def __init__(
        self, appearance: Appearance, profile: StainProfile, mpp: float, read_detail: DetailReader | None
    ) -> None:
        self._read_detail = read_detail
        self._mpp = mpp
        self._appearance = appearance
        self._profile = profile
        is_pale = appearance.density < min(MIN_INK_DENSITY, 0.4 * profile.density)
        self._is_glass = is_pale & (
            (appearance.chroma < MAX_GLASS_CHROMA) | (appearance.roughness < MAX_GLASS_ROUGHNESS)
        )
        self.max_roughness = min(MAX_SMOOTH_ROUGHNESS, 0.35 * profile.roughness)

    def is_textured_tissue(self, region: Region, min_isotropy: float = 0) -> bool:
        """Return whether a finer scale shows texture throughout `region`, other than that of tissue beneath ink.

        `min_isotropy` is the least median ratio of roughness to contrast, which is low for a dry pen's streaks.
        """
        if self._read_detail is None or region.width < MIN_OVERLAY_WIDTH or region.hue is None:
            return False
        points = np.argwhere(region.interior) + np.array([span.start for span in region.window])
        smooth_count, isotropies = 0, []
        for row, column in points[np.linspace(0, len(points) - 1, PROBE_COUNT + 2).astype(int)[1:-1]].tolist():
            if (pixels := self._read_detail(row, column)) is None:
                return False
            density = np.log((DEFAULT_GLASS_LEVEL + DARK_OFFSET) / (pixels + np.float32(DARK_OFFSET))).mean(axis=2)
            roughness, contrast = measure_texture(density.clip(0))
            isotropies.append(np.median(roughness / (contrast + 1e-6)))
            smooth_count += int(np.median(roughness - EDGE_ROUGHNESS * contrast) < MIN_FINE_ROUGHNESS)
            if smooth_count > MAX_SMOOTH_PROBES:
                return False
        is_isotropic = bool(np.median(isotropies) >= min_isotropy)
        return is_isotropic and not self._shows_tissue_beneath(region.window, region.interior, region.hue)

    def measure_regions(self, mask: Mask, is_grey: bool = False) -> Iterator[Region]:
        """Yield the larger components of `mask` that are darker than their surroundings, as a gland's lumen is not."""
        labels, _ = ndimage.label(mask, np.ones((3, 3)))
        areas = np.bincount(labels[mask], minlength=1)
        largest = np.argsort(-areas, kind="stable")[: min(MAX_REGIONS, np.count_nonzero(areas >= MIN_REGION_PIXELS))]
        windows = ndimage.find_objects(labels) if len(largest) else []
        margin = TEXTURE_RADIUS + 3
        for label in largest.tolist():
            window = grow_window(windows[label - 1], margin)
            region = labels[window] == label
            surroundings = dilate_mask(region, margin) & ~dilate_mask(region, margin - 1)
            density = self._appearance.density[window]
            if not surroundings.any() or np.median(density[region]) > np.median(density[surroundings]):
                yield self._describe_region(window, region, surroundings, is_grey)

    def _describe_region(self, window: tuple[slice, ...], mask: Mask, surroundings: Mask, is_grey: bool) -> Region:
        depths = ndimage.distance_transform_cdt(np.pad(mask, 1), "taxicab")[1:-1, 1:-1]
        width = 2 * int(depths.max())
        interior = depths >= min(TEXTURE_RADIUS + 2, np.quantile(depths[mask], 0.75))
        appearance, profile = self._appearance, self._profile
        hue, density, roughness, contrast = (
            values[window][interior]
            for values in (appearance.hue, appearance.density, appearance.roughness, appearance.contrast)
        )
        area = np.count_nonzero(mask)
        is_large = width >= MIN_OVERLAY_WIDTH and area * self._mpp**2 >= MIN_OVERLAY_MICRONS**2
        is_dense = np.median(density) > MIN_OVERLAY_DENSITY * profile.density
        lacks_texture = np.median(roughness) < MAX_OVERLAY_ROUGHNESS * profile.roughness
        is_stroke = bool(area >= MIN_STROKE_ELONGATION * width**2)
        glass_fraction = float(self._is_glass[window][surroundings].mean()) if surroundings.any() else 0
        region_hue = None if is_grey else float(np.median(hue))
        is_overlay = bool(is_dense and lacks_texture and is_large)
        if is_overlay and region_hue is not None:
            is_overlay = self._shows_tissue_beneath(window, interior, region_hue)
        is_brown = region_hue is not None and BROWN_HUES[0] < region_hue <= BROWN_HUES[1]
        max_roughness = self.max_roughness * (BROWN_ROUGHNESS_RATIO if is_brown else 1)
        return Region(
            window=window,
            mask=mask,
            interior=interior,
            hue=region_hue,
            width=width,
            is_stroke=is_stroke,
            glass_fraction=glass_fraction,
            is_smooth=bool(np.mean(roughness < max_roughness + EDGE_ROUGHNESS * contrast) > MIN_SMOOTH_FRACTION),
            is_faint=bool(np.median(density) < profile.density),
            is_overlay=is_overlay,
        )

    def _shows_tissue_beneath(self, window: tuple[slice, ...], interior: Mask, hue: float) -> bool:
        """Return whether a region's texture has the tissue's hue. A stain's texture has the region's own `hue`."""
        densities = self._appearance.densities[:, *window]
        details = (densities - blur_image(densities, 1))[:, interior]
        texture_hue = compute_hue((details * details.sum(axis=0)).sum(axis=1))
        return bool(abs(subtract_hues(texture_hue, hue)) > 0.35 * abs(subtract_hues(self._profile.hue, hue)))


def grow_window(window: tuple[slice, ...], margin: int) -> tuple[slice, ...]:
    return tuple(slice(max(0, span.start - margin), span.stop + margin) for span in window)
