"""Timing `evoslide embed` and the DataLoader baseline as whole processes, on eight slides at 0.5 um/px."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import h5py

from benchmarks.slide_writer import write_slide

SLIDE_COUNT = 8
MPP = 0.5
DATALOADER_SCRIPT = Path(__file__).with_name("dataloader_run.py")
DATALOADER_SECONDS = 4  # of steady reading; the time for its remaining tiles is extrapolated


def write_cohort(data, directory, width, height, jpeg2000=False):
    """Write `SLIDE_COUNT` links to one slide into `directory`, unless they are there. Return `directory`."""
    if not directory.exists():
        directory.mkdir(parents=True)
        first_path = write_slide(data, directory / "0.svs", width, height, jpeg2000=jpeg2000)
        for index in range(1, SLIDE_COUNT):
            os.link(first_path, first_path.with_stem(str(index)))
    return directory


def time_pinned_process(core_count, *command):
    """Run `command` on the first `core_count` cores. Return its wall time in seconds and its standard output."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:core_count]))
    start = time.perf_counter()
    finished = subprocess.run(["taskset", "-c", cores, *map(str, command)], capture_output=True, text=True)
    if finished.returncode:
        raise subprocess.SubprocessError(finished.stderr[-3000:])
    return time.perf_counter() - start, finished.stdout


@dataclass(frozen=True)
class CohortRun:
    """One encoder with random weights, on one cohort."""

    slide_directory: Path
    output_directory: Path
    encoder: str
    architecture: str
    weights_path: Path
    device: str

    def count_tiles(self):
        """Return the number of tiles that `time_evoslide` encoded."""
        with h5py.File(self.output_directory / "0.h5") as bag:
            return SLIDE_COUNT * len(bag["features"])

    def time_evoslide(self, core_count):
        """Return the seconds that `evoslide embed` takes."""
        shutil.rmtree(self.output_directory, ignore_errors=True)
        command = [sys.executable, "-m", "evoslide", "embed", self.slide_directory, "-o", self.output_directory]
        options = ["--encoder", self.encoder, "--weights", self.weights_path, "--mpp", MPP, "--device", self.device]
        return time_pinned_process(core_count, *command, *options)[0]

    def time_dataloader(self, core_count):
        """Return the baseline's seconds for the same tiles, and its least cosine with `time_evoslide`'s features."""
        inputs = self.slide_directory / "0.svs", self.output_directory / "0.h5", SLIDE_COUNT
        model = self.architecture, self.weights_path, self.device
        elapsed, output = time_pinned_process(
            core_count, sys.executable, DATALOADER_SCRIPT, *inputs, *model, DATALOADER_SECONDS
        )
        result = json.loads(output)
        return elapsed + result["remaining_count"] / result["rate"], result["cosine"]
