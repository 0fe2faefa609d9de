"""Cleaning up when a job scheduler or a closed terminal ends the process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def _raise_exit(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal_number, signal.SIG_IGN)  # a repeated signal must not interrupt the clean-up
    raise SystemExit(128 + signal_number)


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit` in the block, so that `finally` clauses run.

    A signal that the caller handles or ignores is left alone, as is every signal outside the main thread.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [
        number for number in TERMINATION_SIGNALS if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in signals:
        signal.signal(number, _raise_exit)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory for patient data, which is deleted also when the process is terminated."""
    with exit_on_termination(), TemporaryDirectory(prefix="evoslide-") as name:
        yield Path(name)
