"""The two scikit-learn estimators, through their public interface."""

import doctest

import numpy as np
import pytest
from sklearn.metrics import silhouette_score
from sklearn.neighbors import NearestCentroid
from sklearn.utils.estimator_checks import parametrize_with_checks
from synthetic_inputs import create_cohort

from evoslide import EvolutionaryProjection, EvolutionarySelector, EvoslideError
from evoslide.evolution import subset_search
from evoslide.reduction import projection, selector
from evoslide.reduction.presets import FITNESS_NAMES, PRESETS

for_each_preset = pytest.mark.parametrize("preset", PRESETS)
SMALL_BUDGET = {"runs": 3, "evaluations": 2000, "fine_evaluations": 1000, "random_state": 0}


@parametrize_with_checks(
    [EvolutionarySelector(preset, runs=2, evaluations=100, fine_evaluations=60) for preset in PRESETS]
    + [EvolutionaryProjection(preset=preset, generations=5) for preset in PRESETS]
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("module", [selector, projection])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted > 0
    assert results.failed == 0


@for_each_preset
@pytest.mark.parametrize("kind", ["selector", "projection"])
def test_degenerate_data_is_accepted_and_invalid_values_are_rejected(preset, kind, rng):
    if kind == "selector":
        estimator = EvolutionarySelector(preset, max_features=2000, **SMALL_BUDGET)
    else:
        estimator = EvolutionaryProjection(preset=preset, generations=30)
    X, y = rng.normal(size=(30, 6)), np.arange(30) % 2
    X[:, :2] = 7  # constant features
    y[0] = 2  # a class with one row

    assert np.isfinite(estimator.fit_transform(X, y)).all()
    assert np.isfinite(estimator.fit_transform(np.ones((30, 6)), y)).all()
    for invalid_value in (np.nan, np.inf, 1e30):
        X[3, 3] = invalid_value
        with pytest.raises(ValueError, match=r"NaN|infinity|Rescale"):
            estimator.fit(X, y)


@pytest.mark.parametrize(
    ("estimator", "fit_arguments", "message"),
    [
        (EvolutionarySelector("unknown"), {}, "preset must be one of"),
        (EvolutionarySelector(runs=0), {}, "runs must be"),
        (EvolutionarySelector(best_for=5), {}, "best_for must be one of"),
        (EvolutionarySelector(), {"groups": [0]}, "groups must have one entry for each"),
        (EvolutionarySelector(), {"validation": np.zeros(12, bool)}, "at least one true entry"),
        (EvolutionarySelector(), {"validation": np.arange(12) % 2 == 0}, "every row of a class"),
        (EvolutionarySelector(), {"validation": np.arange(12) == 0, "groups": np.arange(12) // 2}, "splits a group"),
        (EvolutionaryProjection(preset="unknown"), {}, "preset must be one of"),
        (EvolutionaryProjection(fitness="unknown"), {}, "fitness must be one of"),
        (EvolutionaryProjection(mutation=2), {}, "mutation must be a probability"),
        (EvolutionaryProjection(residual_weight=-1), {}, "residual_weight must be"),
        (EvolutionaryProjection(residual_weight=np.nan), {}, "residual_weight must be"),
        (EvolutionaryProjection(), {"views": np.zeros((12, 3))}, r"shape \(12, n_views, 3\)"),
        (EvolutionaryProjection(), {"views": np.full((12, 1, 3), np.nan)}, "views must be finite"),
    ],
)
def test_errors_name_the_invalid_argument(estimator, fit_arguments, message, rng):
    with pytest.raises(EvoslideError, match=message):
        estimator.fit(rng.normal(size=(12, 3)), np.arange(12) % 2, **fit_arguments)


# EvolutionarySelector


@for_each_preset
def test_selector_finds_the_informative_features(preset, rng):
    informative = [5, 40, 77]
    X = rng.normal(size=(900, 100))
    y = X[:, informative].sum(axis=1) > 0
    estimator = EvolutionarySelector(preset, max_features=6, **SMALL_BUDGET).fit(X, y)

    assert estimator.support_[informative].all()
    assert sorted(estimator.ranking_[:3]) == informative
    assert (estimator.transform(X) == X[:, estimator.support_]).all()
    assert estimator.n_evaluations_ == 3 * 2000 + 1000


@for_each_preset
def test_selector_is_independent_of_n_jobs_and_keeps_the_global_random_state(preset, rng):
    X, y = rng.integers(0, 3, (120, 40)), rng.integers(0, 3, 120)
    global_state = np.random.get_state()[1].copy()  # noqa: NPY002
    serial = EvolutionarySelector(preset, n_jobs=1, **SMALL_BUDGET).fit(X, y)
    parallel = EvolutionarySelector(preset, n_jobs=4, **SMALL_BUDGET).fit(X, y)

    assert serial.coarse_fronts_ == parallel.coarse_fronts_
    assert serial.pareto_front_ == parallel.pareto_front_
    assert (np.random.get_state()[1] == global_state).all()  # noqa: NPY002


def test_selector_avoids_a_feature_that_varies_between_sites(rng):
    sites = np.arange(1200) % 12
    y = sites % 2
    site_offsets = np.tile([-1, -1, 1, 1], 3)
    X = rng.normal(size=(1200, 10))
    X[:, 0] += 1.5 * y
    X[:, 1] = 0.1 * X[:, 1] + 1.8 * y + site_offsets[sites]
    estimator = EvolutionarySelector(n_features=1, **SMALL_BUDGET)

    assert estimator.fit(X, y).support_[1]
    assert estimator.fit(X, y, hospitals=sites).support_[0]


def test_n_features_and_best_for_choose_the_subset():
    data = create_cohort(patient_count=300, class_count=3, slides_per_patient=1)
    X, y = data.vectors, data.sheet["label"]

    assert EvolutionarySelector(n_features=7, **SMALL_BUDGET).fit(X, y).support_.sum() == 7
    for label in range(3):
        estimator = EvolutionarySelector("paper", max_features=1, best_for=f"c{label}", **SMALL_BUDGET).fit(X, y)
        assert estimator.get_support(indices=True).tolist() == [label]
        assert estimator.class_fronts_[f"c{label}"][0].features == (label,)


def test_pilot_sets_the_size_limit():
    data = create_cohort(patient_count=200, slides_per_patient=1, signal=8)
    estimator = EvolutionarySelector("paper", pilot=True, **SMALL_BUDGET).fit(data.vectors, data.sheet["label"])
    assert estimator.cap_ <= 3


def test_selector_stops_early():
    data = create_cohort()
    estimator = EvolutionarySelector("paper", runs=1, patience=500).fit(data.vectors, data.sheet["label"])
    assert estimator.n_evaluations_ < 100_000


def test_interrupted_selection_resumes_to_the_same_fronts(tmp_path, monkeypatch):
    data = create_cohort(signal=1, feature_count=60)
    X, y = data.vectors, data.sheet["label"]
    expected = EvolutionarySelector("paper", **SMALL_BUDGET).fit(X, y).coarse_fronts_
    estimator = EvolutionarySelector("paper", n_jobs=1, checkpoints=tmp_path, **SMALL_BUDGET)
    monkeypatch.setattr(subset_search, "CHECKPOINT_INTERVAL_SECONDS", 0)

    allowed_time_slices = iter(range(4))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(subset_search, "raise_if_cancelled", lambda: next(allowed_time_slices))
        estimator.fit(X, y)
    assert len(list(tmp_path.iterdir())) == 1
    assert estimator.fit(X, y).coarse_fronts_ == expected

    # Every run is now complete on disk, so a further fit must not evolve anything.
    monkeypatch.delattr(subset_search, "evolve_subsets")
    assert estimator.fit(X, y).coarse_fronts_ == expected


def test_paper_selector_rejects_too_few_rows():
    with pytest.raises(EvoslideError, match="three training slides"):
        EvolutionarySelector("paper").fit([[0.0], [1.0], [2.0]], [0, 1, 1])


# EvolutionaryProjection


@pytest.mark.parametrize("fitness", FITNESS_NAMES)
def test_paper_projection_separates_held_out_rows(fitness):
    data = create_cohort(patient_count=400, slides_per_patient=1)
    X, y = data.vectors, data.sheet["label"]
    estimator = EvolutionaryProjection(preset="paper", generations=600, fitness=fitness, random_state=0)
    estimator.fit(X[:300], y[:300])

    assert len(estimator.history_) == 600
    assert silhouette_score(estimator.transform(X[300:]), y[300:]) > 0.5
    assert estimator.transform(X) == pytest.approx((X - estimator.mean_) @ estimator.components_.T)


def test_paper_projection_stops_early():
    data = create_cohort(patient_count=200)
    estimator = EvolutionaryProjection(preset="paper", patience=100, random_state=0)
    estimator.fit(data.vectors, data.sheet["label"], groups=data.sheet["patient_id"])
    assert len(estimator.history_) < 5000


def test_projection_ignores_a_feature_that_varies_between_views(rng):
    y = np.arange(200) % 2
    X = rng.normal(size=(200, 4)) + y[:, None] * [3, 6, 0, 0]
    views = X[:, None] + rng.normal(size=(200, 8, 4)) * [0, 30, 0, 0]
    estimator = EvolutionaryProjection(n_components=1, preset="paper", generations=1000, random_state=0)

    assert np.abs(estimator.fit(X, y).components_).argmax() == 1
    assert np.abs(estimator.fit(X, y, views=views).components_).argmax() == 0


@pytest.mark.parametrize("seed", range(3))
def test_default_projection_improves_on_its_closed_form_start(seed):
    """Four class means form a rectangle. LDA's first axis is its long side, but only a diagonal separates them all."""
    y = np.arange(3000) % 4
    X = np.random.default_rng(seed).normal(size=(3000, 8))
    X[:, :2] += np.array([[0, 0], [0, 6], [20, 0], [20, 6]])[y]
    train, test = slice(1000), slice(1000, None)

    def compute_test_accuracy(estimator):
        codes = estimator.fit(X[train], y[train]).transform(X)
        return NearestCentroid().fit(codes[train], y[train]).score(codes[test], y[test])

    closed_form = EvolutionaryProjection(n_components=1, generations=1, mutation=0, crossover=0, random_state=seed)
    evolved = EvolutionaryProjection(n_components=1, random_state=seed)
    assert compute_test_accuracy(closed_form) < 0.7
    assert not closed_form.evolved_
    assert compute_test_accuracy(evolved) > 0.95
    assert evolved.evolved_


def test_residual_weight_scales_only_the_residual_components():
    data = create_cohort(patient_count=120, class_count=3, slides_per_patient=1)
    X, y = data.vectors, data.sheet["label"]
    default_codes = EvolutionaryProjection(n_components=5, random_state=0).fit_transform(X, y)
    unit_codes = EvolutionaryProjection(n_components=5, random_state=0, residual_weight=1.0).fit_transform(X, y)

    assert default_codes[:, :2] == pytest.approx(unit_codes[:, :2])
    assert default_codes[:, 2:].std(axis=0) == pytest.approx(0.01, rel=0.02)
    assert unit_codes[:, 2:].std(axis=0) == pytest.approx(1.0, rel=0.02)
