"""Log messages and progress bars on standard error. There is no output outside a `shown()` block."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

type ProgressCallback = Callable[[float], None]  # called with each increment of completed work

_FIRST_LOG_DELAY_SECONDS = 3.0
_LOG_INTERVAL_SECONDS = 30.0

_console: ContextVar[Console | None] = ContextVar("console", default=None)


def ignore_progress(amount: float) -> None:
    """Discard `amount`. This is the default `ProgressCallback`."""


def scale_progress(on_progress: ProgressCallback, factor: float) -> ProgressCallback:
    """Return a callback that multiplies each increment by `factor` and passes it to `on_progress`."""
    return lambda amount: on_progress(amount * factor)


@contextmanager
def shown() -> Iterator[None]:
    """Enable log messages and progress bars in the current context."""
    token = _console.set(Console(stderr=True, markup=False, highlight=False, emoji=False))
    try:
        yield
    finally:
        _console.reset(token)


def escape_control_characters(text: str) -> str:
    """Escape the unprintable characters of `text`, except newlines, so that it cannot control a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def format_duration(seconds: float) -> str:
    """Format a duration given in `seconds`, as in "45 s", "12 min" or "2.5 hours"."""
    if seconds < 120:
        return f"{max(1, seconds):.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} hours"


def log_message(message: str) -> None:
    """Print `message` to standard error, if output is enabled."""
    if console := _console.get():
        console.print(escape_control_characters(message), soft_wrap=True)


@contextmanager
def track_progress(title: str, total: float) -> Iterator[ProgressCallback]:
    """Show a progress bar on a terminal, or periodic log lines if standard error is redirected.

    Args:
        title: The label of the bar or of each line.
        total: The sum of all increments. Nothing is shown unless it is positive.

    Yields:
        A thread-safe callback that takes each increment.
    """
    console = _console.get()
    if console is None or total <= 0:
        yield ignore_progress
    elif console.is_terminal:
        columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("left")
        with Progress(*columns, TimeRemainingColumn(), console=console, speed_estimate_period=600) as progress:
            task_id = progress.add_task(title, total=total)
            yield lambda amount: progress.advance(task_id, amount)
            progress.update(task_id, completed=total)
    else:
        yield _ProgressLogger(console, title, total).add_progress


class _ProgressLogger:
    """Logs the remaining time. The rate is measured from the first increment, which excludes start-up time."""

    def __init__(self, console: Console, title: str, total: float) -> None:
        self._console = console
        self._title = title
        self._total = total
        self._fraction = 0.0
        self._start_fraction = 0.0
        self._start_time = 0.0
        self._next_log_time = 0.0
        self._lock = threading.Lock()

    def add_progress(self, amount: float) -> None:
        """Add `amount` to the completed work, and log an estimate if one is due."""
        with self._lock:
            self._fraction += amount / self._total
            now = time.monotonic()
            if not self._start_fraction:
                self._start_fraction = self._fraction
                self._start_time = now
                self._next_log_time = now + _FIRST_LOG_DELAY_SECONDS
            elapsed = now - self._start_time
            # Early steps may include compilation, so an early estimate needs more completed work.
            min_measured_fraction = 0.02 if elapsed > _LOG_INTERVAL_SECONDS else 0.1
            if now >= self._next_log_time and self._start_fraction + min_measured_fraction < self._fraction < 0.999:
                self._next_log_time = now + _LOG_INTERVAL_SECONDS
                remaining = elapsed * (1 - self._fraction) / (self._fraction - self._start_fraction)
                self._console.print(f"{self._title}: {self._fraction:.0%}, about {format_duration(remaining)} left")
