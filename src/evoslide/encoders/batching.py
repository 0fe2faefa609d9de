"""Packing tiles from concurrent callers into full batches, so that batches span chunks and slides."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor


class StreamMarker:
    """The work queued so far on the current CUDA stream of `device`. Other devices are synchronous."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(blocking=True)  # the default busy-waits, which would cost a core
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


@dataclass
class _Request:
    tiles: Tensor
    submitted_count: int = 0
    feature_slices: list[Tensor] = field(default_factory=list)
    last_batch: Future[StreamMarker] = field(default_factory=Future)


class TileBatcher:
    """Runs a network on a thread of its own. A partial batch runs only if the device would otherwise be idle.

    Args:
        run_network: Takes a tile count, and returns the features of at least that many leading rows of `batch`.
        batch: The network's input, (batch size, tile_px, tile_px, 3).
    """

    def __init__(self, run_network: Callable[[int], Tensor], batch: Tensor) -> None:
        self._run_network = run_network
        self._batch = batch
        self._requests: deque[_Request] = deque()
        self._queued_count = 0
        self._is_closed = False
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._run_batches, daemon=True)
        self._thread.start()

    def encode(self, tiles: Tensor) -> Tensor:
        """Return the features of at least one tile, on the host. Work that writes `tiles` must have finished."""
        request = _Request(tiles)
        with self._condition:
            if self._is_closed:
                raise RuntimeError("the runtime is closed")
            self._requests.append(request)
            self._queued_count += len(tiles)
            self._condition.notify()
        request.last_batch.result().wait()
        return torch.cat([features.cpu() for features in request.feature_slices])

    def close(self) -> None:
        """Finish the queued requests, and stop the thread."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _run_batches(self) -> None:
        device = self._batch.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))
        previous_batch = latest_batch = StreamMarker(device)
        try:
            while self._wait_for_requests():
                # Queue one full batch behind the running one. A partial batch waits, and may fill meanwhile.
                previous_batch.wait()
                if self._queued_count < len(self._batch):
                    latest_batch.wait()
                previous_batch, latest_batch = latest_batch, self._submit_batch()
        except Exception as error:
            with self._condition:
                self._is_closed = True
                for request in self._requests:
                    request.last_batch.set_exception(error)

    def _wait_for_requests(self) -> bool:
        with self._condition:
            self._condition.wait_for(lambda: self._requests or self._is_closed)
            return bool(self._requests)

    def _submit_batch(self) -> StreamMarker:
        """Copy the oldest queued tiles into the batch, start the network, and give each request its rows."""
        with self._condition:
            requests = list(self._requests)
        assignments, tile_count = [], 0
        for request in requests:
            tiles = request.tiles[request.submitted_count :][: len(self._batch) - tile_count]
            if not len(tiles):
                break
            rows = slice(tile_count, tile_count + len(tiles))
            self._batch[rows] = tiles
            assignments.append((request, rows))
            request.submitted_count += len(tiles)
            tile_count += len(tiles)

        features = self._run_network(tile_count)
        marker = StreamMarker(self._batch.device)
        with self._condition:
            self._queued_count -= tile_count
            for request, rows in assignments:
                request.feature_slices.append(features[rows])
                if request.submitted_count == len(request.tiles):
                    self._requests.popleft().last_batch.set_result(marker)
        return marker
