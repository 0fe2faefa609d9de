"""The internals of the reduction package: presets, codes, criteria, stability and baselines."""

import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from evoslide import EvolutionarySelector
from evoslide.evolution.subset_search import Subset
from evoslide.reduction.baselines import fit_shrinkage_lda
from evoslide.reduction.code import Code
from evoslide.reduction.config import ProjectionConfig, SelectionConfig
from evoslide.reduction.estimator_inputs import validate_fit_inputs
from evoslide.reduction.evolved_matrix import evolve_projection
from evoslide.reduction.selection import compute_frequency_scores, select_features
from evoslide.reduction.stability import compute_expected_jaccard, compute_stability
from evoslide.reduction.subset_criteria import KnnCriterion
from evoslide.tasks.sample import Sample


@pytest.fixture
def sample(rng):
    """90 patients with one row each, in three classes. Feature k is raised in class k."""
    labels = np.arange(90) % 3
    rows = rng.normal(size=(90, 24)) + 3 * np.eye(24)[labels]
    return Sample(rows.astype(np.float32), labels, patients=np.arange(90))


def test_presets_import_neither_numpy_nor_numba():
    script = "import sys, evoslide.reduction.presets; assert not {'numpy', 'numba'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_paper_presets_have_the_published_values():
    selection = SelectionConfig.from_preset("paper", 1024)
    assert (selection.run_count, selection.coarse.max_size, selection.pool_size) == (10, 50, 30)
    assert (selection.coarse.evaluations, selection.fine.evaluations) == (512_000, 30_000)

    projection = ProjectionConfig.from_preset("paper", size=2, residual_weight=0)
    assert (projection.generations, projection.population, projection.batch_size) == (30_000, 5, 206)
    assert (projection.fitness, projection.mutation, projection.crossover) == ("silhouette", 0.8, 0.4)


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("default", {}, (7500, 7500)),
        ("default", {"evaluations": 500}, (None, None)),
        ("default", {"fine_evaluations": 500}, (7500, None)),
        ("default", {"evaluations": 500, "fine_evaluations": 500, "patience": 9}, (9, 9)),
        ("paper", {}, (None, None)),
        ("paper", {"patience": 9}, (9, 9)),
    ],
)
def test_explicit_selection_budget_disables_default_early_stopping(preset, overrides, expected):
    config = SelectionConfig.from_preset(preset, 1000, **overrides)
    assert (config.coarse.patience, config.fine.patience) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, 100), ({"generations": 50}, None), ({"generations": 50, "patience": 9}, 9)]
)
def test_explicit_generations_disable_default_early_stopping(overrides, expected):
    assert ProjectionConfig.from_preset("default", size=2, residual_weight=1, **overrides).patience == expected


def test_code_round_trips_under_the_stored_keys(sample):
    projection = Code.from_matrix(np.ones(24), np.eye(3, 24), head_size=2)
    selection = Code.from_support((1, 5), metric=2 * np.eye(2))
    assert list(projection.to_arrays()) == ["size", "axes", "centre", "matrix"]
    assert list(selection.to_arrays()) == ["size", "axes", "support", "metric"]

    for code in (projection, selection):
        restored = Code.from_arrays(code.to_arrays())
        expected = code.to_search_space(code.transform(sample.rows))
        assert (restored.size, restored.head_size) == (code.size, code.head_size)
        assert (restored.to_search_space(restored.transform(sample.rows)) == expected).all()


@pytest.mark.parametrize(("preset", "has_metric"), [("default", True), ("paper", False)])
def test_only_the_default_selection_whitens_its_code(preset, has_metric, sample):
    config = SelectionConfig.from_preset(preset, 24, runs=2, evaluations=200, fine_evaluations=100)
    result = select_features(sample, None, config, seed=0)
    assert tuple(result.code.support) == result.selected.features
    assert (result.code.metric is not None) == has_metric


def test_projection_starts_from_the_given_directions(rng):
    rows = rng.normal(size=(120, 6)).astype(np.float32)
    targets = rows[:, 4].copy()
    sample = Sample(rows, np.digitize(targets, [-0.5, 0.5]), patients=np.arange(120), targets=targets)

    def fit_least_squares(subset):
        return np.linalg.lstsq(subset.rows, subset.targets)[0][None, None]

    config = ProjectionConfig.from_preset("default", size=3, generations=25, residual_weight=1)
    code = evolve_projection(sample, None, config, seed=0, fit_directions=fit_least_squares).code
    assert (code.size, code.head_size) == (3, 1)
    assert np.corrcoef(code.transform(rows)[:, 0], targets)[0, 1] > 0.99


def test_knn_validation_split_keeps_patients_whole(rng):
    patients = np.repeat(np.arange(40), 3)
    sample = Sample(rng.normal(size=(120, 4)), patients % 2, patients)
    validation_mask = KnnCriterion(sample, None, seed=0).validation_mask
    assert validation_mask.sum() == 12
    assert set(patients[validation_mask]).isdisjoint(patients[~validation_mask])


def test_frequency_scores_follow_equation_4():
    def make_front(*subsets):
        return [Subset(features, error=0, class_errors=()) for features in subsets]

    fronts = [make_front((0,), (0, 1)), make_front((0, 2))]
    assert compute_frequency_scores(fronts, 4).tolist() == [3.5, 1.5, 1.5, 0]


def test_stability_of_random_and_identical_subsets(rng):
    subsets = [set(rng.permutation(30)[:10].tolist()) for _ in range(80)]
    expected_jaccard = np.mean(
        [len(first & second) / len(first | second) for first, second in combinations(subsets, 2)]
    )
    stability = compute_stability(subsets, 30)

    assert compute_expected_jaccard(10, 10, 30) == pytest.approx(0.21, abs=0.005)
    assert stability.jaccard == pytest.approx(expected_jaccard)
    assert stability.nogueira == pytest.approx(0, abs=0.02)
    assert compute_stability([[1, 2]] * 3, 30).nogueira == 1


def test_shrinkage_lda_matches_scikit_learn(sample):
    rows = (sample.rows - sample.rows.mean(axis=0)) / sample.rows.std(axis=0)
    codes = fit_shrinkage_lda(sample, 2, seed=0).transform(sample.rows)
    expected = LinearDiscriminantAnalysis("eigen", 0.1).fit_transform(rows, sample.labels)
    for axis in range(2):
        assert abs(np.corrcoef(codes[:, axis], expected[:, axis])[0, 1]) > 0.999


def test_blank_hospitals_are_no_site():
    hospitals = ["a", "", None, float("nan"), "b", "a"]
    sample, _ = validate_fit_inputs(EvolutionarySelector(), np.eye(6), [0, 1] * 3, None, hospitals, None)
    assert (sample.sites == -1).tolist() == [False, True, True, True, False, False]
