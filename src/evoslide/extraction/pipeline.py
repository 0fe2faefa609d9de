"""The path from tile coordinates to features, and its implementation for stages that run on the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Final, Literal, NamedTuple

import numpy as np

from evoslide.encoders.runtime import Runtime
from evoslide.extraction import reading
from evoslide.extraction.reader_process import ReaderPool
from evoslide.extraction.shared_buffers import BufferPool
from evoslide.slides.grid import TileGrid
from evoslide.slides.tile_quality import is_kept
from evoslide.utils.arrays import Floats, Ints, Pixels
from evoslide.utils.errors import EvoslideError


class NetworkError(EvoslideError):
    """The encoder cannot run. This ends the run, since every slide would fail."""


type EncoderIndices = tuple[int, ...]  # these encoders' features are concatenated, in this order
type TileOutput = EncoderIndices | Literal["cellularity"]  # what is computed for each kept tile

CELLULARITY: Final = "cellularity"


class ChunkResult(NamedTuple):
    statuses: Ints  # the `TileStatus` of every tile
    values: Floats  # one row for each kept tile; if none was kept, the shape is (0,)


class Pipeline(ABC):
    """Reads, checks and encodes chunks of tiles. Every method is thread-safe."""

    runtimes: Sequence[Runtime]  # by encoder index

    @abstractmethod
    def get_max_chunk_size(self, grid: TileGrid) -> int:
        """Return the largest number of tiles that `process_chunk` takes."""

    @abstractmethod
    def process_chunk(self, path: Path, grid: TileGrid, coordinates: Ints, output: TileOutput) -> ChunkResult:
        """Compute `output` for the tiles of the slide `path` at `coordinates` (tiles, 2)."""

    @abstractmethod
    def encode_views(
        self, path: Path, grid: TileGrid, corner: Ints, view_count: int, encoders: EncoderIndices
    ) -> Floats:
        """Return the features (view_count, features) of augmented views of the tile at `corner`."""


class HostPipeline(Pipeline):
    """A reader process decodes, resizes and checks a chunk, and the calling thread then encodes it."""

    def __init__(self, runtimes: Sequence[Runtime], readers: ReaderPool, buffers: BufferPool) -> None:
        self.runtimes = runtimes
        self._readers = readers
        self._buffers = buffers

    def get_max_chunk_size(self, grid: TileGrid) -> int:
        return min(self.runtimes[0].batch_size, self._buffers.buffer_bytes // (3 * grid.tile_px**2))

    def process_chunk(self, path: Path, grid: TileGrid, coordinates: Ints, output: TileOutput) -> ChunkResult:
        with self._buffers.acquire() as buffer:
            if output == CELLULARITY:
                return ChunkResult(*self._readers.call(reading.read_cellularities, path, grid, coordinates, buffer))
            statuses = self._readers.call(reading.read_checked_tiles, path, grid, coordinates, buffer)
            tiles = buffer.get_tiles(int(is_kept(statuses).sum()), grid.tile_px)
            return ChunkResult(statuses, self._encode(tiles, output) if len(tiles) else np.empty(0, np.float32))

    def encode_views(
        self, path: Path, grid: TileGrid, corner: Ints, view_count: int, encoders: EncoderIndices
    ) -> Floats:
        with self._buffers.acquire() as buffer:
            self._readers.call(reading.read_views, path, grid, corner, buffer, view_count)
            return self._encode(buffer.get_tiles(view_count, grid.tile_px), encoders)

    def _encode(self, tiles: Pixels, encoders: EncoderIndices) -> Floats:
        return np.hstack([self.runtimes[index](tiles) for index in encoders])
