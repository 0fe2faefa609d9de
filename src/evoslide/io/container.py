"""The model container: a safetensors file with a JSON header and a checksum for each array."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from evoslide.utils.arrays import ArrayDict
from evoslide.utils.errors import EvoslideError, wrap_read_errors
from evoslide.utils.files import atomic_write

VERSION = 2

_HEADER_KEY = "evoslide"  # the safetensors metadata entry: a hexadecimal CRC-32, then the JSON that it covers
_HEADER_CHECKSUM_LENGTH = 8
_READ_REMEDY = "It is corrupt, or evoslide did not write it. Restore it from a backup, or run fit again."


def write_container(path: Path, kind: str, metadata: dict[str, Any], arrays: ArrayDict) -> None:
    """Atomically write a container.

    Args:
        path: The output file.
        kind: The type of content, such as "model", which `Container` verifies.
        metadata: JSON-serialisable values.
        arrays: The arrays, by name.
    """
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    checksums = {name: _compute_array_checksum(array) for name, array in arrays.items()}
    header = {"kind": kind, "version": VERSION, "facts": metadata, "checksums": checksums}
    header_json = json.dumps(header, sort_keys=True)
    with atomic_write(path) as temporary_path:
        # safetensors creates its file with a restrictive mode. Record the default mode, and restore it afterwards.
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(arrays, temporary_path, {_HEADER_KEY: _compute_header_checksum(header_json) + header_json})
        except SafetensorError as error:
            raise EvoslideError(
                f"{path} cannot be written ({error}). Free some disk space; the file is unchanged."
            ) from error
        temporary_path.chmod(default_mode)


class Container(Mapping[str, NDArray[Any]]):
    """A read-only mapping of a container's arrays. Each array is read and verified on access.

    Args:
        path: A file that `write_container` wrote.
        kind: The expected type of content.

    Attributes:
        metadata: The `metadata` that was passed to `write_container`.
        version: The file's format version, at most `VERSION`.
    """

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        with wrap_read_errors(path, _READ_REMEDY):
            self._file = safe_open(path, "numpy")
            entry = self._file.metadata()[_HEADER_KEY]
            expected_checksum, header_json = entry[:_HEADER_CHECKSUM_LENGTH], entry[_HEADER_CHECKSUM_LENGTH:]
            header = json.loads(header_json)
            if header["version"] > VERSION:
                raise EvoslideError(
                    f"{path} was written by a newer evoslide (format {header['version']}). Upgrade evoslide."
                )
            if _compute_header_checksum(header_json) != expected_checksum:
                raise ValueError("checksum mismatch in the header")
        if header["kind"] != kind:
            raise EvoslideError(f"{path} contains a {header['kind']}, not a {kind}. Pass the path of a {kind}.")
        self.version: int = header["version"]
        self.metadata: dict[str, Any] = header["facts"]
        self._checksums: dict[str, int] = header["checksums"]

    def close(self) -> None:
        """Unmap the file, which Windows requires before it is replaced. No array can be read afterwards."""
        self._file.__exit__(None, None, None)

    def __getitem__(self, name: str) -> NDArray[Any]:
        expected_checksum = self._checksums[name]
        with wrap_read_errors(self.path, _READ_REMEDY):
            array: NDArray[Any] = self._file.get_tensor(name)
            if _compute_array_checksum(array) != expected_checksum:
                raise ValueError(f"checksum mismatch in array {name}")
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)


def _compute_array_checksum(array: NDArray[Any]) -> int:
    """Return the CRC-32 of the dtype, shape and bytes of a contiguous `array`."""
    type_checksum = zlib.crc32(f"{array.dtype}{array.shape}".encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, type_checksum)


def _compute_header_checksum(header_json: str) -> str:
    return f"{zlib.crc32(header_json.encode()):08x}"
