"""The interfaces between an encoder and the runtimes that execute it."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from evoslide.encoders.catalogue import EncoderSpec
from evoslide.utils.arrays import Floats, Pixels

if TYPE_CHECKING:
    from evoslide.encoders.network import Network

PRECISIONS = ("auto", "fp32", "bf16", "fp16")


class NetworkSource(Protocol):
    """What a runtime needs from an encoder. It is picklable, so another process can load the same network."""

    spec: EncoderSpec
    tile_px: int
    cache_key: str
    cache_directory: Path | None

    @property
    def network(self) -> Network:
        """The torch module, loaded on first use. A runtime with a warm cache never reads it."""

    def release_network(self) -> None:
        """Drop the reference to `network`."""


class Runtime(ABC):
    """An encoder that is loaded on a device."""

    device: str  # "cpu", "cuda" or "mps"
    precision: str
    batch_size: int  # the number of tiles that it is efficient to pass at once

    @abstractmethod
    def __call__(self, tiles: Pixels) -> Floats:
        """Map RGB tiles (tiles, tile_px, tile_px, 3) to features (tiles, features). Thread-safe."""

    def close(self) -> None:  # noqa: B027
        """Stop the runtime's threads and processes, if it has any."""


def compute_checksums(paths: Iterable[Path]) -> list[int]:
    """Return the CRC-32 of each of `paths` that is not missing or empty. Runtimes do not detect corrupt weights."""
    return [zlib.crc32(np.memmap(path, mode="r").data) for path in paths if path.exists() and path.stat().st_size]
