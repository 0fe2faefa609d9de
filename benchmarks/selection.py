"""Feature selection: its speed, scaling and front quality, compared with pymoo."""

import resource
from functools import partial

import faiss
import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair
from pymoo.indicators.hv import HV
from pymoo.operators.crossover.pntx import SinglePointCrossover
from pymoo.operators.mutation.bitflip import BitflipMutation
from pymoo.optimize import minimize
from pymoo.util.ref_dirs import get_reference_directions
from scipy.io import loadmat
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

from benchmarks.inputs import create_vectors
from benchmarks.measurement import measure_seconds, print_result
from evoslide import EvolutionarySelector
from evoslide.evolution.config import SubsetSearchConfig
from evoslide.evolution.knn_fitness import create_knn_fitness
from evoslide.evolution.subset_search import evaluate_subset, search_subsets
from evoslide.utils.metrics import compute_confusion_matrix, compute_macro_f1

MAX_SIZE = 50
POPULATION = 50
DATA_SHAPES = (  # slides, features, classes
    (200, 192, 2),
    (200, 2560, 30),
    (20_000, 192, 30),
    (20_000, 2560, 2),
    (20_000, 2560, 30),
)


class SizeRepair(Repair):
    """The paper's repair operator, on pymoo's bit masks."""

    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def _do(self, problem, masks, **kwargs):
        for mask in masks:
            features = np.flatnonzero(mask)
            if len(features) > MAX_SIZE:
                shuffled = self.rng.permutation(features)
                mask[shuffled[self.rng.integers(1, MAX_SIZE + 1) :]] = False
            elif len(features) == 0:
                mask[self.rng.integers(len(mask))] = True
        return masks


class SubsetProblem(Problem):
    """Minimise `compute_error(features)` and the subset's size."""

    def __init__(self, compute_error, feature_count):
        super().__init__(n_var=feature_count, n_obj=2, vtype=bool)
        self.compute_error = compute_error

    def _evaluate(self, masks, out, *args, **kwargs):
        out["F"] = np.array([(self.compute_error(np.flatnonzero(mask)), mask.sum() / MAX_SIZE) for mask in masks])


def search_with_pymoo(compute_error, feature_count, evaluations, seed, algorithm=NSGA3):
    """Run pymoo with the paper's operators, and return the feature indices of each subset on the final front."""
    rng = np.random.default_rng(seed)
    initial_masks = [rng.permutation(feature_count) < rng.integers(1, MAX_SIZE + 1) for _ in range(POPULATION)]
    options = {
        "pop_size": POPULATION,
        "sampling": np.array(initial_masks),
        "crossover": SinglePointCrossover(),
        "mutation": BitflipMutation(prob_var=1 / feature_count),
        "repair": SizeRepair(rng),
        "eliminate_duplicates": False,
    }
    if algorithm is NSGA3:
        options["ref_dirs"] = get_reference_directions("das-dennis", 2, n_partitions=POPULATION - 1)
    problem = SubsetProblem(compute_error, feature_count)
    population = minimize(problem, algorithm(**options), ("n_eval", evaluations), seed=seed).pop

    objectives = population.get("F")
    is_no_better = (objectives[:, None] >= objectives).all(axis=2)
    is_worse = (objectives[:, None] > objectives).any(axis=2)
    is_dominated = (is_no_better & is_worse).any(axis=1)
    return [np.flatnonzero(mask) for mask in population.get("X")[~is_dominated]]


def bench_speed(data_directory, scratch_directory):
    """Time one candidate of the paper preset, and of pymoo with the same fitness in scikit-learn and faiss."""
    rows, labels = create_vectors(900, 1024, 3)
    validation_mask = np.arange(900) % 10 == 0
    train_rows, train_labels = rows[~validation_mask], labels[~validation_mask]
    validation_rows, validation_labels = rows[validation_mask], labels[validation_mask]

    def compute_scikit_learn_error(features):
        classifier = KNeighborsClassifier(3).fit(train_rows[:, features], train_labels)
        return 1 - f1_score(validation_labels, classifier.predict(validation_rows[:, features]), average="macro")

    def compute_faiss_error(features):
        _, neighbours = faiss.knn(validation_rows.take(features, 1), train_rows.take(features, 1), 3)
        votes = train_labels[neighbours]
        predicted = np.where(votes[:, 1] == votes[:, 2], votes[:, 1], votes[:, 0])
        return 1 - compute_macro_f1(compute_confusion_matrix(validation_labels, predicted, 3))

    def time_candidate(evaluations, jobs=1):
        selector = EvolutionarySelector(
            "paper", runs=4, evaluations=evaluations, fine_evaluations=evaluations // 17, random_state=0, n_jobs=jobs
        )
        return (
            measure_seconds(partial(selector.fit, rows, labels, validation=validation_mask), 2)
            / selector.n_evaluations_
        )

    time_candidate(1000)  # compile the kernels
    long_run_seconds = time_candidate(50_000)
    two_thread_seconds = time_candidate(50_000, jobs=2)
    short_run_seconds = time_candidate(5000)
    print_result("evoslide, per candidate (runs of 50,000)", 1e6 * long_run_seconds, unit="us")
    print_result("evoslide, per candidate (runs of 5,000, as for pymoo)", 1e6 * short_run_seconds, unit="us")
    with threadpool_limits(1):
        for name, compute_error, target in (
            ("scikit-learn", compute_scikit_learn_error, 150),
            ("faiss", compute_faiss_error, 15),
        ):
            pymoo_seconds = measure_seconds(partial(search_with_pymoo, compute_error, 1024, 5000, 0)) / 5000
            title = f"speed-up over pymoo with {name} ({1e6 * pymoo_seconds:,.0f} us), runs of 5,000"
            print_result(title, pymoo_seconds / short_run_seconds, at_least=target)
            print_result("  with evoslide runs of 50,000", pymoo_seconds / long_run_seconds)
    print_result("speed-up of two threads", long_run_seconds / two_thread_seconds, at_least=1.8)


def bench_sizes(data_directory, scratch_directory):
    """Time a whole default fit, and one candidate of the paper preset, on data of each shape."""
    for slide_count, feature_count, class_count in DATA_SHAPES:
        rows, labels = create_vectors(slide_count, feature_count, class_count)
        shape = f"{slide_count:,} slides, {feature_count:,} features, {class_count} classes"
        default = EvolutionarySelector(random_state=0)
        print_result(f"default, {shape}", measure_seconds(partial(default.fit, rows, labels)), unit="s")
        paper = EvolutionarySelector("paper", runs=2, evaluations=3000, fine_evaluations=200, random_state=0)
        candidate_seconds = measure_seconds(partial(paper.fit, rows, labels)) / paper.n_evaluations_
        print_result(f"paper, per candidate, {shape}", 1e6 * candidate_seconds, unit="us")
    print_result("peak memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, at_most=2048, unit="MB")


def compute_test_hypervolumes(rows, labels, evaluations, seed):
    """Search on a validation fifth of the rows, and return each algorithm's hypervolume on a test fifth."""
    stratified_order = np.lexsort((np.random.default_rng(seed).random(len(rows)), labels))
    folds = np.empty(len(rows), int)
    folds[stratified_order] = np.arange(len(rows)) % 5
    validation_mask, test_mask = folds == 0, folds == 1
    search_fitness = create_knn_fitness(rows[~test_mask], labels[~test_mask], validation_mask[~test_mask])
    test_fitness = create_knn_fitness(rows[~validation_mask], labels[~validation_mask], test_mask[~validation_mask])

    def compute_search_error(features):
        return evaluate_subset(search_fitness, features).error

    def compute_hypervolume(front):
        points = [(evaluate_subset(test_fitness, features).error, len(features) / MAX_SIZE) for features in front]
        return HV(ref_point=np.ones(2))(np.array(points))

    result = search_subsets(search_fitness, SubsetSearchConfig(MAX_SIZE, evaluations, POPULATION), seed)
    fronts = {
        "evoslide": [subset.features for subset in result.front],
        "NSGA-II": search_with_pymoo(compute_search_error, rows.shape[1], evaluations, seed, NSGA2),
        "NSGA-III": search_with_pymoo(compute_search_error, rows.shape[1], evaluations, seed, NSGA3),
    }
    return {name: compute_hypervolume(front) for name, front in fronts.items()}


def bench_hypervolume(data_directory, scratch_directory, evaluations=10_000, repeats=15):
    """Compare the test hypervolume of evoslide's fronts with pymoo's, on each public feature selection data set."""
    for path in sorted((data_directory / "benchmarks").glob("*.mat")):
        variables = loadmat(path)
        rows = variables["X"].astype(np.float32)
        labels = np.unique(variables["Y"], return_inverse=True)[1].ravel()
        results = [compute_test_hypervolumes(rows, labels, evaluations, seed) for seed in range(repeats)]
        print_result(f"{path.stem}: evoslide", np.mean([result["evoslide"] for result in results]))
        for name in ("NSGA-II", "NSGA-III"):
            gains = np.array([result["evoslide"] - result[name] for result in results])
            standard_error = gains.std(ddof=1) / repeats**0.5
            print_result(f"  gain over {name} (standard error {standard_error:.4f})", gains.mean(), at_least=0)
