"""Describing a DICOM series, whose files each hold a level, and choosing its reader."""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import openslide
from pydicom.filereader import read_partial

from evoslide.slides.companions import is_dicom_slide
from evoslide.slides.description import Channel, Scene, Size, compute_size_ratio
from evoslide.slides.dicom_reader import DicomReader
from evoslide.slides.openslide_reader import OpenSlideReader
from evoslide.slides.reader import SlideReader
from evoslide.slides.scenes import MAX_IMAGES, open_scenes

PER_FRAME_GROUPS_TAG = 0x52009230  # this sequence can be huge, and only the pixels follow it
SERIES_UID_TAG = b"\x20\x00\x0e\x00"
MAX_ORIGIN_DISTANCE = 0.5  # millimetres between the origins of one pyramid's levels


def open_reader(path: Path) -> SlideReader | None:
    """Open the series that the DICOM file `path` belongs to. Return None for any other file."""
    if not is_dicom_slide(path):
        return None
    scenes = [scene for pyramid in _group_pyramids(_read_series(path)) for scene in _describe_pyramid(path, pyramid)]
    if len(scenes) == 1 and scenes[0].is_rgb8:
        # OpenSlide reads one plane of one pyramid, and takes its downsamples from the level sizes.
        sizes = scenes[0].level_sizes
        if scenes[0].compute_downsamples() == [compute_size_ratio(sizes[0], size) for size in sizes]:
            with suppress(openslide.OpenSlideError):
                return OpenSlideReader(path)
    return open_scenes(path, scenes)


def _read_header(path: Path) -> Any:
    with path.open("rb") as stream:
        return read_partial(stream, stop_when=lambda tag, *_: tag >= PER_FRAME_GROUPS_TAG)


def _is_other_series(path: Path, series_uid: str) -> bool:
    """Return whether the first bytes of `path` rule out `series_uid`. Parsing each file of an archive is slow."""
    with path.open("rb") as stream:
        start = stream.read(2**14)
    return SERIES_UID_TAG in start[:-80] and series_uid.encode() not in start


def _read_series(path: Path) -> list[Any]:
    """Return the header of each image of tissue in the series of `path`, without labels, overviews and duplicates."""
    series_uid = _read_header(path).SeriesInstanceUID
    headers = {}
    for sibling in sorted(filter(is_dicom_slide, path.parent.iterdir())):
        with suppress(Exception):  # a corrupt file is reported as a slide of its own
            if _is_other_series(sibling, series_uid):
                continue
            header = _read_header(sibling)
            if header.SeriesInstanceUID == series_uid and header.ImageType[2] == "VOLUME":
                headers[header.SOPInstanceUID] = header
    return list(headers.values())


def _get_size(header: Any) -> Size:
    return int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)


def _get_origin(header: Any) -> list[float]:
    origin = (header.get("TotalPixelMatrixOriginSequence") or [{}])[0]
    return [float(origin.get(f"{axis}OffsetInSlideCoordinateSystem") or 0) for axis in "XYZ"]


def _read_mpp(header: Any) -> tuple[float, float] | None:
    try:
        row_spacing, column_spacing = header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    except AttributeError, IndexError, TypeError:
        return None
    return (1000 * float(column_spacing), 1000 * float(row_spacing)) if column_spacing else None


def _group_pyramids(headers: list[Any]) -> list[list[list[Any]]]:
    """Return the pyramids, each a list of levels, finest first. A level has several files if it is a concatenation."""
    parts = defaultdict(list)
    for header in sorted(headers, key=lambda header: (_get_origin(header)[2], int(header.get("InstanceNumber") or 0))):
        parts[header.get("ConcatenationUID") or header.SOPInstanceUID].append(header)

    def accepts_level(pyramid: list[list[Any]], header: Any) -> bool:
        base, last = pyramid[0][0], pyramid[-1][0]
        uids = {base.get("PyramidUID"), header.get("PyramidUID")} - {None}
        has_same_origin = math.dist(_get_origin(base)[:2], _get_origin(header)[:2]) < MAX_ORIGIN_DISTANCE
        mpps = _read_mpp(last), _read_mpp(header)
        has_same_spacing = mpps[0] == mpps[1]
        # Padded levels can have equal sizes. A second area has the spacing of the first, and is not resampled.
        is_coarser = _get_size(last) != _get_size(header) if has_same_spacing else True
        is_other_area = has_same_spacing and not _has_same_aspect(_get_size(last), _get_size(header))
        return len(uids) <= 1 and has_same_origin and is_coarser and not is_other_area

    pyramids: list[list[list[Any]]] = []
    for level in sorted(parts.values(), key=lambda level: (-_get_size(level[0])[0], _read_mpp(level[0]) or (0, 0))):
        if pyramid := next((pyramid for pyramid in pyramids if accepts_level(pyramid, level[0])), None):
            pyramid.append(level)
        else:
            pyramids.append([level])
    return pyramids


def _has_same_aspect(first: Size, second: Size) -> bool:
    return math.isclose(first[0] / first[1], second[0] / second[1], rel_tol=0.05)


def _describe_pyramid(path: Path, levels: list[list[Any]]) -> list[Scene]:
    """Return a scene for each focal plane of the pyramid with `levels`."""
    headers = [level[0] for level in levels]
    base, base_mpp = headers[0], _read_mpp(headers[0])
    frames_per_plane = math.prod(
        -(-size // side) for size, side in zip(_get_size(base), (base.Columns, base.Rows), strict=True)
    )
    frame_count = sum(int(header.get("NumberOfFrames") or 1) for header in levels[0])
    plane_count = max(int(base.get("TotalPixelMatrixFocalPlanes") or 1), frame_count // frames_per_plane)
    return [
        Scene(
            create_reader=partial(DicomReader, path, levels, plane_index),
            level_sizes=[_get_size(header) for header in headers],
            stated_downsamples=[mpp[0] / base_mpp[0] if mpp and base_mpp else None for mpp in map(_read_mpp, headers)],
            mpp=base_mpp,
            channels=[Channel()] if base.SamplesPerPixel == 1 else [],
            sample_type=f"uint{base.BitsAllocated}",
            stack=base.SOPInstanceUID if plane_count > 1 else None,
            may_be_plane=True,
        )
        for plane_index in range(min(plane_count, MAX_IMAGES + 1))
    ]
