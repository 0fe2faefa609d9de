"""Direct decoding of DICOM frames, for the series that OpenSlide refuses or misplaces."""

import itertools
import os
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import generate_fragments, parse_basic_offsets, parse_fragments

from evoslide.slides import colour_spaces
from evoslide.slides.description import Scene
from evoslide.slides.segment_reader import SegmentReader
from evoslide.utils.arrays import Pixels

ITEM_HEADER_BYTES = 8
JPEG_XL_SYNTAXES = ("1.2.840.10008.1.2.4.110", "1.2.840.10008.1.2.4.111", "1.2.840.10008.1.2.4.112")
DECODERS: dict[str, Any] = {
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(JPEG_XL_SYNTAXES, imagecodecs.jpegxl_decode),
}
RAW_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)


class Frame(NamedTuple):
    """Where a frame's bytes lie. Those of a compressed frame include the header of each fragment."""

    filename: str
    start: int
    end: int


class DicomReader(SegmentReader):
    """Reads the focal plane `plane_index`. `levels` holds, for each level, the headers of its files."""

    backend = "pydicom"

    def __init__(self, path: Path, levels: list[list[Any]], plane_index: int, scene: Scene) -> None:
        self._headers = [headers[0] for headers in levels]
        self._syntaxes = [header.file_meta.TransferSyntaxUID for header in self._headers]
        for syntax in self._syntaxes:
            if syntax not in (*DECODERS, *RAW_SYNTAXES, uid.JPEGBaseline8Bit):
                raise ValueError(f"its transfer syntax, {syntax.name}, is not supported")
        factors = [colour_spaces.MAX_JPEG_REDUCTION if s == uid.JPEGBaseline8Bit else 1 for s in self._syntaxes]
        super().__init__(path, scene, [(header.Columns, header.Rows) for header in self._headers], factors)
        self._get_frames = lru_cache(lambda level: _index_plane(levels[level], plane_index))

    def _decode_segment(self, level: int, row: int, column: int, factor: int) -> Pixels | None:
        header, syntax = self._headers[level], self._syntaxes[level]
        frame = self._get_frames(level).get((row, column))
        if frame is None:
            if header.get("DimensionOrganizationType") == "TILED_FULL":
                raise ValueError("a frame is missing")
            return None
        with Path(frame.filename).open("rb") as file:
            file.seek(frame.start)
            stream = file.read(frame.end - frame.start)

        colour_space = header.PhotometricInterpretation
        if syntax in RAW_SYNTAXES:
            samples: Any = np.frombuffer(stream, f"<u{header.BitsAllocated // 8}")
            if header.get("PlanarConfiguration"):
                samples = samples.reshape(3, -1).T
            samples, is_unconverted = samples.reshape(header.Rows, header.Columns, 3), True
        else:
            stream = b"".join(generate_fragments(stream))
            if syntax == uid.JPEGBaseline8Bit:
                stream = colour_spaces.set_jpeg_colour_space(stream, colour_space == "RGB")
                return colour_spaces.decode_jpeg(stream, self._segment_sizes[level], factor)
            samples, is_unconverted = DECODERS[syntax](stream), colour_spaces.is_plain_codestream(stream)
        pixels = self._convert_to_rgb(samples)
        return colour_spaces.convert_ycbcr(pixels) if is_unconverted and colour_space.startswith("YBR") else pixels


def _index_plane(headers: list[Any], plane_index: int) -> dict[tuple[int, int], Frame]:
    """Return the frames of one level's focal plane, by row and column. A level may have fewer planes than level 0."""
    frames_by_cell = defaultdict(list)  # depths follow the focus map, so they are comparable only within a cell
    for header in headers:
        for (depth, row, column), frame in _index_file(header.filename, header.timestamp):
            frames_by_cell[row, column].append((depth, frame))
    return {cell: sorted(frames)[min(plane_index, len(frames) - 1)][1] for cell, frames in frames_by_cell.items()}


@lru_cache(maxsize=4)
def _index_file(filename: str, modification_time: float) -> list[tuple[tuple[float, int, int], Frame]]:
    """Return each frame of a file with its (depth, row, column). `modification_time` is part of the cache key."""
    with Path(filename).open("rb") as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=True)
        syntax = dataset.file_meta.TransferSyntaxUID
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        file.seek(8 if syntax == uid.ImplicitVRLittleEndian else 12, os.SEEK_CUR)  # the Pixel Data element's header
        if syntax in RAW_SYNTAXES:
            frame_bytes = dataset.Rows * dataset.Columns * 3 * dataset.BitsAllocated // 8
            starts = list(range(file.tell(), Path(filename).stat().st_size + 1, frame_bytes))[: frame_count + 1]
        else:
            frame_offsets = parse_basic_offsets(file)
            _, starts = parse_fragments(file)
            file.seek(starts[-1] + 4)
            end = starts[-1] + ITEM_HEADER_BYTES + int.from_bytes(file.read(4), "little")
            if len(starts) > frame_count:  # a frame has several fragments
                starts = [starts[0] + offset for offset in frame_offsets]
            starts.append(end)
    frames = [Frame(filename, start, end) for start, end in itertools.pairwise(starts)]
    return [(_get_frame_position(dataset, index), frame) for index, frame in enumerate(frames)]


def _get_frame_position(dataset: Any, index: int) -> tuple[float, int, int]:
    """Return the (depth, row, column) of the frame `index`."""
    groups = dataset.get("PerFrameFunctionalGroupsSequence")
    if groups and dataset.get("DimensionOrganizationType") != "TILED_FULL":
        position = groups[index].PlanePositionSlideSequence[0]
        return (
            float(position.get("ZOffsetInSlideCoordinateSystem") or 0),
            (position.RowPositionInTotalImagePixelMatrix - 1) // dataset.Rows,
            (position.ColumnPositionInTotalImagePixelMatrix - 1) // dataset.Columns,
        )
    index += int(dataset.get("ConcatenationFrameOffsetNumber") or 0)
    row, column = divmod(index, -(-dataset.TotalPixelMatrixColumns // dataset.Columns))
    depth, row = divmod(row, -(-dataset.TotalPixelMatrixRows // dataset.Rows))
    return depth, row, column
