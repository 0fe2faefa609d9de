"""The pipeline for NVIDIA GPUs, which resize and check every tile, and decode those that they can."""

import os
import threading
from pathlib import Path

import numpy as np

from evoslide import progress
from evoslide.extraction import reading
from evoslide.extraction.gpu_process import GpuProcessError, GpuProcessPool
from evoslide.extraction.pipeline import ChunkResult, EncoderIndices, Pipeline, TileOutput
from evoslide.extraction.reader_process import ReaderPool
from evoslide.extraction.shared_buffers import BufferPool, SharedBuffer
from evoslide.slides.compressed import JPEG, JPEG_2000
from evoslide.slides.grid import TileGrid
from evoslide.slides.tile_quality import TileStatus, is_kept
from evoslide.utils.arrays import Floats, Ints
from evoslide.utils.errors import require_choice

GPU_CODECS = frozenset({JPEG, JPEG_2000})
CODECS_VARIABLE = "EVOSLIDE_GPU_DECODE"  # a comma-separated subset of GPU_CODECS, or "none"
DEFAULT_CODECS = "none"
MAX_CHUNK_SIZE = 256
MAX_CHUNK_PIXELS = 256 * 480**2  # before resizing
MAX_RESIZE_FACTOR = 4  # larger regions are resized on the host


def read_enabled_codecs() -> frozenset[str]:
    """Return the codecs that the GPU decodes, from the environment."""
    names = (os.environ.get(CODECS_VARIABLE) or DEFAULT_CODECS).split(",")
    for name in names:
        require_choice(CODECS_VARIABLE, name, [*sorted(GPU_CODECS), "none"])
    return GPU_CODECS.intersection(names)


class GpuPipeline(Pipeline):
    """Sends compressed bytes to a GPU where it can, and otherwise pixels that a reader process decoded.

    The host decodes again every tile that the GPU rejects, so only the host's decoder declares a tile unreadable.
    """

    def __init__(self, processes: GpuProcessPool, readers: ReaderPool, buffers: BufferPool) -> None:
        self.runtimes = processes.runtimes
        self._processes = processes
        self._readers = readers
        self._buffers = buffers
        self._codecs = read_enabled_codecs()
        self._host_decoded_slides: set[Path] = set()
        self._lock = threading.Lock()

    def get_max_chunk_size(self, grid: TileGrid) -> int:
        side = max(grid.tile_px, min(grid.side, MAX_RESIZE_FACTOR * grid.tile_px))
        return max(1, min(MAX_CHUNK_SIZE, MAX_CHUNK_PIXELS // side**2))

    def process_chunk(self, path: Path, grid: TileGrid, coordinates: Ints, output: TileOutput) -> ChunkResult:
        is_filled = grid.is_filled(coordinates)  # the host resizes these tiles, since it then fills their glass
        if is_filled.any() and not is_filled.all():
            groups: list[Ints] = [np.flatnonzero(~is_filled), np.flatnonzero(is_filled)]
            results = [(indices, self.process_chunk(path, grid, coordinates[indices], output)) for indices in groups]
            return _merge_results(len(coordinates), results)
        factors = {grid.get_reduction_factor(x, y) for x, y in coordinates.tolist()}
        side = grid.tile_px if is_filled.any() else self._select_region_side(grid, factors)
        partial_results: list[tuple[Ints, ChunkResult]] = []
        pending = np.arange(len(coordinates))
        with self._buffers.acquire() as buffer:
            is_stored_size = side == grid.side and not is_filled.any()
            if is_stored_size and (result := self._decode_on_gpu(path, grid, coordinates, buffer, output)):
                partial_results.append((pending, result))
                pending = pending[result.statuses == TileStatus.UNREADABLE]
            capacity = buffer.size // (3 * side**2)
            for start in range(0, len(pending), capacity):
                indices = pending[start : start + capacity]
                is_readable = self._readers.call(reading.decode_regions, path, grid, coordinates[indices], buffer, side)
                partial_results.append(
                    (indices, self._processes.process_regions(buffer, side, is_readable, grid, output))
                )
        return _merge_results(len(coordinates), partial_results)

    def encode_views(
        self, path: Path, grid: TileGrid, corner: Ints, view_count: int, encoders: EncoderIndices
    ) -> Floats:
        with self._buffers.acquire() as buffer:
            self._readers.call(reading.read_views, path, grid, corner, buffer, view_count)
            return self._processes.encode_buffer(buffer, view_count, grid.tile_px, encoders)

    def _select_region_side(self, grid: TileGrid, reduction_factors: set[int]) -> int:
        """Return the side with which tiles reach the GPU: as decoded, or `grid.tile_px` if the host must resize."""
        side = grid.side // min(reduction_factors)
        is_small = side <= MAX_RESIZE_FACTOR * grid.tile_px and 3 * side**2 <= self._buffers.buffer_bytes
        return side if is_small and len(reduction_factors) == 1 else grid.tile_px

    def _decode_on_gpu(
        self, path: Path, grid: TileGrid, coordinates: Ints, buffer: SharedBuffer, output: TileOutput
    ) -> ChunkResult | None:
        """Process a chunk from its compressed bytes. Return None if the host has to decode all of it."""
        if not self._codecs or path in self._host_decoded_slides:
            return None
        tiles = self._readers.call(reading.read_compressed, path, grid, coordinates, buffer, self._codecs)
        if tiles is None:
            return None
        try:
            result = self._processes.process_compressed(buffer, tiles, grid, output)
        except GpuProcessError as error:
            with self._lock:
                if path not in self._host_decoded_slides:
                    self._host_decoded_slides.add(path)
                    progress.log_message(f"The GPU process {error} while decoding {path}. The CPU decodes the rest.")
            return None
        if result is None:
            self._host_decoded_slides.add(path)
        return result


def _merge_results(tile_count: int, partial_results: list[tuple[Ints, ChunkResult]]) -> ChunkResult:
    """Combine results for subsets of a chunk, given with their indices. A later status replaces an earlier one."""
    if len(partial_results) == 1:
        return partial_results[0][1]
    statuses = np.empty(tile_count, int)
    kept_indices, values = [], []
    for indices, result in partial_results:
        statuses[indices] = result.statuses
        if len(result.values):
            kept_indices.append(indices[is_kept(result.statuses)])
            values.append(result.values)
    if not values:
        return ChunkResult(statuses, np.empty(0, np.float32))
    return ChunkResult(statuses, np.concatenate(values)[np.argsort(np.concatenate(kept_indices))])
