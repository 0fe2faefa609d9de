"""Numerical kernels, each compared with an independent implementation."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymoo.algorithms.moo.nsga3 import ReferenceDirectionSurvival
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting
from pymoo.util.ref_dirs import get_reference_directions
from scipy.spatial.distance import cdist, mahalanobis
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from evoslide.evolution import nsga3, subset_operators
from evoslide.evolution.cluster_fitness import compute_cluster_fitness, sort_by_class
from evoslide.evolution.config import FITNESS_NAMES
from evoslide.evolution.knn_fitness import create_knn_fitness
from evoslide.evolution.separation_fitness import SeparationFitness
from evoslide.evolution.subset_search import evaluate_subset
from evoslide.experiments.bag_search import bag_distances
from evoslide.retrieval.exact_index import ExactIndex
from evoslide.utils import metrics
from evoslide.utils.neighbours import find_nearest

SEEDS = st.integers(0, 2**32 - 1)


def make_labelled_rows(seed, class_count, row_count, feature_count):
    """Return float32 rows of overlapping, balanced Gaussian classes, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(row_count) % class_count)
    rows = rng.normal(size=(row_count, feature_count)) + labels[:, None] / 2
    return rows.astype(np.float32), labels


def compute_knn_f1(rows, labels, validation_mask):
    fitness = create_knn_fitness(rows, labels, validation_mask)
    return 1 - evaluate_subset(fitness, range(rows.shape[1])).error


def compute_named_fitness(name, rows, labels):
    return compute_cluster_fitness(FITNESS_NAMES.index(name), *sort_by_class(rows, labels))


@given(SEEDS, st.integers(12, 150), st.integers(1, 40))
def test_knn_fitness_matches_scikit_learn(seed, row_count, feature_count):
    rows, labels = make_labelled_rows(seed, 2, row_count, feature_count)
    validation_mask = np.arange(row_count) % 4 == 0
    classifier = KNeighborsClassifier(3).fit(rows[~validation_mask].astype(float), labels[~validation_mask])
    predicted = classifier.predict(rows[validation_mask])

    expected = sklearn_metrics.f1_score(labels[validation_mask], predicted, average="macro")
    assert compute_knn_f1(rows, labels, validation_mask) == pytest.approx(expected)


@pytest.mark.parametrize(("cluster_offset", "scale"), [(0, 1), (5000, 1), (0, 2.0**-70)])
@given(SEEDS, st.integers(2, 7), st.integers(1, 4))
def test_knn_breaks_distance_ties_by_row_and_vote_ties_by_distance(
    cluster_offset, scale, seed, class_count, feature_count
):
    rows, labels = make_labelled_rows(seed, class_count, 80, feature_count)
    rows = rows.round()  # integer coordinates give many equal distances
    rows[::2] += cluster_offset  # far from the mean, float32 dot products cannot order the neighbours
    rows *= scale  # products of tiny values underflow
    validation_mask = np.arange(80) % 3 == 0
    distances = cdist(rows[validation_mask], rows[~validation_mask], "sqeuclidean")
    neighbours = np.argsort(distances, axis=1, kind="stable")[:, :3]
    predicted = [Counter(votes).most_common(1)[0][0] for votes in labels[~validation_mask][neighbours].tolist()]

    expected = sklearn_metrics.f1_score(labels[validation_mask], predicted, average="macro")
    assert compute_knn_f1(rows, labels, validation_mask) == pytest.approx(expected)


@given(SEEDS, st.integers(2, 5), st.integers(1, 8))
def test_separation_fitness_matches_scipy_mahalanobis(seed, class_count, size):
    rng = np.random.default_rng(seed)
    class_means = rng.normal(size=(10, class_count))
    scatter = np.cov(rng.normal(size=(10, 40))).astype(np.float32)
    features = np.sort(rng.permutation(10)[:size])
    precision = np.linalg.inv(scatter[np.ix_(features, features)].astype(float))
    distances = np.array([mahalanobis(*pair, precision) for pair in combinations(class_means[features].T, 2)])

    expected = np.mean((1 + distances**2 / 8) ** -2)
    assert evaluate_subset(SeparationFitness(class_means, scatter), features).error == pytest.approx(expected)


@given(SEEDS, st.integers(2, 5), st.integers(8, 90), st.integers(1, 5))
def test_cluster_fitness_matches_scikit_learn(seed, class_count, row_count, feature_count):
    rows, labels = make_labelled_rows(seed, class_count, row_count, feature_count)
    silhouette = sklearn_metrics.silhouette_score(rows, labels)
    davies_bouldin = sklearn_metrics.davies_bouldin_score(rows, labels)
    fisher = sklearn_metrics.calinski_harabasz_score(rows, labels) * (class_count - 1) / (row_count - class_count)

    assert compute_named_fitness("silhouette", rows, labels) == pytest.approx(silhouette, abs=1e-4)
    assert compute_named_fitness("davies-bouldin", rows, labels) == pytest.approx(-davies_bouldin, rel=1e-2)
    assert compute_named_fitness("fisher", rows, labels) == pytest.approx(fisher, rel=1e-3)


@given(SEEDS, st.integers(2, 5), st.integers(8, 90), st.integers(1, 5))
def test_margin_fitness_is_a_weighted_brier_score(seed, class_count, row_count, feature_count):
    rows, labels = make_labelled_rows(seed, class_count, row_count, feature_count)
    class_means = np.stack([rows[labels == label].mean(axis=0) for label in range(class_count)])
    variance = np.mean((rows - class_means[labels]) ** 2)
    priors = np.sqrt(np.bincount(labels))
    probabilities = softmax(np.log(priors) - cdist(rows, class_means, "sqeuclidean") / (2 * variance), axis=1)
    losses = ((probabilities - np.eye(class_count)[labels]) ** 2).sum(axis=1) / 2

    expected = 1 - np.average(losses, weights=1 / priors[labels])
    assert compute_named_fitness("margin", rows, labels) == pytest.approx(expected, abs=1e-4)


@given(SEEDS)
def test_nsga3_ranks_match_pymoo(seed):
    points = np.random.default_rng(seed).integers(0, 9, (60, 2)).astype(float)
    _, expected = NonDominatedSorting().do(points, return_rank=True)
    assert (nsga3.compute_ranks(points) == expected).all()


@given(SEEDS)
def test_nsga3_survival_matches_pymoo_except_for_random_draws(seed):
    rng, count = np.random.default_rng(seed), 20
    points = rng.random((2 * count, 2))
    survival = ReferenceDirectionSurvival(get_reference_directions("das-dennis", 2, n_partitions=count - 1))
    population = Population.new(F=points, row=np.arange(len(points)))
    expected = survival.do(Problem(n_var=1, n_obj=2), population, n_survive=count, random_state=rng)
    expected_rows = expected.get("row").astype(int)

    survivors = nsga3.select_survivors(points, count, nsga3.create_normalisation(), rng)
    ranks = nsga3.compute_ranks(points)
    normalisation = nsga3.create_normalisation()
    ranges = nsga3.update_normalisation(points, ranks, normalisation)
    niches, distances = nsga3.assign_niches(points, normalisation, ranges, count)

    assert (niches[expected_rows] == expected.get("niche")).all()
    assert distances[expected_rows] == pytest.approx(expected.get("dist_to_niche"), abs=1e-6)
    assert sorted(ranks[survivors]) == sorted(ranks[expected_rows])
    assert sorted(Counter(niches[survivors]).values()) == sorted(Counter(niches[expected_rows]).values())


@pytest.mark.parametrize("breed", [subset_operators.breed_by_crossover, subset_operators.breed_by_local_move])
@pytest.mark.parametrize(("feature_count", "max_size"), [(1024, 1), (1024, 5), (1024, 1024), (2, 2), (1, 1)])
def test_children_are_sorted_sets_within_max_size(breed, feature_count, max_size, rng):
    genes = np.empty(feature_count + 1, np.int64)
    parents = [genes[: subset_operators.draw_subset(genes, feature_count, max_size, rng)].copy() for _ in range(2)]
    for _ in range(300):
        size = breed(genes, *parents, feature_count, max_size, rng)
        child = genes[:size].copy()
        assert 1 <= size <= max_size
        assert (np.diff(child) > 0).all()
        assert 0 <= child[0] <= child[-1] < feature_count
        parents = [parents[1], child]


def test_mutation_flips_one_bit_on_average(rng):
    genes = np.empty(101, np.int64)
    flip_counts = [subset_operators.flip_bits(genes, 0, 100, rng) for _ in range(5000)]
    assert np.mean(flip_counts) == pytest.approx(1, abs=0.05)


@given(SEEDS, st.integers(2, 5))
def test_metrics_match_scikit_learn(seed, class_count):
    logits, labels = make_labelled_rows(seed, class_count, 50, class_count)
    probabilities = metrics.softmax(logits.round().astype(float))
    predicted = probabilities.argmax(axis=1)
    confusion = metrics.compute_confusion_matrix(labels, predicted, class_count)

    expected_f1 = sklearn_metrics.f1_score(labels, predicted, average="macro")
    expected_accuracy = sklearn_metrics.balanced_accuracy_score(labels, predicted)
    aurocs = [sklearn_metrics.roc_auc_score(labels == label, probabilities[:, label]) for label in range(class_count)]
    assert metrics.compute_macro_f1(confusion) == pytest.approx(expected_f1)
    assert metrics.compute_balanced_accuracy(confusion) == pytest.approx(expected_accuracy)
    assert metrics.compute_auroc(labels, probabilities) == pytest.approx(np.mean(aurocs))


@given(SEEDS)
def test_nearest_neighbours_match_scikit_learn(seed):
    rows, _ = make_labelled_rows(seed, 2, 60, 7)
    queries, references = rows[:9], rows[9:]
    _, expected = NearestNeighbors().fit(references).kneighbors(queries, 4)
    assert (find_nearest(queries, references, 4) == expected).all()


@given(SEEDS, st.sampled_from([3, 130, 5000]), st.sampled_from([1, 300]), st.sampled_from([0, 1000]))
def test_archive_search_is_exact_and_returns_one_row_per_group(seed, row_count, query_count, offset):
    rng = np.random.default_rng(seed)
    points = offset + rng.normal(size=(row_count, 4)).astype(np.float32)
    queries = offset + rng.normal(size=(query_count, 4)).astype(np.float32)
    groups = np.arange(row_count) // 3
    results = ExactIndex(points, groups).search(queries, 5, lambda query, rows: rows % 7 != 0, jobs=2)

    for query_index in {0, query_count - 1}:
        distances = cdist(queries[[query_index]], points)[0]
        distances[::7] = np.inf  # the rows that the filter rejects
        group_distances = np.minimum.reduceat(distances, np.arange(0, row_count, 3))
        expected = np.sort(group_distances)[:5]
        result_rows, result_distances = results[query_index]
        assert result_distances == pytest.approx(expected, rel=1e-4)
        assert distances[result_rows] == pytest.approx(expected, rel=1e-4)


def test_bag_distance_is_the_median_of_minimum_distances(rng):
    bags = [rng.normal(size=(rng.integers(1, 9), 5)) for _ in range(8)]
    queries, references = bags[:3], bags[3:]
    expected = [[np.median(cdist(query, reference).min(axis=1)) for reference in references] for query in queries]
    assert bag_distances(queries, references) == pytest.approx(np.array(expected))
