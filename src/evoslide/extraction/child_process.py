"""Python child processes that exchange pickles with their parent over standard input and output.

`multiprocessing` is not used, because it would run the user's script again in every process.
"""

import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO

PIPE_BYTES = 2**19


def start_child(program: str, descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
    """Run the Python source `program` with this process's import path, one BLAS thread, and `descriptors` open."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
    )
    if sys.platform == "linux" and process.stdout:
        import fcntl

        # A large response then takes few reads, each of which waits for the GIL.
        with suppress(OSError):  # the user's quota of pipe memory is exhausted
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return process


def reap_child(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` if it is running, close its pipes, and wait for it."""
    process.kill()
    with suppress(OSError), process:
        pass


def connect_to_parent() -> tuple[BinaryIO, BinaryIO]:
    """Set up a child process, and return its request stream and its response stream."""
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's output must not corrupt the responses
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    warnings.simplefilter("ignore")
    return os.fdopen(0, "rb"), responses
