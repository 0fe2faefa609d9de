"""One level of parallelism: a thread pool for functions that release the GIL, with single-threaded BLAS."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache

from threadpoolctl import ThreadpoolController

from evoslide.utils.errors import EvoslideError

_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_events", default=())
_blas_lock = threading.Lock()
_blas_limit = ExitStack()
_blas_reference_count = 0


def resolve_worker_count(jobs: int | None) -> int:
    """Convert `jobs` to a positive worker count.

    None and -1 mean every core that the CPU affinity and the cgroup quota allow; -2 means all but one, and so on.
    """
    if jobs == 0:
        raise EvoslideError("jobs cannot be 0. Omit it to use every core.")
    if jobs is not None and jobs > 0:
        return jobs
    from joblib import cpu_count

    return max(1, cpu_count() + 1 + (jobs or -1))


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 - SciPy bundles a separate BLAS, which threadpoolctl detects only once loaded

    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that floating-point sums do not depend on the core count.

    The limit is process-wide and reference-counted: it is removed when the last block exits.
    """
    global _blas_reference_count
    with _blas_lock:
        if _blas_reference_count == 0:
            _blas_limit.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _blas_reference_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_reference_count -= 1
            if _blas_reference_count == 0:
                _blas_limit.close()


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if an enclosing `thread_map` was interrupted or has failed. Call this in long loops."""
    if any(event.is_set() for event in _cancel_events.get()):
        raise CancelledError


def thread_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], jobs: int | None
) -> list[Result]:
    """Apply `function` to each of `items` on a thread pool, and return the results in order.

    `jobs` is the worker count, as in `resolve_worker_count`. Each call runs in a copy of the caller's context. The
    first exception cancels the remaining calls and is re-raised.
    """
    worker_count = resolve_worker_count(jobs)
    if worker_count == 1:
        return [function(item) for item in items]
    cancel_event = threading.Event()
    context = copy_context()
    context.run(_cancel_events.set, (*_cancel_events.get(), cancel_event))
    pool = ThreadPoolExecutor(worker_count)
    try:
        futures = [pool.submit(context.copy().run, function, item) for item in items]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()  # re-raises a failure without waiting for earlier items
        return [future.result() for future in futures]
    finally:
        cancel_event.set()
        pool.shutdown(cancel_futures=True)
