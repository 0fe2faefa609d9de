"""The process that drives one GPU: it decodes, resizes, checks and encodes the chunks that its parent sends."""

import os
import pickle
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoslide.encoders import devices
from evoslide.encoders.batching import StreamMarker
from evoslide.encoders.runtime import NetworkSource
from evoslide.encoders.torch_runtime import TorchRuntime
from evoslide.extraction.child_process import connect_to_parent
from evoslide.extraction.gpu_process import EXIT_TIMEOUT_SECONDS, GpuProcessError
from evoslide.extraction.pipeline import CELLULARITY, ChunkResult, EncoderIndices, TileOutput
from evoslide.extraction.shared_buffers import SharedBuffer
from evoslide.slides.compressed import CompressedTiles
from evoslide.slides.device.decoders import SegmentDecoder
from evoslide.slides.device.geometry import crop_tiles, resize_tiles
from evoslide.slides.device.tile_quality import check_tiles, compute_cellularities
from evoslide.slides.grid import TileGrid
from evoslide.slides.tile_quality import TileStatus, is_kept
from evoslide.utils.arrays import Floats, Ints, Mask
from evoslide.utils.errors import EvoslideError

STREAM_COUNT = 3  # chunks that are preprocessed at once, beside the network
MAX_CONCURRENT_CALLS = 64


class GpuWorker:
    """The methods that `GpuProcessPool` calls. It works on any torch device, so the tests run it on the CPU."""

    def __init__(self) -> None:
        self._runtimes: list[TorchRuntime] = []
        self._decoders: dict[str, SegmentDecoder | None] = {}
        self._decoders_lock = threading.Lock()
        self._pinned_buffers: set[SharedBuffer] = set()
        self._idle_streams: queue.SimpleQueue[torch.cuda.Stream | None] = queue.SimpleQueue()

    def list_devices(self, name: str) -> list[str]:
        return devices.list_devices(name)

    def load_encoders(
        self, sources: Sequence[NetworkSource], device_name: str, precision: str
    ) -> list[tuple[str, int]]:
        """Load `sources` on a device. Return the resolved precision and the batch size of each."""
        self._device = torch.device(device_name)
        for _ in range(STREAM_COUNT):
            is_cuda = self._device.type == "cuda"
            self._idle_streams.put(torch.cuda.Stream(self._device, priority=-1) if is_cuda else None)
        for source in sources:
            self._runtimes.append(TorchRuntime(source, device_name, precision))
            source.release_network()
        return [(runtime.precision, runtime.batch_size) for runtime in self._runtimes]

    def encode_buffer(self, buffer: SharedBuffer, tile_count: int, side: int, encoders: EncoderIndices) -> Floats:
        return self._encode(torch.from_numpy(buffer.get_tiles(tile_count, side)), encoders)

    def process_regions(
        self, buffer: SharedBuffer, side: int, is_readable: Mask, grid: TileGrid, output: TileOutput
    ) -> ChunkResult:
        with self._acquire_stream():
            self._pin_buffer(buffer)
            device_is_readable = torch.from_numpy(is_readable).to(self._device)
            regions = torch.from_numpy(buffer.get_tiles(len(is_readable), side)).to(self._device, non_blocking=True)
            statuses, tiles = self._resize_and_check(regions.permute(0, 3, 1, 2), device_is_readable, grid)
            del regions
        return self._compute_output(statuses, tiles, output)

    def process_compressed(
        self, buffer: SharedBuffer, chunk: CompressedTiles, grid: TileGrid, output: TileOutput
    ) -> ChunkResult | None:
        decoder = self._get_decoder(chunk.codec)
        with self._acquire_stream():
            decoded = decoder.decode(buffer.get_bytes(), chunk.extents) if decoder else None
            if decoded is None:
                return None
            segments, is_decoded = decoded
            indices = torch.tensor(chunk.segment_indices, device=self._device)
            regions = crop_tiles(segments, indices, torch.tensor(chunk.corners, device=self._device), chunk.side)
            statuses, tiles = self._resize_and_check(regions, is_decoded[indices].all(dim=(1, 2)), grid)
            del decoded, segments, regions  # the chunk may wait long for the network
        return self._compute_output(statuses, tiles, output)

    def close(self) -> None:
        for runtime in self._runtimes:
            runtime.close()

    def _pin_buffer(self, buffer: SharedBuffer) -> None:
        """Page-lock `buffer` once, so that the GPU copies from it without the CPU. Copies work without it."""
        if self._device.type == "cuda" and buffer not in self._pinned_buffers:
            self._pinned_buffers.add(buffer)
            if int(torch.cuda.cudart().cudaHostRegister(buffer.get_bytes().ctypes.data, buffer.size, 0)):
                with suppress(RuntimeError):  # the next kernel launch reports the failure, and clears it
                    torch.ones(1, device=self._device)

    def _resize_and_check(self, regions: Tensor, is_readable: Tensor, grid: TileGrid) -> tuple[Ints, Tensor]:
        """Return the status of each of `regions` (tiles, 3, side, side), and the kept tiles, once they are ready."""
        tiles = resize_tiles(regions, grid.tile_px)
        device_statuses = check_tiles(tiles, grid.checks_ink).masked_fill_(~is_readable, int(TileStatus.UNREADABLE))
        StreamMarker(self._device).wait()
        statuses = device_statuses.cpu().numpy()
        if not is_kept(statuses).all():
            tiles = tiles[torch.from_numpy(is_kept(statuses)).to(self._device)]
            StreamMarker(self._device).wait()
        return statuses, tiles

    def _compute_output(self, statuses: Ints, tiles: Tensor, output: TileOutput) -> ChunkResult:
        if not len(tiles):
            return ChunkResult(statuses, np.empty(0, np.float32))
        if output == CELLULARITY:
            with self._acquire_stream():
                return ChunkResult(statuses, compute_cellularities(tiles).cpu().numpy())
        return ChunkResult(statuses, self._encode(tiles.permute(0, 2, 3, 1), output))

    def _encode(self, tiles: Tensor, encoders: EncoderIndices) -> Floats:
        return np.hstack([self._runtimes[index].encode(tiles) for index in encoders])

    @contextmanager
    def _acquire_stream(self) -> Iterator[None]:
        """Wait for a preprocessing stream, and make it and its device current in this thread."""
        stream = self._idle_streams.get()
        try:
            if stream is not None:
                torch.cuda.set_device(self._device)
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                yield
        finally:
            self._idle_streams.put(stream)

    def _get_decoder(self, codec: str) -> SegmentDecoder | None:
        """Return the decoder of `codec`, or None if a library that it needs is missing or rejects this GPU."""
        with self._decoders_lock:
            if codec not in self._decoders:
                self._decoders[codec] = None
                with suppress(ImportError, RuntimeError), self._acquire_stream():
                    self._decoders[codec] = SegmentDecoder(codec, self._device)
            return self._decoders[codec]


def serve() -> None:
    """Run a GPU process: answer concurrent calls until the parent closes the pipe or dies."""
    requests, responses = connect_to_parent()
    worker = GpuWorker()
    response_lock = threading.Lock()

    def answer_call(request_id: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            response = getattr(worker, method)(*arguments)
        except EvoslideError as error:
            response = error
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            response = GpuProcessError(f"failed ({type(error).__name__}: {cause})")
        message = pickle.dumps((request_id, response), protocol=5)
        with response_lock:
            responses.write(message)
            responses.flush()

    threads = ThreadPoolExecutor(MAX_CONCURRENT_CALLS)
    try:
        while True:
            threads.submit(answer_call, *pickle.load(requests))
    finally:
        # Nothing else would end this process if the parent is dead and the GPU hangs.
        threading.Timer(EXIT_TIMEOUT_SECONDS, os._exit, [1]).start()
        worker.close()
        os._exit(0)
