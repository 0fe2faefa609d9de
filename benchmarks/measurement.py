"""Measuring time and memory, and printing results against their targets."""

import subprocess
import sys
import time
from contextlib import suppress
from tempfile import TemporaryFile

import psutil

EVOSLIDE_COMMAND = [sys.executable, "-m", "evoslide"]
POLL_INTERVAL_SECONDS = 0.1
MAX_ERROR_CHARACTERS = 3000


def measure_seconds(function, repeats=1):
    """Call `function()` `repeats` times, and return the shortest duration in seconds."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_process(*command, **options):
    """Run `command`, with `options` for `Popen`. Raise `SubprocessError` if it fails.

    Returns the elapsed seconds, the peak resident megabytes of the process tree, and the standard output.
    """
    start_time, peak_bytes = time.perf_counter(), 0
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        child = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, **options)
        while True:
            with suppress(psutil.Error):  # a process may exit while it is sampled
                process_tree = [child, *child.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
            with suppress(psutil.TimeoutExpired):
                exit_status = child.wait(POLL_INTERVAL_SECONDS)
                break
        elapsed_seconds = time.perf_counter() - start_time
        if exit_status:
            stderr.seek(0)
            raise subprocess.SubprocessError(stderr.read()[-MAX_ERROR_CHARACTERS:])
        stdout.seek(0)
        return elapsed_seconds, peak_bytes / 2**20, stdout.read()


def print_result(name, value, at_least=None, at_most=None, unit=""):
    """Print one result, and whether `value` meets the target `at_least` or `at_most`."""
    target = ""
    if at_least is not None:
        target = f"target at least {at_least:.4g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        target = f"target at most {at_most:.4g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"  {name:64}{value:10.4g} {unit:8}{target}".rstrip(), flush=True)


def benchmark_command(name, *arguments, max_megabytes=None):
    """Run evoslide with `arguments`, print its time and peak memory, and return the elapsed seconds.

    `max_megabytes` is the target for the peak memory.
    """
    elapsed_seconds, peak_megabytes, _ = measure_process(*EVOSLIDE_COMMAND, *arguments)
    print_result(f"{name} ({peak_megabytes:,.0f} MB)", elapsed_seconds, unit="s")
    if max_megabytes:
        print_result("  peak memory", peak_megabytes, at_most=max_megabytes, unit="MB")
    return elapsed_seconds
