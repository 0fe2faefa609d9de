"""Every fold of every organ, and the final trainings, as one pool of jobs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from evoslide import progress
from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.fold import FoldResult, run_fold
from evoslide.evaluation.results import CrossValidationResult
from evoslide.evaluation.schemes import Scheme, Split
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.cost import estimate_training_seconds
from evoslide.training.train import TrainingResult, train
from evoslide.utils.cache import get_cache_path, load_cache, save_cache
from evoslide.utils.seeds import derive_seed
from evoslide.utils.workers import limit_blas_threads, resolve_worker_count, thread_map

REPORT_SECONDS = 8  # added to the estimate of a study's time


@dataclass(frozen=True)
class StudyResult:
    results: list[CrossValidationResult]
    final_trainings: dict[str, TrainingResult]  # on all of each organ's labelled cases


@dataclass(frozen=True)
class _Job:
    estimated_seconds: float
    run: Callable[[ExecutionContext], None]


def run_study(
    cases_by_organ: Mapping[str, LabelledCaseTable],
    schemes: Mapping[str, Sequence[Scheme]],
    config: TrainingConfig,
    seed: int,
    context: ExecutionContext,
) -> StudyResult:
    """Cross-validate each organ under its `schemes`, and train its final model.

    Finished folds and long searches are saved in `context.checkpoint_directory`, so that an interrupted run resumes.
    """
    final_trainings: dict[str, TrainingResult] = {}
    folds: dict[tuple[str, str, str], FoldResult] = {}

    def train_final(organ: str, job_context: ExecutionContext) -> None:
        final_trainings[organ] = train(cases_by_organ[organ], config, derive_seed(seed, organ, "final"), job_context)

    def train_fold(organ: str, scheme_name: str, split: Split, job_context: ExecutionContext) -> None:
        key = organ, scheme_name, split.name
        run = partial(run_fold, cases_by_organ[organ], split, config, derive_seed(seed, *key), job_context)
        folds[key] = _resume_fold(key, run, job_context)

    jobs = []
    for organ, cases in cases_by_organ.items():
        seconds = estimate_training_seconds(cases, config)
        jobs.append(_Job(seconds, partial(train_final, organ)))
        for scheme in schemes[organ]:
            jobs += [_Job(seconds, partial(train_fold, organ, scheme.name, split)) for split in scheme.splits]
    if config.learns_pooling:
        _read_coresets(cases_by_organ.values(), context)
    _run_jobs(jobs, context)

    results = []
    for organ, cases in cases_by_organ.items():
        final_code_size = final_trainings[organ].predictor.code.size
        for scheme in schemes[organ]:
            scheme_folds = [folds[organ, scheme.name, split.name] for split in scheme.splits]
            results.append(CrossValidationResult(organ, cases, scheme, scheme_folds, final_code_size))
    return StudyResult(results, {organ: final_trainings[organ] for organ in cases_by_organ})


def _read_coresets(tables: Iterable[LabelledCaseTable], context: ExecutionContext) -> None:
    """Fill the cache of coresets in parallel, which concurrent folds would otherwise each do in the same order."""
    readers = []
    for cases in tables:
        if cases.features.has_tiles:
            store, indices = cases.features.get_store_indices()
            readers += [partial(store.get_coreset, index) for index in indices]
    with limit_blas_threads(), progress.track_progress("Sampling tiles", len(readers)) as on_progress:

        def run_reader(read: Callable[[], object]) -> None:
            read()
            on_progress(1)

        thread_map(run_reader, readers, context.jobs)


def _resume_fold(key: tuple[str, ...], run: Callable[[], FoldResult], context: ExecutionContext) -> FoldResult:
    """Return the checkpoint of the fold `key`, or else call `run` and save its result."""
    if context.checkpoint_directory is None:
        return run()
    path = get_cache_path(context.checkpoint_directory, key)
    if (arrays := load_cache(path)) is not None:
        context.on_progress(1)
        return FoldResult.from_arrays(arrays)
    result = run()
    save_cache(path, result.to_arrays())
    return result


def _run_jobs(jobs: list[_Job], context: ExecutionContext) -> None:
    """Run `jobs` on threads, longest first. Cores that are left over go to the searches inside each job."""
    total_seconds, thread_count = sum(job.estimated_seconds for job in jobs), resolve_worker_count(context.jobs)
    estimate = progress.format_duration(REPORT_SECONDS + total_seconds / thread_count)
    progress.log_message(f"Training {len(jobs)} times. Expect about {estimate}.")
    with progress.track_progress("Training", total_seconds) as on_progress:
        job_context = replace(context, jobs=max(1, thread_count // len(jobs)), on_progress=on_progress)
        longest_first = sorted(jobs, key=lambda job: -job.estimated_seconds)
        thread_map(lambda job: job.run(job_context.for_step(job.estimated_seconds)), longest_first, thread_count)
