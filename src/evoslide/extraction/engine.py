"""The threads, reader processes, buffers and encoders that all slides of a run share."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context

from evoslide.encoders import devices
from evoslide.encoders.runtime import PRECISIONS, Runtime
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.encoder_setup import EncoderSetup
from evoslide.extraction.gpu_pipeline import GpuPipeline
from evoslide.extraction.gpu_process import GpuProcessPool
from evoslide.extraction.pipeline import HostPipeline, NetworkError, Pipeline
from evoslide.extraction.reader_process import ReaderPool
from evoslide.extraction.reading import MAX_OPEN_SLIDES
from evoslide.extraction.shared_buffers import BufferPool
from evoslide.io.feature_spec import FeatureSpec
from evoslide.utils.errors import EvoslideError, require_choice
from evoslide.utils.workers import raise_if_cancelled, resolve_worker_count

MAX_READERS = 32
HOST_BUFFER_TILES = 8
GPU_BUFFER_BYTES = 2**26
# Threads beyond one per core, so that a chunk is ready whenever a core or a GPU is free.
EXTRA_HOST_THREADS, EXTRA_GPU_THREADS = 2, 8


class ExtractionEngine:
    """Extracts features as `configs` specify, on `jobs` cores. It serves any number of slides until `close`.

    Attributes:
        setups: One for each encoder. `config`, `encoder` and `spec` are the first's, whose device all of them use.
        readers: The reader processes.
        max_active_slides: The number of slides to work on at once, so that their set-up overlaps others' tiles.
        encoding_slots: Limits the slides whose tiles are being read to those that a reader keeps open.
    """

    def __init__(self, configs: ExtractionConfig | Sequence[ExtractionConfig], jobs: int | None) -> None:
        self.setups = list(map(EncoderSetup, [configs] if isinstance(configs, ExtractionConfig) else configs))
        self.config = config = self.setups[0].config
        self.encoder = self.setups[0].encoder
        self.jobs = resolve_worker_count(jobs)

        reader_count = min(self.jobs, MAX_READERS)
        buffer_bytes = max(
            max(HOST_BUFFER_TILES, setup.config.views) * 3 * setup.encoder.tile_px**2 for setup in self.setups
        )
        if devices.may_use_cuda(config.device):
            thread_count = reader_count + EXTRA_GPU_THREADS
            buffer_bytes = max(buffer_bytes, GPU_BUFFER_BYTES)
            self.max_active_slides = 2 * MAX_OPEN_SLIDES
        else:
            thread_count = self.jobs + EXTRA_HOST_THREADS
            self.max_active_slides = min(self.jobs + 1, MAX_OPEN_SLIDES)
        self.encoding_slots = threading.Semaphore(MAX_OPEN_SLIDES)
        self._max_queued_items = thread_count + self.jobs
        self._threads = ThreadPoolExecutor(thread_count)
        self._buffers = BufferPool(thread_count, buffer_bytes)
        self.readers = ReaderPool(reader_count, self._buffers.descriptors, config.read_timeout)
        self._runtime_stack = ExitStack()  # closes the runtimes
        self._pipeline: Pipeline | None = None
        self._pipeline_lock = threading.Lock()

    @property
    def spec(self) -> FeatureSpec:
        return self.setups[0].spec

    def get_pipeline(self) -> Pipeline:
        """Return the pipeline, loading the encoders on first use. A run whose bags are all current loads none."""
        with self._pipeline_lock:
            if self._pipeline is None:
                self.readers.start()
                try:
                    self._pipeline = self._create_pipeline()
                except EvoslideError as error:
                    raise NetworkError(str(error)) from error
            return self._pipeline

    def get_runtime(self, encoder_index: int = 0) -> Runtime:
        """Return a loaded encoder, for tiles that do not come from a slide."""
        return self.get_pipeline().runtimes[encoder_index]

    def preload_pipeline(self) -> None:
        """Start loading the encoders in the background. `get_pipeline` raises any error again."""
        if self._pipeline is None and not self._pipeline_lock.locked():
            self._threads.submit(copy_context().run, self.get_pipeline)

    def map_ordered[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` for each item in order, computed on the engine's threads a few items ahead."""
        futures: deque[Future[Result]] = deque()
        try:
            for item in items:
                raise_if_cancelled()
                futures.append(self._threads.submit(copy_context().run, function, item))
                if len(futures) > self._max_queued_items:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.readers.kill()  # unblocks the threads that wait for a reader
        self._runtime_stack.close()
        self._threads.shutdown()
        self.readers.close()
        self._buffers.close()

    def _create_pipeline(self) -> Pipeline:
        device, precision = self.config.device, self.config.precision
        require_choice("--precision", precision, PRECISIONS)
        devices.require_device_name(device)
        encoders = [setup.encoder for setup in self.setups]
        self._runtime_stack.close()  # an attempt that failed may have left some
        if devices.may_use_cuda(device):
            processes = GpuProcessPool(encoders, precision, self._buffers, self.config.read_timeout)
            self._runtime_stack.callback(processes.close)
            if processes.start(device):
                for encoder in encoders:
                    encoder.release_network()
                return GpuPipeline(processes, self.readers, self._buffers)
            self._runtime_stack.close()
        has_mps = devices.may_use_mps(device) and devices.list_devices(device)
        runtimes = []
        for encoder in encoders:
            runtime = encoder.load_runtime("mps" if has_mps else "cpu", precision, self.jobs)
            runtimes.append(self._runtime_stack.enter_context(closing(runtime)))
            encoder.release_network()
        return HostPipeline(runtimes, self.readers, self._buffers)
