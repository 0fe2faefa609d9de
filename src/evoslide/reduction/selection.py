"""Two-stage feature selection: coarse runs, a histogram of their features, and a fine run on the most frequent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from evoslide.evolution.config import SubsetSearchConfig
from evoslide.evolution.subset_search import Subset, SubsetSearchResult, find_pareto_front, search_subsets
from evoslide.progress import ProgressCallback, ignore_progress, scale_progress
from evoslide.reduction.code import Code
from evoslide.reduction.config import PilotConfig, SelectionConfig
from evoslide.reduction.decision_space import DecisionSpace, FeaturePool, build_decision_space
from evoslide.reduction.subset_criteria import CRITERIA, Criterion, KnnCriterion
from evoslide.tasks.sample import Sample, compute_class_scatter, compute_mean_std, compute_whitening, shrink_scatter
from evoslide.utils.arrays import Floats, Ints, Mask
from evoslide.utils.seeds import derive_seed
from evoslide.utils.workers import thread_map

METRIC_SHRINKAGE = 0.1


@dataclass(frozen=True)
class SelectionResult:
    code: Code
    selected: Subset  # the subset that `code` selects
    coarse_fronts: list[list[Subset]]
    frequency_scores: Floats  # (features,)
    front: list[Subset]  # the fine run's Pareto front
    best_by_size: dict[int, Subset]  # the fine run's best subset at each size
    explored: list[Subset]  # every subset of the decision space
    evaluation_count: int
    max_size: int  # the size limit of both stages, which a pilot run may have set
    validation_mask: Mask  # the rows that the criterion held out

    def get_class_front(self, label: int) -> list[Subset]:
        """Return the decision space's Pareto front of size against the error of class `label`."""
        return find_pareto_front(self.explored, label)


def select_features(
    sample: Sample,
    validation_mask: Mask | None,
    config: SelectionConfig,
    seed: int,
    jobs: int | None = 1,
    checkpoints: Path | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> SelectionResult:
    """Run the selection paper's Algorithm 2 on `sample`.

    The rows in `validation_mask` score subsets but are never fitted on. The coarse runs use `jobs` threads, and every
    run is saved to the directory `checkpoints`. Call `on_progress(fraction)`; the fractions sum to 1.
    """
    pilot_evaluations = 0
    if config.pilot:
        max_size, pilot_evaluations = _run_pilot(sample, validation_mask, config.pilot, seed)
        config = config.with_max_size(max_size)
    criterion = CRITERIA[config.criterion](sample, validation_mask, seed)
    on_evaluations = scale_progress(on_progress, 1 / config.total_evaluations)
    search = partial(search_subsets, checkpoint_directory=checkpoints, on_progress=on_evaluations)

    def run_coarse_search(index: int) -> SubsetSearchResult:
        return search(criterion.create_coarse_fitness(index), config.coarse, derive_seed(seed, "coarse", index))

    # Coarse stage: independent runs of Algorithm 1 on all features.
    coarse_runs = thread_map(run_coarse_search, range(config.run_count), jobs)
    coarse_fronts = [run.front for run in coarse_runs]

    # The frequent features histogram, and its highest-scoring features.
    frequency_scores = compute_frequency_scores(coarse_fronts, sample.rows.shape[1])
    pool = FeaturePool(rank_features(frequency_scores)[: config.pool_size], config.fine.max_size, criterion)

    # Fine stage: one run of Algorithm 1 on those features.
    initial_subsets = pool.top_subsets if config.warm_start else []
    fine_run = search(pool.fitness, config.fine, derive_seed(seed, "fine"), initial_subsets=initial_subsets)

    # Decision making: choose one subset.
    decision_space = build_decision_space(pool, fine_run, coarse_fronts)
    selected = _choose_subset(decision_space, config, criterion, coarse_runs)
    metric = _compute_search_metric(sample, validation_mask, selected.features) if config.whiten else None

    return SelectionResult(
        code=Code.from_support(selected.features, metric),
        selected=selected,
        coarse_fronts=coarse_fronts,
        frequency_scores=frequency_scores,
        front=decision_space.front,
        best_by_size=decision_space.best_by_size,
        explored=decision_space.subsets,
        evaluation_count=pilot_evaluations + sum(run.evaluation_count for run in (*coarse_runs, fine_run)),
        max_size=config.coarse.max_size,
        validation_mask=criterion.validation_mask,
    )


def compute_frequency_scores(fronts: Sequence[Sequence[Subset]], feature_count: int) -> Floats:
    """Return the paper's equation 4 for each feature: (features,).

    Each front that contains a feature adds 1 + (the number of its subsets that contain it) / (the number of fronts).
    """
    counts = np.zeros((len(fronts), feature_count), np.int64)
    for front_counts, front in zip(counts, fronts, strict=True):
        for subset in front:
            front_counts[list(subset.features)] += 1
    return (counts > 0).sum(axis=0) + counts.sum(axis=0) / len(fronts)


def rank_features(scores: Floats) -> Ints:
    """Return the feature indices by descending score. Ties are in index order."""
    return np.argsort(-scores, kind="stable")


def find_best_subset(
    subsets: Sequence[Subset], get_error: Callable[[Subset], float] = lambda subset: subset.error
) -> Subset:
    """Return the subset that minimises `get_error`. Ties go to the smaller size, then to the lower overall error."""
    return min(subsets, key=lambda subset: (get_error(subset), subset.size, subset.error, subset.features))


def _run_pilot(sample: Sample, validation_mask: Mask | None, config: PilotConfig, seed: int) -> tuple[int, int]:
    """Search with the paper's fitness and no size limit. Return the suggested `max_size` and the evaluation count."""
    fitness = KnnCriterion(sample, validation_mask, seed).create_coarse_fitness(0)
    search_config = SubsetSearchConfig(max_size=sample.rows.shape[1], evaluations=config.evaluations)
    run = search_subsets(fitness, search_config, derive_seed(seed, "pilot"))
    return min(find_best_subset(run.front).size, config.size_limit), run.evaluation_count


def _choose_subset(
    decision_space: DecisionSpace,
    config: SelectionConfig,
    criterion: Criterion,
    coarse_runs: Sequence[SubsetSearchResult],
) -> Subset:
    """Choose by `config.size` if it is set, else by `config.best_class`, else by the criterion."""
    best_by_size = decision_space.best_by_size
    if config.size:
        return best_by_size[min(config.size, max(best_by_size))]  # the data may have fewer features
    if (label := config.best_class) is not None:
        return find_best_subset(decision_space.subsets, lambda subset: subset.class_errors[label])
    size = criterion.choose_size(coarse_runs)
    return find_best_subset(decision_space.front) if size is None else best_by_size[size]


def _compute_search_metric(sample: Sample, validation_mask: Mask | None, features: Sequence[int]) -> Floats:
    """Return the (size, size) matrix that turns Euclidean distances on `features` into Mahalanobis distances.

    The covariance is the within-class scatter of the rows outside `validation_mask`.
    """
    train_sample = sample if validation_mask is None else sample.take(~validation_mask)
    rows = train_sample.rows[:, list(features)]
    mean, std = compute_mean_std(rows)
    selected_sample = Sample(rows, train_sample.labels, train_sample.patients, train_sample.sites)
    _, scatter = compute_class_scatter(selected_sample.standardise(mean, std))
    whitening = compute_whitening(shrink_scatter(scatter, METRIC_SHRINKAGE))
    return (whitening / std[:, None]).astype(np.float32)
