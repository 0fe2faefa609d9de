"""Running trials on threads or on a cluster, with a checkpoint for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from evoslide import progress
from evoslide.utils.arrays import ArrayDict
from evoslide.utils.cache import get_cache_path, get_or_compute
from evoslide.utils.cluster import cluster_map
from evoslide.utils.errors import EvoslideError
from evoslide.utils.workers import limit_blas_threads, resolve_worker_count, thread_map

type TrialKey = tuple[str | int, ...]  # names the checkpoint file, so it is part of the stored format
type Checkpoints = Mapping[TrialKey, ArrayDict]


class TrialResult(Protocol):
    def to_arrays(self) -> ArrayDict:
        """Serialise the result under its checkpoint keys."""


@dataclass(frozen=True)
class Trial:
    key: TrialKey
    run: Callable[[], TrialResult]  # must be picklable, for a cluster
    estimated_seconds: float


def run_trials(
    trials: Sequence[Trial], checkpoint_directory: Path, jobs: int | None, scheduler: str | None
) -> Checkpoints:
    """Run the `trials` that have no checkpoint, longest first, and return the checkpoints of all.

    Trials with equal keys run once. They run on the cluster of `scheduler`, or else on `jobs` threads.
    """
    trials_by_key = {trial.key: trial for trial in trials}
    paths = {key: get_cache_path(checkpoint_directory, key) for key in trials_by_key}
    pending = [trial for key, trial in trials_by_key.items() if not paths[key].exists()]
    pending.sort(key=lambda trial: -trial.estimated_seconds)
    total_seconds = sum(trial.estimated_seconds for trial in pending)
    estimate = _format_estimate(total_seconds, jobs, scheduler)
    progress.log_message(f"{len(pending):,} of {len(trials_by_key):,} trials are left. Expect about {estimate}.")

    with progress.track_progress("Experiments", total_seconds) as on_progress:

        def save_result(trial: Trial, compute: Callable[[], ArrayDict]) -> None:
            get_or_compute(paths[trial.key], compute)
            on_progress(trial.estimated_seconds)

        if scheduler:
            for index, arrays in cluster_map(_run_trial, [(trial,) for trial in pending], scheduler):
                if arrays is None:
                    raise EvoslideError("Every worker that ran a trial was lost. Check their memory, and run again.")
                save_result(pending[index], arrays.copy)
        else:
            thread_map(lambda trial: save_result(trial, partial(_run_trial, trial)), pending, jobs)
    # A corrupt checkpoint is recomputed here.
    return {key: get_or_compute(paths[key], partial(_run_trial, trial)) for key, trial in trials_by_key.items()}


def _run_trial(trial: Trial) -> ArrayDict:
    with limit_blas_threads():
        return trial.run().to_arrays()


def _format_estimate(total_seconds: float, jobs: int | None, scheduler: str | None) -> str:
    if scheduler:
        return f"{progress.format_duration(total_seconds)} of one core"
    return progress.format_duration(total_seconds / resolve_worker_count(jobs))
