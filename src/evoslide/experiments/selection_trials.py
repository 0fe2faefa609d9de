"""One repeat of the selection paper's experiment.

The paper's methods: KFV compares bags of tiles, MFV uses the whole mean vector, EFV the coarse stage's subset, FFV
the fine stage's, and Ordered as many of the most frequent features as FFV has.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from evoslide.data.case_table import LabelledCaseTable
from evoslide.evaluation.schemes import Scheme, Split
from evoslide.evolution.subset_search import Subset
from evoslide.experiments.bag_search import bag_distances
from evoslide.experiments.trials import Trial
from evoslide.reduction.selection import SelectionResult, find_best_subset, rank_features
from evoslide.training.codes import fit_code
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.cost import estimate_training_seconds
from evoslide.utils import metrics
from evoslide.utils.arrays import ArrayDict, Floats, Ints
from evoslide.utils.neighbours import compute_vote_fractions, find_nearest
from evoslide.utils.seeds import create_rng, derive_seed
from evoslide.utils.splits import sample_holdout_mask

METHODS = ("KFV", "MFV", "EFV", "FFV", "Ordered")
STAGES = ("coarse", "fine")
TEST_FRACTION = 0.2  # of the patients
VALIDATION_FRACTION = 0.125  # of the remaining patients
NEIGHBOUR_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class RepeatResult:
    class_f1: dict[str, Floats]  # (classes,) on test slides, by method; KFV is absent without tiles
    subsets: dict[str, Ints]  # feature indices, by method other than KFV
    fronts: dict[str, Floats]  # by stage: rows of size, validation macro-F1 and test macro-F1
    class_fronts: Floats  # rows of class index, size and validation F1
    frequency_scores: Floats  # (features,)
    single_feature_f1: Floats  # (features,): test macro-F1; NaN for a feature on no coarse front
    test_counts: Ints  # (classes,)

    def to_arrays(self) -> ArrayDict:
        """Serialise the result under its checkpoint keys."""
        arrays: ArrayDict = {
            "decisions": self.class_fronts,
            "frequency": self.frequency_scores,
            "alone": self.single_feature_f1,
            "tested": self.test_counts,
        }
        arrays |= {f"f1/{method}": f1 for method, f1 in self.class_f1.items()}
        arrays |= {f"features/{method}": features for method, features in self.subsets.items()}
        return arrays | {f"front/{stage}": front for stage, front in self.fronts.items()}

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> Self:
        return cls(
            class_f1={method: arrays[f"f1/{method}"] for method in METHODS if f"f1/{method}" in arrays},
            subsets={method: arrays[f"features/{method}"] for method in METHODS if method != "KFV"},
            fronts={stage: arrays[f"front/{stage}"] for stage in STAGES},
            class_fronts=arrays["decisions"],
            frequency_scores=arrays["frequency"],
            single_feature_f1=arrays["alone"],
            test_counts=arrays["tested"],
        )


def create_repeat_trial(
    organ: str,
    repeat: int,
    cases: LabelledCaseTable,
    given_scheme: Scheme | None,
    config: TrainingConfig,
    kfv_tile_count: int,
    seed: int,
) -> Trial:
    """Return the trial of one repeat, on the next split of `given_scheme` or else on a random split."""
    split = _create_split(cases, given_scheme, repeat, create_rng(seed, organ, "split", repeat))
    run = partial(run_repeat, cases, split, config, kfv_tile_count, derive_seed(seed, organ, repeat))
    return Trial(("selection", organ, repeat), run, estimate_training_seconds(cases, config))


def _create_split(
    cases: LabelledCaseTable, given_scheme: Scheme | None, repeat: int, rng: np.random.Generator
) -> Split:
    """Return a split with validation rows. Each repeat has its own, so its variance is not only the search's."""
    if given_scheme:
        split = given_scheme.splits[repeat % len(given_scheme.splits)]
    else:
        test_mask = sample_holdout_mask(cases.targets, cases.groups, TEST_FRACTION, rng)
        split = Split(str(repeat), ~test_mask, np.zeros_like(test_mask), test_mask)
    if split.validation_mask.any():
        return split
    train_mask, validation_mask = split.train_mask, np.zeros_like(split.train_mask)
    validation_mask[train_mask] = sample_holdout_mask(
        cases.targets[train_mask], cases.groups[train_mask], VALIDATION_FRACTION, rng
    )
    return replace(split, train_mask=train_mask & ~validation_mask, validation_mask=validation_mask)


@dataclass(frozen=True)
class NeighbourScorer:
    """Scores 3-NN on the test cases. Each `score_` method returns the F1 of every class: (classes,)."""

    train_cases: LabelledCaseTable
    test_cases: LabelledCaseTable

    def score_features(self, features: Sequence[int]) -> Floats:
        """Find neighbours by the columns `features` of the mean vectors."""
        queries = self.test_cases.features.means[:, list(features)]
        references = self.train_cases.features.means[:, list(features)]
        return self._score_neighbours(find_nearest(queries, references, NEIGHBOUR_COUNT))

    def score_bags(self, tile_count: int) -> Floats:
        """Find neighbours by `bag_distances`, on up to `tile_count` tiles of each slide."""
        queries, references = (
            [sample.features[:, 0] for sample in cases.features.sample_tiles(False, tile_count)]
            for cases in (self.test_cases, self.train_cases)
        )
        ranking = np.argsort(bag_distances(queries, references), axis=1, kind="stable")
        return self._score_neighbours(ranking[:, :NEIGHBOUR_COUNT])

    def compute_macro_f1(self, features: Sequence[int]) -> float:
        return float(np.nanmean(self.score_features(features)))

    def _score_neighbours(self, neighbours: Ints) -> Floats:
        class_count = len(self.train_cases.task.stratum_names)
        decisions = compute_vote_fractions(self.train_cases.targets[neighbours], class_count).argmax(axis=1)
        confusion = metrics.compute_confusion_matrix(self.test_cases.targets, decisions, class_count)
        return metrics.compute_class_f1(confusion)


def run_repeat(
    cases: LabelledCaseTable, split: Split, config: TrainingConfig, kfv_tile_count: int, seed: int
) -> RepeatResult:
    """Select features on the training and validation rows of `split`, and score each method on its test rows."""
    visible_cases = split.get_training_cases(cases)
    code_fit = fit_code("select", visible_cases, visible_cases.features.means, config, seed, ExecutionContext())
    selection = code_fit.selection
    assert selection
    scorer = NeighbourScorer(cases.take(split.train_mask), cases.take(split.test_mask))

    subsets = _choose_subsets(selection)
    class_f1 = {method: scorer.score_features(features) for method, features in subsets.items()}
    if cases.features.has_tiles:
        class_f1["KFV"] = scorer.score_bags(kfv_tile_count)
    single_feature_f1 = np.full(cases.features.feature_count, np.nan)
    for feature in np.flatnonzero(selection.frequency_scores).tolist():
        single_feature_f1[feature] = scorer.compute_macro_f1([feature])
    return RepeatResult(
        class_f1=class_f1,
        subsets={method: np.array(features) for method, features in subsets.items()},
        fronts={
            "coarse": _score_front(selection.coarse_fronts[0], scorer),
            "fine": _score_front(selection.front, scorer),
        },
        class_fronts=_list_class_fronts(selection, np.unique(scorer.train_cases.targets)),
        frequency_scores=selection.frequency_scores,
        single_feature_f1=single_feature_f1,
        test_counts=np.bincount(scorer.test_cases.targets, minlength=len(cases.task.stratum_names)),
    )


def _choose_subsets(selection: SelectionResult) -> dict[str, Sequence[int]]:
    coarse_subsets = [subset for front in selection.coarse_fronts for subset in front]
    ranking = rank_features(selection.frequency_scores)
    return {
        "MFV": range(len(ranking)),
        "EFV": find_best_subset(coarse_subsets).features,
        "FFV": selection.selected.features,
        "Ordered": ranking[: selection.selected.size].tolist(),
    }


def _score_front(front: Sequence[Subset], scorer: NeighbourScorer) -> Floats:
    return np.array([(subset.size, 1 - subset.error, scorer.compute_macro_f1(subset.features)) for subset in front])


def _list_class_fronts(selection: SelectionResult, trained_classes: Ints) -> Floats:
    """Return `RepeatResult.class_fronts`. The search indexes classes by their position in `trained_classes`."""
    rows = [
        (trained_classes[index], subset.size, 1 - subset.class_errors[index])
        for index in range(len(selection.selected.class_errors))
        for subset in selection.get_class_front(index)
    ]
    return np.array(rows)
