"""Finding pen ink and coverslip edges in a thumbnail.

Colour only nominates regions: those unlike the bulk of the slide's tissue. Blood and special stains are among them.
What decides is that ink lies on the coverslip: it adds density but no texture, it is drawn in strokes, and it runs on
over the glass.
"""

from collections.abc import Iterator

import numpy as np

from evoslide.slides.appearance import (
    BROWN_HUES,
    EOSIN_HUE,
    HAEMATOXYLIN_HUE,
    MIN_HUE_TOLERANCE,
    TEXTURE_RADIUS,
    Appearance,
    StainProfile,
    subtract_hues,
)
from evoslide.slides.filters import blur_image, dilate_mask
from evoslide.slides.regions import (
    MIN_INK_DENSITY,
    MIN_OVERLAY_DENSITY,
    MIN_OVERLAY_WIDTH,
    DetailReader,
    Region,
    RegionAnalyser,
    grow_window,
)
from evoslide.utils.arrays import Mask

MIN_GREY_DENSITY = 0.17
MAX_GREY_SATURATION = 0.5  # relative to the tissue's
MIN_HE_INK_PIXELS = 400  # for ink with a hue of H&E; smaller regions may be nuclei
MAX_STREAK_ISOTROPY = 0.6
MIN_FLAT_INK_DENSITY = 1.25  # of ink with the tissue's hue, relative to the tissue's
MAX_SAME_INK_HUE_DIFFERENCE = 20
MAX_SAME_INK_WIDTH_RATIO = 1.5
MAX_FRINGE_RADIUS, GREY_FRINGE_RADIUS = 24, 3  # pixels
CYAN_HUE = -100
BLOOD_HUES = 0, 62  # also dense eosin


class InkDetector:
    """Judges the regions of one thumbnail. The parameters are those of `RegionAnalyser`."""

    def __init__(
        self, appearance: Appearance, profile: StainProfile, mpp: float, read_detail: DetailReader | None
    ) -> None:
        self._appearance = appearance
        self._profile = profile
        self._analyser = RegionAnalyser(appearance, profile, mpp, read_detail)

    def find_ink(self) -> Mask:
        """Return the pixels under pen ink, a coverslip's edge or another object that is not tissue."""
        is_ink = np.zeros_like(self._appearance.is_coloured)
        regions = list(self._nominate_by_colour())
        on_glass = [region for region in regions if self._is_ink_on_glass(region)]
        samples = [region for region in on_glass if region.width >= MIN_OVERLAY_WIDTH]
        for region in regions:
            if region in on_glass or self._is_ink_on_tissue(region) or self._repeats_ink(region, samples):
                self._add_with_fringe(is_ink, region)
        if self._profile.is_textured:
            self._add_tissue_coloured_ink(is_ink, max((sample.width for sample in samples), default=0))
        return is_ink

    def _nominate_by_colour(self) -> Iterator[Region]:
        """Yield the regions that are grey, and those whose hue lies on either side of the tissue's."""
        appearance, profile = self._appearance, self._profile
        max_saturation = MAX_GREY_SATURATION * profile.saturation
        is_grey = appearance.saturation < max_saturation
        unsmoothed = appearance.densities  # smoothing gives a hairline the colour of the tissue beside it
        is_grey |= unsmoothed.min(axis=0) > (1 - max_saturation) * unsmoothed.max(axis=0)
        yield from self._analyser.measure_regions(is_grey & (appearance.density > MIN_GREY_DENSITY), is_grey=True)
        is_coloured = ~is_grey & (appearance.density > MIN_INK_DENSITY)
        offsets = subtract_hues(appearance.hue, profile.hue)
        upper = profile.hue_tolerance
        if HAEMATOXYLIN_HUE < profile.hue < EOSIN_HUE:
            upper = min(upper, max(EOSIN_HUE - profile.hue, MIN_HUE_TOLERANCE))
        yield from self._analyser.measure_regions(is_coloured & (offsets > upper))
        yield from self._analyser.measure_regions(is_coloured & (offsets < -profile.hue_tolerance))

    def _is_ink_on_glass(self, region: Region) -> bool:
        has_he_hue = region.has_hue_within((HAEMATOXYLIN_HUE, EOSIN_HUE))
        is_apart = region.glass_fraction > 0.7 and np.count_nonzero(region.mask) >= MIN_HE_INK_PIXELS
        if has_he_hue and not (is_apart or region.is_overlay):
            return False
        is_grey_or_green = region.hue is None or not region.has_hue_within((CYAN_HUE, BROWN_HUES[1]))
        is_unlike_tissue = region.is_stroke or is_grey_or_green or self._profile.is_textured
        min_glass_fraction = 0.7 if region.is_faint or region.width < MIN_OVERLAY_WIDTH else 0.2
        is_suspect = region.is_smooth and region.glass_fraction > min_glass_fraction and is_unlike_tissue
        return is_suspect and not self._analyser.is_textured_tissue(region)

    def _repeats_ink(self, region: Region, samples: list[Region]) -> bool:
        is_suspect = any(_is_same_ink(region, sample) for sample in samples)
        return is_suspect and (region.is_overlay or not self._analyser.is_textured_tissue(region, MAX_STREAK_ISOTROPY))

    def _is_ink_on_tissue(self, region: Region) -> bool:
        """Pools of blood and brown deposits are dense and smooth too, so they need more evidence."""
        if not (self._profile.is_textured and region.is_overlay) or region.has_hue_within(BROWN_HUES):
            return False
        return region.is_stroke or not region.has_hue_within(BLOOD_HUES)

    def _add_with_fringe(self, is_ink: Mask, region: Region) -> None:
        """Add `region` to `is_ink`, with the nearby pixels of its colour: the pen's faint streaks and blurred edge."""
        appearance, profile = self._appearance, self._profile
        radius = GREY_FRINGE_RADIUS if region.hue is None else min(region.width, MAX_FRINGE_RADIUS)
        window = grow_window(region.window, radius)
        is_near = np.zeros_like(is_ink)
        is_near[region.window] = region.mask
        if region.hue is None:
            is_alike = appearance.saturation[window] < 1.5 * MAX_GREY_SATURATION * profile.saturation
            is_alike &= appearance.density[window] > MIN_INK_DENSITY
        else:
            hues = appearance.hue[window]
            distances = np.abs(subtract_hues(hues, region.hue))
            is_alike = distances < np.minimum(
                0.5 * np.abs(subtract_hues(hues, profile.hue)), MAX_SAME_INK_HUE_DIFFERENCE
            )
            is_alike &= appearance.is_coloured[window]
        is_ink[window] |= is_near[window] | (dilate_mask(is_near[window], radius) & is_alike)

    def _add_tissue_coloured_ink(self, is_ink: Mask, pen_width: int) -> None:
        """Add to `is_ink` the marks whose hue is close to the tissue's. `pen_width` is that of the widest known ink.

        These are flat marks on glass, and dense ones on tissue that continue known ink or are bluer than any nuclei.
        """
        appearance = self._appearance
        min_density = max(MIN_INK_DENSITY, MIN_FLAT_INK_DENSITY * self._profile.density)  # above hyaline stroma
        is_flat = (appearance.roughness < self._analyser.max_roughness / 2) & (appearance.density > min_density)
        for region in self._analyser.measure_regions(is_flat & ~is_ink):
            if region.width >= MIN_OVERLAY_WIDTH and region.glass_fraction > (0.3 if region.is_stroke else 0.8):
                is_ink[region.window] |= dilate_mask(region.mask, TEXTURE_RADIUS)
                pen_width = max(pen_width, region.width + 2 * TEXTURE_RADIUS)
        blue_hues = -180, min(HAEMATOXYLIN_HUE, self._profile.hue - MIN_HUE_TOLERANCE)
        min_density = MIN_OVERLAY_DENSITY * self._profile.density
        is_dense = blur_image(appearance.density, TEXTURE_RADIUS) > min_density
        is_dense &= appearance.roughness < self._profile.roughness
        for region in self._analyser.measure_regions(is_dense & ~is_ink):
            is_pen_shaped = region.is_stroke and region.width <= 2 * pen_width
            continues_ink = is_pen_shaped and is_ink[region.window][dilate_mask(region.mask, 2)].any()
            if region.is_overlay and (continues_ink or region.has_hue_within(blue_hues)):
                is_ink[region.window] |= dilate_mask(region.mask, 1)


def _is_same_ink(region: Region, sample: Region) -> bool:
    """Return whether `region` is a streaky or faint mark of the pen that drew `sample`."""
    if region.hue is None or sample.hue is None:
        has_same_colour = region.hue is sample.hue
    else:
        has_same_colour = bool(abs(subtract_hues(region.hue, sample.hue)) < MAX_SAME_INK_HUE_DIFFERENCE)
    if region.hue is None and region.is_stroke and region.width <= MIN_OVERLAY_WIDTH:
        return has_same_colour  # a crack
    is_mark = region.glass_fraction > 0.5 or (region.is_stroke and not region.is_faint and region.glass_fraction > 0.1)
    is_narrow = region.width <= MAX_SAME_INK_WIDTH_RATIO * sample.width
    return has_same_colour and ((is_mark and is_narrow) or region.is_overlay)
