"""File system helpers: atomic writes, write locks, the cache directory and safe file names."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

_MAX_FILENAME_LENGTH = 80
_LOCK_MODE = 0o666  # a lock file is empty, and whoever may write to its directory must be able to take it


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block raises no exception.

    If the process is killed, `path` holds either its old or its new contents. An existing file keeps its mode.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{_hash_filename(path)}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8, without newline translation."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: object) -> None:
    """Atomically write `value` to `path` as indented JSON. NaN and infinities are written as null."""
    finite_value = json.loads(json.dumps(value), parse_constant=lambda constant: None)
    write_text(path, json.dumps(finite_value, indent=2, ensure_ascii=False) + "\n")


def get_cache_directory(name: str) -> Path | None:
    """Return the private subdirectory `name` of the user's cache, creating it if needed.

    The environment variable `EVOSLIDE_CACHE` overrides the cache's location. Return None if it is not writable.
    """
    from platformdirs import user_cache_dir

    root = Path(os.environ.get("EVOSLIDE_CACHE") or user_cache_dir("evoslide"))
    if root.parts[0] == "~":  # the user has no home directory
        return None
    directory = root / name
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return directory if os.access(directory, os.W_OK) else None


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive write lock on `path`, and delete the temporary files that a killed writer left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name_hash = _hash_filename(path)
    lock_path = path.with_name(f".{name_hash}.lock")
    had_previous_writer = lock_path.exists()
    with _acquire_lock(lock_path):
        if had_previous_writer:  # listing the directory for every new file would take quadratic time
            for stale_path in path.parent.glob(f".{name_hash}.*.partial"):
                stale_path.unlink(missing_ok=True)
        yield


def _acquire_lock(lock_path: Path) -> AbstractContextManager[object]:
    from filelock import FileLock, SoftFileLock

    try:
        return FileLock(lock_path, mode=_LOCK_MODE).acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    # The file system has no lock service, as on some NFS mounts. The existence of a second file is then the lock.
    return SoftFileLock(lock_path.with_suffix(".softlock"), mode=_LOCK_MODE).acquire()


def sanitize_filename(text: str) -> str:
    """Convert `text` to a safe file name. If that changes it, append a hash so that distinct texts stay distinct."""
    sanitized = re.sub(r"[^\w.-]", "_", text).lstrip(".-")[:_MAX_FILENAME_LENGTH]
    if sanitized and sanitized == text:
        return sanitized
    text_hash = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{sanitized}-{text_hash}" if sanitized else text_hash


def _hash_filename(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
