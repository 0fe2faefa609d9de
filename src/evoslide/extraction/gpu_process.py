"""Each GPU is driven by a separate process, so that a fault in a GPU decoder cannot end the run.

This is the parent's side, which does not import torch. gpu_worker.py is the child's.
"""

import itertools
import pickle
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import numpy as np

from evoslide.encoders.runtime import NetworkSource, Runtime
from evoslide.extraction.child_process import reap_child, start_child
from evoslide.extraction.pipeline import ChunkResult, EncoderIndices, NetworkError, TileOutput
from evoslide.extraction.shared_buffers import BufferPool, SharedBuffer
from evoslide.slides.compressed import CompressedTiles
from evoslide.slides.grid import TileGrid
from evoslide.utils.arrays import Floats, Mask, Pixels
from evoslide.utils.errors import EvoslideError

PROGRAM = "from evoslide.extraction.gpu_worker import serve; serve()"
MAX_ATTEMPTS = 6  # another thread's request may be what ends the process
MIN_TIMEOUT_SECONDS = 120.0  # one batch of a large network can take long on a small GPU
EXIT_TIMEOUT_SECONDS = 5.0


class GpuProcessError(Exception):
    """A GPU process crashed, hung or raised. The message is a verb phrase, such as "crashed"."""


class GpuProcess:
    """One launch of a GPU process, which serves concurrent calls to the methods of `GpuWorker`."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.failure: str | None = None
        self._process = start_child(PROGRAM, descriptors)
        self._request_ids = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._last_response_time = time.monotonic()
        self._lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._receiver = threading.Thread(target=self._receive_responses, daemon=True)
        self._receiver.start()

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Return the result of `method(*arguments)`. Kill the process if it answers no call for `timeout` seconds."""
        future: Future[Any] = Future()
        with self._lock:
            if self.failure:
                raise GpuProcessError(self.failure)
            request_id = next(self._request_ids)
            self._pending[request_id] = future
        request = pickle.dumps((request_id, method, arguments))
        assert self._process.stdin
        with self._send_lock, suppress(OSError, ValueError):  # the receiver reports a closed pipe
            self._process.stdin.write(request)
            self._process.stdin.flush()
        while not wait([future], timeout).done:
            if timeout and time.monotonic() - self._last_response_time >= timeout:
                self._abort(f"hung for {timeout:.0f} s")
        return future.result()

    def close(self) -> None:
        """Let the process remove its temporary files if it is idle, then end it."""
        assert self._process.stdin
        if not self._pending:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(EXIT_TIMEOUT_SECONDS)
        self._abort("was closed")
        self._receiver.join()
        reap_child(self._process)

    def _abort(self, failure: str) -> None:
        """Kill the process. The receiver then fails every pending call with the first `failure`."""
        with self._lock:
            self.failure = self.failure or failure
        self._process.kill()

    def _receive_responses(self) -> None:
        assert self._process.stdout
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                request_id, response = pickle.load(self._process.stdout)
                self._last_response_time = time.monotonic()
                if isinstance(response, GpuProcessError):
                    self._abort(str(response))  # after an error, a CUDA context may be unusable
                elif isinstance(response, EvoslideError):
                    self._pending.pop(request_id).set_exception(response)
                else:
                    self._pending.pop(request_id).set_result(response)
        self._abort("crashed")
        with self._lock:
            while self._pending:
                self._pending.popitem()[1].set_exception(GpuProcessError(self.failure))


class GpuProcessPool:
    """Encoders on one or more GPUs, with one process for each GPU. A process that fails is started again."""

    def __init__(self, sources: Sequence[NetworkSource], precision: str, buffers: BufferPool, timeout: float) -> None:
        self.runtimes = [GpuRuntime(self, buffers, index) for index in range(len(sources))]
        self._precision = precision
        self._sources = sources
        self._buffers = buffers
        self._timeout = max(timeout, MIN_TIMEOUT_SECONDS)
        self._device_names: list[str] = []
        self._processes: list[GpuProcess] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self, device: str) -> bool:
        """Load the encoders on the GPUs that the `--device` value selects. Return False if "auto" finds none."""
        try:
            self._device_names = self._start_process(0).call("list_devices", device)
            for index in range(1, len(self._device_names)):
                self._start_process(index)
            for index in range(len(self._device_names)):
                self._load_encoders(index)
        except GpuProcessError as error:
            raise _create_network_error(error) from error
        return bool(self._device_names)

    def encode_buffer(self, buffer: SharedBuffer, tile_count: int, side: int, encoders: EncoderIndices) -> Floats:
        """Return the features of the first `tile_count` tiles (side, side, 3) in `buffer`, without checking them."""
        features: Floats = self._call_with_retries("encode_buffer", buffer, tile_count, side, encoders)
        return features

    def process_regions(
        self, buffer: SharedBuffer, side: int, is_readable: Mask, grid: TileGrid, output: TileOutput
    ) -> ChunkResult:
        """Resize and check the decoded regions (side, side, 3) in `buffer`, and compute `output`."""
        result: ChunkResult = self._call_with_retries("process_regions", buffer, side, is_readable, grid, output)
        return result

    def process_compressed(
        self, buffer: SharedBuffer, tiles: CompressedTiles, grid: TileGrid, output: TileOutput
    ) -> ChunkResult | None:
        """Decode `tiles` first. Return None if the GPU cannot, and raise `GpuProcessError` on a fault."""
        result: ChunkResult | None = self._call("process_compressed", buffer, tiles, grid, output)
        return result

    def close(self) -> None:
        self._is_closed = True
        for process in self._processes:
            process.close()

    def _start_process(self, index: int) -> GpuProcess:
        if self._is_closed:
            raise NetworkError("The GPU runtime is closed.")
        process = GpuProcess(self._buffers.descriptors)
        self._processes[index : index + 1] = [process]
        return process

    def _load_encoders(self, index: int) -> None:
        arguments = self._sources, self._device_names[index], self._precision
        properties = self._processes[index].call("load_encoders", *arguments)
        for runtime, (precision, batch_size) in zip(self.runtimes, properties, strict=True):
            runtime.precision, runtime.batch_size = precision, batch_size

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call `method` in the least busy process, after restarting any that has failed."""
        with self._lock:
            for index, process in enumerate(self._processes):
                if process.failure:
                    process.close()
                    self._start_process(index)
                    self._load_encoders(index)
            process = min(self._processes, key=lambda candidate: candidate.pending_count)
        return process.call(method, *arguments, timeout=self._timeout)

    def _call_with_retries(self, method: str, *arguments: Any) -> Any:
        for _ in range(MAX_ATTEMPTS - 1):
            with suppress(GpuProcessError):
                return self._call(method, *arguments)
        try:
            return self._call(method, *arguments)
        except GpuProcessError as error:
            raise _create_network_error(error) from error


class GpuRuntime(Runtime):
    """The encoder `encoder_index` of `processes`."""

    device = "cuda"

    def __init__(self, processes: GpuProcessPool, buffers: BufferPool, encoder_index: int) -> None:
        self._processes = processes
        self._buffers = buffers
        self._encoders = (encoder_index,)

    def __call__(self, tiles: Pixels) -> Floats:
        features, side = [], tiles.shape[1]
        with self._buffers.acquire() as buffer:
            capacity = buffer.size // tiles[0].nbytes
            for start in range(0, len(tiles), capacity):
                chunk = tiles[start : start + capacity]
                buffer.get_tiles(len(chunk), side)[:] = chunk
                features.append(self._processes.encode_buffer(buffer, len(chunk), side, self._encoders))
        return np.concatenate(features)


def _create_network_error(error: GpuProcessError) -> NetworkError:
    return NetworkError(f"The GPU process {error}. Check the GPU's driver and free memory, or use --device cpu.")
