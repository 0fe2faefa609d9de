"""A command that is killed at random times must resume to the result of an uninterrupted run."""

import shutil
import subprocess
from functools import partial

import h5py
import numpy as np

from benchmarks.inputs import create_vectors, write_vectors
from benchmarks.measurement import EVOSLIDE_COMMAND, measure_process, print_result
from benchmarks.slide_writer import write_slide
from evoslide import Model

KILL_COUNT = 25  # of each command
TRAINING_SLIDE_COUNT = 300
ADDED_SLIDE_COUNT = 100_000


def _run_or_kill(command, timeout):
    """Return the exit status of `command`, or None if it was killed after `timeout` seconds."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        try:
            return child.wait(timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            return None


def _check_resumption(arguments, output_directory, read_result, initial_directory=None):
    """Kill and restart evoslide with `arguments` until it finishes, in trials that total `KILL_COUNT` kills.

    Each trial starts with no `output_directory`, or with a copy of `initial_directory`. It fails if its exit status
    is not 0, or if `read_result(output_directory)` differs from that of an uninterrupted run.
    """
    command, rng = [*EVOSLIDE_COMMAND, *map(str, arguments)], np.random.default_rng(0)

    def reset_output():
        shutil.rmtree(output_directory, ignore_errors=True)
        if initial_directory:
            shutil.copytree(initial_directory, output_directory)

    reset_output()
    uninterrupted_seconds, _, _ = measure_process(*command)
    expected = read_result(output_directory)
    kill_count = trial_count = failure_count = 0
    while kill_count < KILL_COUNT:
        reset_output()
        while True:
            timeout = rng.uniform(0.15, 1) * uninterrupted_seconds if kill_count < KILL_COUNT else None
            exit_status = _run_or_kill(command, timeout)
            if exit_status is not None:
                break
            kill_count += 1
        trial_count += 1
        failure_count += exit_status != 0 or read_result(output_directory) != expected
    print_result(f"{arguments[0]}: failures in {trial_count} trials with {kill_count} kills", failure_count, at_most=0)


def _read_bag_features(directory):
    features_by_filename = {}
    for path in directory.glob("*.h5"):
        with h5py.File(path) as file:
            features_by_filename[path.name] = file["features"][:].tobytes()
    return features_by_filename


def _read_files(patterns, directory):
    return {path.name: path.read_bytes() for pattern in patterns for path in directory.glob(pattern)}


def _read_archive_arrays(study_directory):
    arrays = Model.load(study_directory).archive.spaces["all"].cases.to_arrays()
    return [array.tobytes() for array in arrays.values()]


def bench_kills(data_directory, work_directory):
    """Check that `embed`, `compare`, `fit` and `add` resume."""
    output_directory, slide_directory = work_directory / "output", work_directory / "slides"
    slide_directory.mkdir()
    for index in range(5):
        write_slide(data_directory, slide_directory / f"{index}.svs", 6000 + 900 * index, 5000, 0.7)
    _check_resumption(("embed", slide_directory, "-o", output_directory), output_directory, _read_bag_features)

    rows, labels = create_vectors(TRAINING_SLIDE_COUNT + ADDED_SLIDE_COUNT, 64, 3)
    inputs = write_vectors(work_directory, rows[:TRAINING_SLIDE_COUNT], labels[:TRAINING_SLIDE_COUNT])
    budget = "--only", "selection", "--repeats", 6, "--evaluations", 60_000
    read_comparison = partial(_read_files, ("*.csv", "*.html"))
    _check_resumption(("compare", *inputs, "-o", output_directory, *budget), output_directory, read_comparison)

    read_study = partial(_read_files, ("*.csv", "*.json", "*.evoslide", "*.html"))
    _check_resumption(("fit", *inputs, "-o", output_directory), output_directory, read_study)

    study_directory = output_directory.rename(work_directory / "study")
    added_inputs = write_vectors(work_directory, rows[TRAINING_SLIDE_COUNT:], labels[TRAINING_SLIDE_COUNT:], "added")
    _check_resumption(("add", output_directory, *added_inputs), output_directory, _read_archive_arrays, study_directory)
