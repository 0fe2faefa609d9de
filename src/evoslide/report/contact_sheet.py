"""Pages that show every slide of a run with its tiles, failed slides and those with warnings first."""

import io
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import h5py
import numpy as np
from PIL import Image, ImageDraw

from evoslide import progress
from evoslide.extraction.slide_extraction import SlideResult
from evoslide.io import bag_format
from evoslide.io.feature_spec import FeatureSpec
from evoslide.report.pages import COLOURS, is_free, write_page
from evoslide.utils.arrays import Floats, Mask
from evoslide.utils.workers import thread_map

SLIDES_PER_PAGE = 100  # about 4 MB
THUMBNAIL_SIDE = 320
EXCLUDED_OPACITY = 110  # of the thumbnail outside the tiles, from 0 to 255
MAX_DENSE_TILE_SIDE = 5  # tiles this small, in thumbnail pixels, get fainter outlines


def write_contact_sheet(path: Path, results: Sequence[SlideResult], spec: FeatureSpec, jobs: int) -> None:
    """Write the first page to `path` and any others beside it, unless a file that evoslide did not write is in the way.

    `jobs` threads draw the thumbnails.
    """
    ordered = sorted(results, key=lambda result: (result.status != "failed", not result.warnings))
    pages = list(batched(ordered, SLIDES_PER_PAGE, strict=False))
    paths = [_get_page_path(path, index) for index in range(len(pages))]
    if foreign := [page_path for page_path in paths if not is_free(page_path)]:
        progress.log_message(f"{foreign[0]} was not written by evoslide, so it is kept and there is no contact sheet.")
        return
    filenames = [page_path.name for page_path in paths]
    for page_path, page_results in zip(paths, pages, strict=True):
        cards = list(zip(page_results, thread_map(_render_thumbnail, page_results, jobs), strict=True))
        values = {"spec": spec, "cards": cards, "filenames": filenames, "current_filename": page_path.name}
        write_page(page_path, "contact_sheet", title="Contact sheet", **values)
    index = len(pages)
    while (stale_path := _get_page_path(path, index)).exists() and is_free(stale_path):
        stale_path.unlink()
        index += 1


def _get_page_path(first_path: Path, index: int) -> Path:
    return first_path.with_stem(f"{first_path.stem}_page_{index + 1}") if index else first_path


def _render_thumbnail(result: SlideResult) -> bytes | None:
    """Return a JPEG of the slide with its tiles outlined, or whatever thumbnail a failed slide has."""
    if result.status == "failed":
        return result.thumbnail
    with h5py.File(result.job.bag_path, "r", locking=False) as file:
        bag, is_blurred = bag_format.read_bag(file, result.job.bag_path), file["blurred"][:]
        images, layout = bag.read_images(), bag.layout()
    assert images and layout
    thumbnail = Image.open(io.BytesIO(images.thumbnail))
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=1)
    scale = thumbnail.width / images.extent[2]
    corners = (layout.coords - images.extent[:2]) * scale
    buffer = io.BytesIO()
    _draw_tiles(thumbnail, corners, layout.side * scale, is_blurred).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def _draw_tiles(thumbnail: Image.Image, corners: Floats, side: float, is_blurred: Mask) -> Image.Image:
    """Outline the tiles, and fade everything else. `corners` (tiles, 2) and `side` are in the thumbnail's pixels."""
    opacity = Image.new("L", thumbnail.size, EXCLUDED_OPACITY)
    outlines = Image.new("RGBA", thumbnail.size)
    draw_opacity, draw_outlines = ImageDraw.Draw(opacity), ImageDraw.Draw(outlines)
    sharp_colour = COLOURS[0] + ("90" if side > MAX_DENSE_TILE_SIDE else "40")
    blurred_colour = COLOURS[1] + "ff"
    for box, is_tile_blurred in zip(np.hstack([corners, corners + side]).tolist(), is_blurred.tolist(), strict=True):
        draw_opacity.rectangle(box, 255)
        draw_outlines.rectangle(box, None, blurred_colour if is_tile_blurred else sharp_colour)
    image = Image.composite(thumbnail, Image.new("RGB", thumbnail.size, "white"), opacity)
    image.paste(outlines, mask=outlines)
    return image
