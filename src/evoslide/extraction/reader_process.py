"""Slides are read in separate processes, so that a decoder that crashes or hangs fails only one slide."""

import pickle
import queue
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from evoslide.extraction.child_process import reap_child, start_child
from evoslide.utils.errors import EvoslideError

PROGRAM = "from evoslide.extraction.reading import serve; serve()"


class ReaderProcess:
    """One reader process, started on demand and again after a crash. It inherits the open files `descriptors`."""

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        self._descriptors = descriptors
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._process is None:
                self._process = start_child(PROGRAM, self._descriptors)
            return self._process

    def call[Result](
        self, function: Callable[..., Result], path: Path, arguments: tuple[Any, ...], timeout: float
    ) -> Result:
        """Return `function(open_slide(path), *arguments)`, evaluated in the process within `timeout` seconds."""
        process = self.start()
        assert process.stdin and process.stdout
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        try:
            process.stdin.write(pickle.dumps((function, path, arguments)))
            process.stdin.flush()
            response: Result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            self.close()
            timer.join(0.2)
            has_timed_out = not timer.is_alive()
            cause = f"hung its reader for {timeout:.0f} s (--read-timeout)" if has_timed_out else "crashed its reader"
            raise EvoslideError(f"{path} {cause}. It is probably damaged: copy it or scan it again.") from error
        finally:
            timer.cancel()
        if isinstance(response, EvoslideError):
            raise response
        return response

    def kill(self) -> None:
        """Kill the process, which makes a pending `ask` raise."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            reap_child(process)


class ReaderPool:
    """`reader_count` reader processes that threads share. Each call may take `timeout` seconds."""

    def __init__(self, reader_count: int, descriptors: Sequence[int], timeout: float) -> None:
        self._timeout = timeout
        self._readers = [ReaderProcess(descriptors) for _ in range(reader_count)]
        self._idle_readers: queue.LifoQueue[ReaderProcess] = queue.LifoQueue()
        for reader in self._readers:
            self._idle_readers.put(reader)

    def start(self) -> None:
        """Start every process now, so that their imports overlap other work."""
        for reader in self._readers:
            reader.start()

    def call[Result](
        self, function: Callable[..., Result], path: Path, *arguments: Any, extra_timeout: float = 0.0
    ) -> Result:
        """Wait for an idle reader, and return `function(open_slide(path), *arguments)` from it."""
        reader = self._idle_readers.get()
        try:
            return reader.call(function, path, arguments, self._timeout + extra_timeout)
        finally:
            self._idle_readers.put(reader)

    def kill(self) -> None:
        for reader in self._readers:
            reader.kill()

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
