"""Networks compiled ahead of time by AOTInductor, and their cache.

A cached network loads without timm or the compiler, in a fraction of the time that building the network takes.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from evoslide.encoders.runtime import NetworkSource, compute_checksums
from evoslide.encoders.torch_network import DeviceNetwork
from evoslide.utils.cache import load_cache, save_cache
from evoslide.utils.files import atomic_write, lock_file

MIN_COSINE = 0.9999  # between the compiled and the uncompiled network's features
PROGRAM = "from evoslide.encoders.compilation import serve; serve()"


@dataclass(frozen=True)
class CompilationTarget:
    """An encoder, with everything else that its compiled code depends on."""

    source: NetworkSource
    device: torch.device
    precision: str
    batch_size: int

    def get_cache_path(self, suffix: str) -> Path:
        """Return the path of the entry's code (".pt2"), weights (".pt") or checksums (".npz")."""
        assert self.source.cache_directory
        hardware = "cpu"
        if self.device.type == "cuda":
            hardware = "sm{}{}".format(*torch.cuda.get_device_capability(self.device))
        name = f"{self.source.cache_key}-torch{torch.__version__}-{hardware}-{self.precision}-{self.batch_size}"
        return self.source.cache_directory / f"{name}{suffix}"

    def compute_checksums(self) -> list[int]:
        return compute_checksums([self.get_cache_path(".pt2"), self.get_cache_path(".pt")])

    def is_cached(self) -> bool:
        """Return whether the cache has an intact entry."""
        record = self.source.cache_directory and load_cache(self.get_cache_path(".npz"))
        return bool(record and record["sums"].tolist() == self.compute_checksums())


class CompiledNetwork:
    """The cached network of `target`. It takes exactly `target.batch_size` tiles."""

    def __init__(self, target: CompilationTarget) -> None:
        weights = torch.load(target.get_cache_path(".pt"), "cpu", weights_only=True, mmap=True)
        self._weights = [tensor.to(target.device) for tensor in weights]
        device_index = -1 if target.device.index is None else target.device.index
        # `torch._inductor.aoti_load_package` wraps this class, but imports the whole compiler first.
        loader_class = torch._C._aoti.AOTIModelPackageLoader
        is_single_threaded = True  # otherwise a call waits for the previous batch while it holds the GIL
        self._loader = loader_class(str(target.get_cache_path(".pt2")), "model", is_single_threaded, 1, device_index)

    def __call__(self, tiles: Tensor) -> Tensor:
        features: Tensor = self._loader.run([tiles, *self._weights])[0]
        return features


class _FunctionModule(nn.Module):
    """A module without parameters, so that exporting it embeds no weights in the code."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def compile_network(target: CompilationTarget) -> None:
    """Compile `target` into the cache unless it is there. This needs a C++ compiler and the CUDA toolkit."""
    with lock_file(target.get_cache_path(".pt2")), lock_file(target.get_cache_path(".pt")), torch.no_grad():
        if target.is_cached():
            return
        network = DeviceNetwork(target.source.network, target.device, target.precision)
        state = {name: tensor.detach() for name, tensor in (*network.named_parameters(), *network.named_buffers())}

        def run_network(tiles: Tensor, *weights: Tensor) -> Tensor:
            features: Tensor = torch.func.functional_call(network, dict(zip(state, weights, strict=True)), (tiles,))
            return features

        shape = target.batch_size, target.source.tile_px, target.source.tile_px, 3
        tiles = torch.randint(256, shape, dtype=torch.uint8, device=target.device)
        program = torch.export.export(_FunctionModule(run_network), (tiles, *state.values()))
        with atomic_write(target.get_cache_path(".pt2")) as partial_path, partial_path.open("w+b") as file:
            torch._inductor.aoti_compile_and_package(program, package_path=file)
        with atomic_write(target.get_cache_path(".pt")) as partial_path, partial_path.open("w+b") as file:
            torch.save([tensor.cpu() for tensor in state.values()], file)

        cosine = torch.cosine_similarity(CompiledNetwork(target)(tiles), network(tiles)).min().item()
        if not cosine >= MIN_COSINE:
            raise RuntimeError(f"the compiled network's features have a cosine of {cosine}, under {MIN_COSINE}")
        save_cache(target.get_cache_path(".npz"), {"sums": np.array(target.compute_checksums())})


def start_compilation(target: CompilationTarget) -> subprocess.Popen[bytes]:
    """Run `compile_network(target)` in a low-priority process, which ends when its standard input is closed."""
    assert target.source.cache_directory
    compiler_cache = target.source.cache_directory / "inductor"  # an interrupted compilation resumes from it
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "TORCHINDUCTOR_CACHE_DIR": str(compiler_cache),
        "TRITON_CACHE_DIR": str(compiler_cache / "triton"),
    }
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", PROGRAM],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    pickle.dump(target, process.stdin)
    process.stdin.flush()
    return process


def serve() -> None:
    """Run the process that `start_compilation` starts."""

    def exit_with_parent() -> None:
        os.read(0, 1)
        os.killpg(os.getpid(), signal.SIGKILL)  # the group holds this process and the compiler's subprocesses

    os.nice(10)
    target = pickle.load(sys.stdin.buffer)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if target.device.type == "cuda":
        torch.cuda.set_device(target.device)
    compile_network(target)
