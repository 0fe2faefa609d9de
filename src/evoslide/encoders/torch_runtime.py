"""Encoders on one GPU: in half precision, in full batches, and compiled once the work justifies it."""

import subprocess
import time
from collections.abc import Callable

import torch
from torch import Tensor

from evoslide.encoders.batching import StreamMarker, TileBatcher
from evoslide.encoders.compilation import CompilationTarget, CompiledNetwork, start_compilation
from evoslide.encoders.runtime import NetworkSource, Runtime
from evoslide.encoders.torch_network import CudaGraphNetwork, DeviceNetwork
from evoslide.utils.arrays import Floats, Pixels

LARGE_GPU_BYTES = 20 * 2**30
LARGE_BATCH_PIXELS, SMALL_BATCH_PIXELS = 256 * 224**2, 64 * 224**2
COMPILE_AFTER_SECONDS = 30.0  # of uncompiled network time; a shorter job would end before the compiler does


def create_compilation_target(source: NetworkSource, device_name: str, precision: str) -> CompilationTarget:
    """Resolve the precision and the batch size with which `source` runs on a device."""
    device = torch.device(device_name)
    is_large = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= LARGE_GPU_BYTES
    batch_size = max(1, (LARGE_BATCH_PIXELS if is_large else SMALL_BATCH_PIXELS) // source.tile_px**2)
    return CompilationTarget(source, device, "fp16" if precision == "auto" else precision, batch_size)


class TorchRuntime(Runtime):
    """Runs `source` on the torch device `device_name`.

    On CUDA it uses the cached compiled network if there is one. Otherwise it starts with a CUDA graph, compiles in
    another process after `COMPILE_AFTER_SECONDS`, and switches if that succeeds. No tile waits for the compiler.
    """

    def __init__(self, source: NetworkSource, device_name: str, precision: str) -> None:
        self._target = target = create_compilation_target(source, device_name, precision)
        self.device, self.precision, self.batch_size = target.device.type, target.precision, target.batch_size
        shape = self.batch_size, source.tile_px, source.tile_px, 3
        self._batch = torch.zeros(shape, dtype=torch.uint8, device=target.device)
        self._compiler: subprocess.Popen[bytes] | None = None
        self._batches_until_compilation: int | None = None
        self._network: Callable[[Tensor], Tensor] | None = None
        if self.device == "cuda":
            StreamMarker(target.device).wait()
            with torch.cuda.device(target.device), torch.cuda.stream(torch.cuda.Stream(target.device)):
                self._network = self._load_compiled_network() or self._record_cuda_graph()
        else:
            self._network = DeviceNetwork(source.network, target.device, self.precision)
        self._batcher = TileBatcher(self._run_network, self._batch)

    @property
    def is_compiled(self) -> bool:
        return isinstance(self._network, CompiledNetwork)

    def __call__(self, tiles: Pixels) -> Floats:
        return self.encode(torch.tensor(tiles))

    def encode(self, tiles: Tensor) -> Floats:
        """Map (tiles, tile_px, tile_px, 3) on any device to features. Work that writes `tiles` must have finished."""
        return self._batcher.encode(tiles).numpy()

    def close(self) -> None:
        self._batcher.close()
        self._network = None  # a compiled network's destructor removes its temporary files
        if self._compiler is not None:
            self._compiler.communicate()

    def _load_compiled_network(self) -> CompiledNetwork | None:
        """Return the cached compiled network, or None if there is none or it does not run on this machine."""
        if not self._target.is_cached():
            return None
        try:
            network = CompiledNetwork(self._target)
            network(self._batch)
        except RuntimeError, TypeError, AttributeError:
            return None
        StreamMarker(self._target.device).wait()
        return network

    def _record_cuda_graph(self) -> CudaGraphNetwork:
        """Record the uncompiled network, and time it to schedule its compilation."""
        source, device = self._target.source, self._target.device
        network = CudaGraphNetwork(DeviceNetwork(source.network, device, self.precision), self._batch)
        start = time.perf_counter()
        network(self._batch)
        StreamMarker(device).wait()
        if source.cache_directory is not None:
            self._batches_until_compilation = 1 + int(COMPILE_AFTER_SECONDS / (time.perf_counter() - start))
        return network

    def _run_network(self, tile_count: int) -> Tensor:
        self._advance_compilation()
        assert self._network
        if self.device == "cuda":
            return self._network(self._batch)  # its shape is fixed
        return self._network(self._batch[:tile_count]).cpu()

    def _advance_compilation(self) -> None:
        """Start the compiler when it is due, and switch networks when it has finished."""
        device = self._target.device
        if self._batches_until_compilation is not None:
            self._batches_until_compilation -= 1
            if self._batches_until_compilation == 0:
                free_bytes, total_bytes = torch.cuda.mem_get_info(device)
                if free_bytes > total_bytes / 2:  # the compiler loads a second copy of the network
                    self._compiler = start_compilation(self._target)
        if self._compiler is not None and self._compiler.poll() is not None:
            self._compiler.communicate()
            self._compiler = None
            self._network = self._load_compiled_network() or self._network
