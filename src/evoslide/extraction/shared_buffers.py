"""Buffers in memory that the main process shares with its reader and GPU processes.

The memory has no name in any file system. It does not count against /dev/shm, and the kernel frees it when the last
process exits, however that happens. Pages are allocated when they are first written.
"""

import math
import mmap
import os
import queue
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from evoslide.utils.arrays import Pixels

_mappings: dict[SharedBuffer, Pixels] = {}  # the buffers that this process has mapped


@dataclass(frozen=True)
class SharedBuffer:
    """A picklable reference to one buffer of a `BufferPool`."""

    pool_id: str
    descriptor: int  # child processes inherit it under the same number; unused on Windows
    offset: int
    size: int

    def get_bytes(self) -> Pixels:
        """Return the whole buffer as a flat array."""
        if self not in _mappings:
            if sys.platform == "win32":
                mapping = mmap.mmap(-1, self.size, tagname=f"evoslide-{self.pool_id}-{self.offset}")
            else:
                mapping = mmap.mmap(self.descriptor, self.size, offset=self.offset)
            _mappings[self] = np.frombuffer(mapping, np.uint8)
        return _mappings[self]

    def get_tiles(self, tile_count: int, side: int) -> Pixels:
        """Return the start of the buffer as an array (tile_count, side, side, 3)."""
        shape = tile_count, side, side, 3
        return self.get_bytes()[: math.prod(shape)].reshape(shape)


class BufferPool:
    """`buffer_count` buffers of at least `buffer_bytes` each. Child processes must inherit `descriptors`."""

    def __init__(self, buffer_count: int, buffer_bytes: int) -> None:
        granularity = mmap.ALLOCATIONGRANULARITY
        self.buffer_bytes = -(-buffer_bytes // granularity) * granularity
        self.descriptors = [] if sys.platform == "win32" else [_create_anonymous_file(buffer_count * self.buffer_bytes)]
        pool_id, descriptor = uuid.uuid4().hex, next(iter(self.descriptors), -1)
        self._buffers = [
            SharedBuffer(pool_id, descriptor, index * self.buffer_bytes, self.buffer_bytes)
            for index in range(buffer_count)
        ]
        self._idle_buffers: queue.LifoQueue[SharedBuffer] = queue.LifoQueue()  # reuse keeps the fewest pages resident
        for buffer in self._buffers:
            self._idle_buffers.put(buffer)

    @contextmanager
    def acquire(self) -> Iterator[SharedBuffer]:
        """Wait for a buffer, and hold it for the duration of the block."""
        buffer = self._idle_buffers.get()
        try:
            buffer.get_bytes()  # on Windows, the memory exists only while a process maps it
            yield buffer
        finally:
            self._idle_buffers.put(buffer)

    def close(self) -> None:
        for buffer in self._buffers:
            _mappings.pop(buffer, None)
        while self.descriptors:
            os.close(self.descriptors.pop())


def _create_anonymous_file(size: int) -> int:
    """Return the descriptor of a sparse file of `size` bytes that has no path."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("evoslide")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
