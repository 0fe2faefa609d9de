"""JPEG maps of a slide's tiles. `coords` (tiles, 2) are top-left corners, in the units of the `layout`."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from PIL import Image

from evoslide.io.bag import BagImages, TileLayout
from evoslide.report.charts import apply_style
from evoslide.report.formatting import truncate_label
from evoslide.report.pages import COLOURS
from evoslide.utils.arrays import Floats, Ints

EVIDENCE_NORM = Normalize(-10, 10)  # log-odds; the same for every slide
EVIDENCE_COLOURMAP = colormaps["RdBu_r"]
THUMBNAIL_OPACITY = 0.35  # over the tiles
UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


def compute_tile_polygons(coords: Floats, side: float) -> Floats:
    """Return the closed outline of each tile: (tiles, 5, 2)."""
    return coords[:, None] + UNIT_SQUARE * side


def get_evidence_colours(evidence: Floats) -> Floats:
    """Map `evidence` (tiles,) to RGBA fractions (tiles, 4)."""
    return np.asarray(EVIDENCE_COLOURMAP(EVIDENCE_NORM(evidence)))


def get_cluster_colours(clusters: Ints) -> Floats:
    """Map the indices `clusters` (tiles,) to RGBA fractions (tiles, 4)."""
    return to_rgba_array(COLOURS)[clusters]


def render_heat_map(
    coords: Floats, layout: TileLayout, images: BagImages | None, evidence: Floats, output_name: str
) -> bytes:
    """Draw each tile's `evidence` (tiles,) for `output_name`, over the thumbnail in `images` if there is one."""
    with apply_style():
        figure = Figure((9, 6))
        axes = figure.add_subplot()
        tiles = _plot_tiles(axes, coords, layout, images, array=evidence, cmap=EVIDENCE_COLOURMAP, norm=EVIDENCE_NORM)
        figure.colorbar(tiles, ax=axes, shrink=0.7, extend="both", label=f"Log-odds for {truncate_label(output_name)}")
        return _encode_jpeg(figure)


def render_weight_map(coords: Floats, layout: TileLayout, images: BagImages | None, weights: Floats) -> bytes:
    """Draw each tile's pooling weight from `weights` (tiles,), over the thumbnail in `images` if there is one."""
    with apply_style():
        figure = Figure((9, 6))
        axes = figure.add_subplot()
        tiles = _plot_tiles(axes, coords, layout, images, array=100 * weights, cmap="YlGn", norm=Normalize(0))
        figure.colorbar(tiles, ax=axes, shrink=0.7, label="Weight in the slide code (%)")
        return _encode_jpeg(figure)


def render_cluster_map(coords: Floats, layout: TileLayout, images: BagImages | None, clusters: Ints) -> bytes:
    """Colour each tile by its index in `clusters` (tiles,), over the thumbnail in `images` if there is one."""
    with apply_style():
        figure = Figure((6, 6))
        _plot_tiles(figure.add_subplot(), coords, layout, images, facecolors=get_cluster_colours(clusters))
        return _encode_jpeg(figure)


def render_tile_embedding(points: Floats, clusters: Ints, jpegs: Sequence[bytes | None]) -> bytes:
    """Draw `points` (tiles, 2) coloured by `clusters` (tiles,). A tile with an entry in `jpegs` shows that image."""
    with apply_style():
        figure = Figure((6, 5.5))
        axes = figure.add_subplot()
        axes.scatter(points[:, 0], points[:, 1], s=14, c=get_cluster_colours(clusters))
        for point, cluster, jpeg in zip(points, clusters, jpegs, strict=True):
            if jpeg:
                pixels = np.asarray(Image.open(io.BytesIO(jpeg)).resize((48, 48)))
                frame = {"edgecolor": COLOURS[cluster], "linewidth": 2}
                axes.add_artist(AnnotationBbox(OffsetImage(pixels, zoom=0.5), point, pad=0.05, bboxprops=frame))
        axes.set_axis_off()
        return _encode_jpeg(figure)


def _plot_tiles(
    axes: Axes, coords: Floats, layout: TileLayout, images: BagImages | None, **colouring: Any
) -> PolyCollection:
    """Draw the thumbnail in greyscale, the tiles and a scale bar. `colouring` is passed to `PolyCollection`."""
    if images:
        x, y, width, height = images.extent
        greyscale = np.asarray(Image.open(io.BytesIO(images.thumbnail)).convert("L"))
        # The tiles are opaque between two copies of the thumbnail, so that overlapping tiles do not look stronger.
        for alpha, zorder in ((1, 0), (THUMBNAIL_OPACITY, 2)):
            extent = x, x + width, y + height, y
            axes.imshow(greyscale, cmap="gray", vmin=0, vmax=245, extent=extent, alpha=alpha, zorder=zorder)
    polygons: Any = compute_tile_polygons(coords, layout.side)
    tiles = PolyCollection(polygons, linewidths=0, antialiased=False, **colouring)
    axes.add_collection(tiles)
    if not images:
        axes.autoscale()
        axes.invert_yaxis()
    axes.set(aspect="equal", xticks=[], yticks=[], frame_on=False)
    _add_scale_bar(axes, layout)
    return tiles


def _add_scale_bar(axes: Axes, layout: TileLayout) -> None:
    """Add the longest bar of 1, 2 or 5 times a power of ten that fits in a quarter of the width."""
    scale = layout.mpp or 1
    left, right = axes.get_xlim()
    max_length = abs(right - left) * scale / 4
    magnitude = 10 ** np.floor(np.log10(max_length))
    length = max(step * magnitude for step in (1, 2, 5) if step * magnitude <= max_length)
    if layout.mpp:
        label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    else:
        label = f"{length:g} px" if layout.in_pixels else f"{length:g} file units"
    axes.add_artist(AnchoredSizeBar(axes.transData, length / scale, label, "lower right", pad=0.4))


def _encode_jpeg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="jpeg", dpi=110, bbox_inches="tight", pil_kwargs={"quality": 88})
    return buffer.getvalue()
