"""Reading tiles as the file's compressed bytes, to be decoded on a GPU. A segment is one tile as the file stores it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evoslide.utils.arrays import Ints, Pixels

JPEG = "jpeg"
JPEG_2000 = "jpeg2000"
MAX_DECODED_PIXELS = 2**28  # in one batch; this bounds the GPU's memory when segments are large or tiles scattered


@dataclass(frozen=True)
class CompressedLevel:
    """The segments of one level, numbered in row-major order.

    `read_stream(index)` returns a segment as a self-contained image of three 8-bit channels. It returns no bytes for
    a segment that is missing or damaged, since a GPU decoder may not report damage.
    """

    codec: str
    segment_width: int
    segment_height: int
    column_count: int
    read_stream: Callable[[int], bytes]


@dataclass(frozen=True)
class CompressedTiles:
    """A batch of tiles whose segments have been read into a buffer.

    Attributes:
        codec: `JPEG` or `JPEG_2000`.
        extents: (segments, 2): the start and end of each segment in the buffer; both are 0 if it was not read.
        segment_indices: (tiles, rows, columns): the block of segments that holds each tile.
        corners: (tiles, 2): each tile's (x, y) in its block.
        side: The side of a tile, in pixels.
    """

    codec: str
    extents: Ints
    segment_indices: Ints
    corners: Ints
    side: int


def read_compressed_tiles(
    level: CompressedLevel, coordinates: Ints, side: int, buffer: Pixels
) -> CompressedTiles | None:
    """Read into `buffer` the segments under the tiles at `coordinates` (tiles, 2), each segment once.

    A segment that does not fit is not read. Return None if the batch is too large, or no segment was read.
    """
    segment_size = np.array([level.segment_width, level.segment_height])
    first_cells, corners = np.divmod(coordinates, segment_size)
    last_cells = (coordinates + side - 1) // segment_size
    column_span, row_span = (last_cells - first_cells).max(axis=0) + 1
    # A tile that spans fewer segments than others repeats its last one.
    columns = np.minimum(first_cells[:, :1] + np.arange(column_span), last_cells[:, :1])
    rows = np.minimum(first_cells[:, 1:] + np.arange(row_span), last_cells[:, 1:])
    segments, indices = np.unique(rows[:, :, None] * level.column_count + columns[:, None, :], return_inverse=True)
    if len(segments) * segment_size.prod() > MAX_DECODED_PIXELS:
        return None

    extents = np.zeros((len(segments), 2), np.int64)
    start = 0
    for index, segment in enumerate(segments.tolist()):
        stream = level.read_stream(segment)
        end = start + len(stream)
        if stream and end <= len(buffer):
            buffer[start:end] = np.frombuffer(stream, np.uint8)
            extents[index] = start, end
            start = end
    return CompressedTiles(level.codec, extents, indices, corners, side) if start else None
