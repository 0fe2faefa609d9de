"""Describing a TIFF file: which of its pages are the levels, channels and focal planes of which scene."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC

from evoslide.slides import tiff_metadata
from evoslide.slides.description import Channel, Scene, Size, compute_size_ratio, is_reduced_size, resolve_downsample
from evoslide.slides.scale import is_plausible
from evoslide.slides.scene_samples import shows_same_area
from evoslide.slides.tiff_metadata import ImageMetadata, read_page_metadata, read_page_name
from evoslide.slides.tiff_reader import COLOUR_PHOTOMETRICS, TiffReader

type Levels = list[list[Any]]  # for each level, its colour page or one grey page for each channel

MIN_MASK_DOWNSAMPLE = 15  # a level this coarse shows no defocus
MAX_ASPECT_ERROR = 0.05


def describe_tiff(path: Path, file: Any) -> list[Scene]:
    """Return every image of the open TIFF `file`, including its associated images."""
    first_page = file.pages.first
    if file.is_ome and file.series[0].kind == "ome":
        return _describe_xml_images(path, file, tiff_metadata.read_ome_metadata(file.ome_metadata))
    if file.is_scn:
        return _describe_xml_images(path, file, tiff_metadata.read_leica_metadata(file.scn_metadata))
    if first_page.is_tiled and (file.is_svs or file.is_motic or file.is_mikroscan):
        return _describe_aperio(path, file)
    has_stated_axes = (file.is_imagej or file.is_shaped or file.is_indica) and len(file.series[0]) > 1
    has_tiled_scene = first_page.is_tiled or any(page.is_tiled and not page.is_reduced for page in file.pages)
    if has_stated_axes or not (file.is_qpi or has_tiled_scene):
        return _describe_guessed_series(path, file)
    return _describe_pages(path, file)


def get_page_size(page: Any) -> Size:
    return page.keyframe.imagewidth, page.keyframe.imagelength


def _create_scenes(path: Path, levels: Levels, metadata: ImageMetadata, **fields: Any) -> Iterator[Scene]:
    """Yield the scene that `levels` hold, or one for each focal plane if their pages have an ImageDepth."""
    page = levels[0][0].keyframe
    downsamples = [None, *(_read_stated_downsample(page, pages[0].keyframe) for pages in levels[1:])]
    kept = [
        (pages, stated) for pages, stated in zip(levels, downsamples, strict=True) if _is_level(page, pages, stated)
    ]
    levels = [pages for pages, _ in kept]
    channel_count = 0 if page.photometric in COLOUR_PHOTOMETRICS else len(levels[0]) * page.samplesperpixel
    if channel_count and page.photometric != PHOTOMETRIC.MINISBLACK:  # such as CIELAB, whose channels are not RGB
        channel_count = 1
    if page.imagedepth > 1:
        fields["stack"] = page.offset
    for depth_index in range(min(page.imagedepth, len(page.dataoffsets))):
        yield Scene(
            create_reader=partial(TiffReader, path, levels, depth_index=depth_index),
            level_sizes=[get_page_size(pages[0]) for pages in levels],
            stated_downsamples=[stated for _, stated in kept],
            mpp=metadata.mpp,
            objective_power=metadata.objective_power,
            name=metadata.name,
            channels=(metadata.channels + (Channel(),) * channel_count)[:channel_count],
            sample_type=np.dtype(page.dtype).name,
            **fields,
        )


def _read_stated_downsample(base: Any, page: Any) -> float | None:
    """Return the downsample of `page` from its resolution tags or, if it is padded to whole tiles, from its size."""
    base_size, size = get_page_size(base), get_page_size(page)
    base_mpp, mpp = tiff_metadata.read_resolution_mpp(base), tiff_metadata.read_resolution_mpp(page)
    ratio = compute_size_ratio(base_size, size)
    if base_mpp and mpp and mpp[0] > 1.05 * base_mpp[0] and is_plausible(base_mpp):
        return mpp[0] / base_mpp[0]
    if not page.is_tiled or is_reduced_size(base_size, size, round(ratio)):
        return None
    tile_size = np.array([page.tilewidth, page.tilelength])
    factors = [
        2**power for power in range(1, 12) if (np.ceil(base_size / tile_size / 2**power) * tile_size == size).all()
    ]
    return float(factors[0]) if len(factors) == 1 else None


def _is_level(base: Any, pages: list[Any], stated: float | None) -> bool:
    """Return whether `pages` can be a level of `base`. Some writers flag a label as a reduced image."""
    base_size, size = get_page_size(base), get_page_size(pages[0])
    ratio = compute_size_ratio(base_size, size)
    has_same_aspect = math.isclose(base_size[0] / size[0], base_size[1] / size[1], rel_tol=MAX_ASPECT_ERROR)
    is_padded = resolve_downsample(base_size, size, stated) != ratio
    return is_padded or has_same_aspect or is_reduced_size(base_size, size, ratio)


def _describe_xml_images(path: Path, file: Any, images: Iterator[ImageMetadata]) -> list[Scene]:
    """Describe a file whose XML lists `images`, in the order of tifffile's series."""
    scenes: list[Scene] = []
    for series in file.series:
        metadata = next(image for image in images if image.size == get_page_size(series.keyframe))
        if metadata.mpp is None and is_plausible(mpp := tiff_metadata.read_resolution_mpp(series.keyframe)):
            metadata = replace(metadata, mpp=mpp)
        if any(page is not None and page.parent is file for page in series):  # otherwise it is another file's scene
            scenes += _describe_series(path, series.levels, metadata, may_be_plane=False)
    return scenes


def _describe_guessed_series(path: Path, file: Any) -> list[Scene]:
    """Describe a file from the series that tifffile infers. It takes any page of a fitting size for a level."""

    def describe_levels(levels: list[Any]) -> list[Scene]:
        metadata = read_page_metadata([levels[0].keyframe])
        return list(_describe_series(path, levels, replace(metadata, name=metadata.name or levels[0].name), True))

    def is_level(base: Any, level: Any) -> bool:
        if level is base or level.keyframe.is_reduced or level.keyframe.is_subifd:
            return True
        pair = [describe_levels([series])[0] for series in (base, level)]
        return pair[0].is_rgb8 and shows_same_area(*(scene.create_reader(scene) for scene in pair))

    scenes: list[Scene] = []
    for series in file.series:
        levels = [level for level in series.levels if is_level(series, level)]
        scenes += describe_levels(levels)
        scenes += [scene for other in series.levels if other not in levels for scene in describe_levels([other])]
    return scenes


def _describe_series(path: Path, levels: list[Any], metadata: ImageMetadata, may_be_plane: bool) -> Iterator[Scene]:
    """Yield the scenes of a tifffile series with `levels`."""
    base = levels[0]
    indices, has_z_axis = _index_series_pages(base)
    for channel_indices in indices.tolist():
        pages = [[level[index] for index in channel_indices] for level in levels if len(level) == len(base)]
        if None in pages[0]:
            raise ValueError("a plane that its metadata lists is missing")
        pages = [level for level in pages if None not in level]
        stack = base.keyframe.offset if has_z_axis else None
        yield from _create_scenes(path, pages, metadata, stack=stack, may_be_plane=may_be_plane)


def _index_series_pages(series: Any) -> tuple[Any, bool]:
    """Return the page indices (images, channels) of the first time point, and whether the images are focal planes."""
    page_axis_count = series.ndim - series.keyframe.ndim
    axes, shape = series.axes[:page_axis_count], series.shape[:page_axis_count]
    if math.prod(shape) != len(series):
        axes, shape = "I", (len(series),)
    indices = np.arange(len(series)).reshape(shape)
    if "T" in axes:
        indices = indices.take([0], axes.index("T"))
    is_grey = series.keyframe.photometric not in COLOUR_PHOTOMETRICS and series.keyframe.samplesperpixel == 1
    if not is_grey or not axes:
        return indices.reshape(-1, 1), "Z" in axes
    channel_axis = axes.index("C") if "C" in axes else len(axes) - 1  # unlabelled grey pages can only be channels
    indices = np.moveaxis(indices, channel_axis, -1)
    return indices.reshape(-1, indices.shape[-1]), "Z" in axes


def _describe_aperio(path: Path, file: Any) -> list[Scene]:
    """Describe an SVS. Its tiled pages are the levels, and those of one size are focal planes."""
    pages_by_size = defaultdict(list)
    for page in file.pages:
        if page.is_tiled and (page.index == 0 or not read_page_name(page)):
            pages_by_size[get_page_size(page)].append(page)
    base_pages, *reduced_pages = (pages_by_size[size] for size in sorted(pages_by_size, reverse=True))
    metadata = replace(read_page_metadata([file.pages.first]), name="")
    stack = base_pages[0].offset if "OffsetZ" in base_pages[-1].description else None
    scenes: list[Scene] = []
    for index, base in enumerate(base_pages):
        levels = [[base]]
        for pages in reduced_pages:
            if len(pages) == len(base_pages):
                levels.append([pages[index]])
            elif index == 0 or base.imagewidth / pages[0].imagewidth > MIN_MASK_DOWNSAMPLE:
                levels.append(pages[:1])
        levels += [[page] for page in base.pages or ()]
        scenes += _create_scenes(path, levels, metadata, stack=stack, may_be_plane=True)
    return scenes


def _describe_pages(path: Path, file: Any) -> list[Scene]:
    """Describe a tiled TIFF from its pages' tags alone."""
    pyramids: list[list[Any]] = []  # each is a full-resolution page, then its reduced pages
    run_start = 0  # the index in `pyramids` of the latest run of consecutive full-resolution pages
    for page in file.pages:
        is_untiled_extra = not page.is_tiled and (not file.is_qpi or read_page_name(page))
        if is_untiled_extra or page.is_mask:
            continue
        if pyramids and page.is_reduced and not read_page_name(page):
            _attach_reduced_page(pyramids[run_start:], page)
        else:
            if any(len(pyramid) > 1 for pyramid in pyramids[run_start:]):
                run_start = len(pyramids)
            pyramids.append([page, *(page.pages or ())])

    scenes: list[Scene] = []
    for _, group in itertools.groupby(pyramids, _get_channel_key):
        members = [sorted(pyramid, key=get_page_size, reverse=True) for pyramid in group]
        level_count = min(map(len, members))
        levels = [[pyramid[level] for pyramid in members] for level in range(level_count)]
        scenes += _create_scenes(path, levels, read_page_metadata(levels[0]), may_be_plane=True)
    return scenes


def _attach_reduced_page(pyramids: list[list[Any]], page: Any) -> None:
    """Append `page` to the first of `pyramids` that lacks a level of its size, preferring an integer downsample."""
    size = get_page_size(page)

    def has_fractional_downsample(pyramid: list[Any]) -> bool:
        base_size = get_page_size(pyramid[0])
        return not is_reduced_size(base_size, size, round(compute_size_ratio(base_size, size)))

    candidates = [
        pyramid
        for pyramid in pyramids
        if get_page_size(pyramid[0]) > size
        and size not in map(get_page_size, pyramid)
        and pyramid[0].samplesperpixel == page.samplesperpixel
    ]
    if candidates:
        min(candidates, key=has_fractional_downsample).append(page)


def _get_channel_key(pyramid: list[Any]) -> object:
    """Return a key that consecutive pyramids share if they are grey channels of one image."""
    page = pyramid[0]
    is_channel = page.samplesperpixel == 1 and page.photometric not in COLOUR_PHOTOMETRICS
    return (page.shape, page.dtype, page.chunks) if is_channel else page.offset
