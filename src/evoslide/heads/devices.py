"""Device selection, thread limits and host-to-device transfers for the neural heads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from evoslide.utils.errors import EvoslideError

TRANSFER_ALIGNMENT = 256  # bytes; each array in a transfer buffer starts at a multiple of this

_get_default_thread_count = cache(torch.get_num_threads)


def is_cpu(device: torch.device) -> bool:
    """Return whether `device` takes the CPU code paths. Tests patch this to run the GPU paths without a GPU."""
    return device.type == "cpu"


def resolve_device(name: str) -> torch.device:
    """Parse `name`, which must be "cpu", "cuda" or "cuda:N", and check that the device exists."""
    if name == "cpu":
        return torch.device("cpu")
    cuda_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available_names = ["cpu", "cuda", *cuda_names] if cuda_names else ["cpu"]
    if name not in available_names:
        raise EvoslideError(f"A neural head cannot run on device {name!r}. Available: {', '.join(available_names)}.")
    return torch.device(name)


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Run the calling thread's CPU operations on one thread, so that sums do not depend on the core count."""
    default_count = _get_default_thread_count()
    # A thread's first call adopts the count that any thread set last, and would otherwise override the limit later.
    torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(default_count)


@contextmanager
def use_device(name: str) -> Iterator[torch.device]:
    """Make the device `name` current in the calling thread and yield it, with CPU operations on one thread."""
    device = resolve_device(name)
    with limit_torch_threads(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        try:
            yield device
        except torch.OutOfMemoryError as error:
            raise EvoslideError(
                f"A neural head ran out of memory on device {name!r}. Lower --jobs, or use --device cpu."
            ) from error


def transfer_arrays(arrays: Mapping[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    """Return `arrays` as tensors on `device`, under the same keys.

    CPU tensors share memory with the arrays. For a GPU, the arrays are packed into one pinned buffer and sent in one
    asynchronous copy, so the host does not wait for queued kernels.
    """
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    if is_cpu(device):
        return tensors

    byte_ranges, byte_count = {}, 0
    for key, array in arrays.items():
        byte_ranges[key] = slice(byte_count, byte_count + array.nbytes)
        byte_count += array.nbytes + -array.nbytes % TRANSFER_ALIGNMENT

    def get_view(buffer: Tensor, key: str) -> Tensor:
        return buffer[byte_ranges[key]].view(tensors[key].dtype).view(tensors[key].shape)

    host_buffer = torch.empty(byte_count, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for key, tensor in tensors.items():
        get_view(host_buffer, key).copy_(tensor)
    device_buffer = host_buffer.to(device, non_blocking=True)
    return {key: get_view(device_buffer, key) for key in tensors}
