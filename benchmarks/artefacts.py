"""The tissue mask on real images with pen ink or a coverslip's edge, against their authors' masks."""

import time

import numpy as np
from PIL import Image

from benchmarks.measurement import print_result
from evoslide.slides.filters import dilate_mask
from evoslide.slides.formats import open_slide
from evoslide.slides.tiling import MASK_MPP, MAX_MASK_PIXELS, find_tiles
from evoslide.slides.tissue import compute_tissue_masks

NAMES = ("pen_red", "pen_green", "pen_black", "coverslip_edge")
TILE_SIDE = 14  # 224 um, if the images have `MASK_MPP`; they state no scale
NEAR_RADIUS, FAR_RADIUS = 14, 60  # pixels from the marks, between which tissue counts as beside them


def cover_with_tiles(path, tiling):
    """Return the pixels of the image at `path` that lie in one of its tiles."""
    reader = open_slide(path)
    is_covered = np.zeros(reader.level_sizes[0][::-1], bool)
    for x, y in find_tiles(reader, MASK_MPP, MASK_MPP, TILE_SIDE, "stain", tiling).coordinates:
        is_covered[y : y + TILE_SIDE, x : x + TILE_SIDE] = True
    return is_covered


def bench_marks(data, work):
    """Measure the marked pixels that are left out, and the clearly pink or purple ones beside them that are kept."""
    for name in NAMES:
        path = data / "artefacts" / f"{name}.png"
        pixels, is_marked = np.asarray(Image.open(path)), np.asarray(Image.open(path.with_stem(f"{name}_mask"))) > 0
        red, green, blue = np.moveaxis(pixels, -1, 0).astype(int)
        is_stained = (np.minimum(red, blue) > green + 12) & (2 * blue > red + green)
        is_beside = is_stained & dilate_mask(is_marked, FAR_RADIUS) & ~dilate_mask(is_marked, NEAR_RADIUS)
        for label, is_kept, target in (
            ("mask", compute_tissue_masks(pixels, MASK_MPP)[0], 95),
            ("tiles", cover_with_tiles(path, "fitted"), 95),
            ("legacy tiles", cover_with_tiles(path, "legacy"), None),
        ):
            left_out = 100 * (1 - is_kept[is_marked].mean())
            print_result(f"{name}, {label}: marks left out", left_out, at_least=target, unit="%")
            if is_beside.any():
                print_result("  tissue beside them kept", 100 * is_kept[is_beside].mean(), unit="%")


def bench_time(data, work):
    """Measure the mask on the largest thumbnail that it is given."""
    for name in NAMES:
        image = Image.open(data / "artefacts" / f"{name}.png")
        scale = (MAX_MASK_PIXELS / (image.width * image.height)) ** 0.5
        pixels = np.asarray(image.resize((int(image.width * scale), int(image.height * scale))))
        start_time = time.process_time()
        compute_tissue_masks(pixels, MASK_MPP)
        print_result(f"{name}: processor time", time.process_time() - start_time, at_most=1, unit="s")
