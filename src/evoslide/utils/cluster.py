"""Running independent tasks on the user's Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from evoslide import progress
from evoslide.utils import extras
from evoslide.utils.errors import EvoslideError

_CONNECT_TIMEOUT_SECONDS = 15
_POLL_SECONDS = 3


def cluster_map[Result](
    function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]], address: str
) -> Iterator[tuple[int, Result | None]]:
    """Call `function` on the cluster, once for each tuple in `arguments`.

    Args:
        function: A picklable function.
        arguments: The positional arguments of each task.
        address: The address of the Dask scheduler.

    Yields:
        Each task's index in `arguments` and its result, in order of completion. Dask retries a task whose worker
        dies; the result is None if the retries are exhausted.
    """
    distributed = extras.import_optional("distributed")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EvoslideError(f"Cannot connect to a Dask scheduler at {address}. Start one: dask scheduler.") from error
    with client:
        try:
            yield from _run_tasks(client, function, arguments, address)
        except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError) as error:
            raise _create_connection_error(address) from error


def _run_tasks[Result](
    client: Any, function: Callable[..., Result], arguments: Sequence[tuple[Any, ...]], address: str
) -> Iterator[tuple[int, Result | None]]:
    from distributed import KilledWorker

    finished: SimpleQueue[Any] = SimpleQueue()
    task_indices = {}
    for index, task_arguments in enumerate(arguments):
        # Bind the arguments with partial, because Dask interprets a tuple argument as a nested task.
        future = client.submit(partial(function, *task_arguments), pure=False)
        future.add_done_callback(finished.put)
        task_indices[future] = index
    for _ in arguments:
        future = _wait_for_task(client, finished, address)
        try:
            yield task_indices[future], future.result()
        except KilledWorker:
            yield task_indices[future], None


def _wait_for_task(client: Any, finished: SimpleQueue[Any], address: str) -> Any:
    """Return the next future of `finished`. A batch queue may hold workers back for hours, so there is no timeout."""
    has_reported = False
    while True:
        with suppress(Empty):
            return finished.get(timeout=_POLL_SECONDS)
        if client.status != "running":
            raise _create_connection_error(address)
        try:
            has_workers = bool(client.nthreads())
        except OSError as error:
            raise _create_connection_error(address) from error
        if not has_workers and not has_reported:
            progress.log_message(f"The Dask scheduler at {address} has no workers. Waiting for one.")
            has_reported = True


def _create_connection_error(address: str) -> EvoslideError:
    return EvoslideError(
        f"The connection to the Dask scheduler at {address} was lost. Start it again, and repeat the command: "
        "finished work is kept."
    )
