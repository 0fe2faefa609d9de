"""The papers' experiments: planted signals are recovered, and tables agree with scikit-learn and SciPy."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit
from scipy.stats import wilcoxon
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from synthetic_inputs import SMALL_BUDGETS, create_cohort, read_bag_features

from evoslide import compare
from evoslide.evaluation.schemes import Split
from evoslide.experiments import selection_trials
from evoslide.experiments.budget import FULL_BUDGET
from evoslide.experiments.oken_tables import tabulate_regression
from evoslide.experiments.oken_trials import EXTERNAL_SPLIT_NAME
from evoslide.experiments.oken_variants import Variant, list_variants
from evoslide.experiments.table_formats import format_latex
from evoslide.training.options import TrainingOptions
from evoslide.utils.cache import get_cache_path, load_cache

SELECTION_OPTIONS = {"only": "selection", "repeats": 3, "folds": "split"} | SMALL_BUDGETS


def load_checkpoint(result, key):
    [path] = result.output_directory.rglob(get_cache_path(result.output_directory, key).name)
    return load_cache(path)


@pytest.fixture(scope="module")
def selection_run(tmp_path_factory):
    """The selection experiment on one given split. Features 0 to 2 mark the three classes."""
    directory = tmp_path_factory.mktemp("selection")
    synthetic = create_cohort(patient_count=150, class_count=3, slides_per_patient=1)
    synthetic.sheet["split"] = ["test"] * 45 + ["val"] * 45 + ["train"] * 60
    inputs = synthetic.write_bags(directory)
    return SimpleNamespace(
        inputs=inputs,
        result=compare(*inputs, directory / "output", **SELECTION_OPTIONS),
        bags=[read_bag_features(inputs[0] / f"{slide_id}.h5") for slide_id in synthetic.sheet["slide_id"]],
        labels=synthetic.sheet["label"].to_numpy(str),
        train_indices=np.flatnonzero(synthetic.sheet["split"] == "train"),
        test_indices=np.flatnonzero(synthetic.sheet["split"] == "test"),
    )


def compute_knn_f1(run, distances):
    """Return scikit-learn's F1 of each class under 3-NN, from the `distances` between all slides of `run`."""
    train, test = run.train_indices, run.test_indices
    vote_weights = np.tile([1.01, 1, 1], (len(test), 1))  # the nearest neighbour breaks a tie
    classifier = KNeighborsClassifier(3, metric="precomputed", weights=lambda _: vote_weights)
    classifier.fit(distances[np.ix_(train, train)], run.labels[train])
    return f1_score(run.labels[test], classifier.predict(distances[np.ix_(test, train)]), average=None)


def test_selection_recovers_planted_features(selection_run):
    tables = selection_run.result.tables
    assert set(tables["table_3"].nlargest(2, "F1 alone")["feature"]) <= {0, 1, 2}
    assert set(tables["figure_3"].nlargest(2, "score")["feature"]) <= {0, 1, 2}
    assert tables["difficulty"].loc[0, "FFV"] > 0.8
    assert (tables["table_5"]["jaccard"] > tables["table_5"]["chance"]).all()
    assert tables["table_1"][["slides", "test slides"]].to_numpy().tolist() == [[50, 15]] * 3


@pytest.mark.parametrize(("method", "table_name"), [("MFV", "table_2"), ("EFV", "table_2"), ("FFV", "table_4")])
def test_subset_scores_match_scikit_learn(selection_run, method, table_name):
    result, means = selection_run.result, np.array([bag.mean(axis=0) for bag in selection_run.bags])
    subsets = [load_checkpoint(result, ("selection", "all", repeat))[f"features/{method}"] for repeat in range(3)]
    expected = [compute_knn_f1(selection_run, cdist(means[:, subset], means[:, subset])) for subset in subsets]
    assert result.tables[table_name][method].tolist() == pytest.approx(np.mean(expected, axis=0))
    if method != "MFV":
        ratio = result.tables["compression"].set_index("method").loc[method, "ratio to MFV"]
        assert ratio == pytest.approx(means.shape[1] / np.mean([len(subset) for subset in subsets]))


def test_bag_baseline_matches_scipy(selection_run):
    bags = selection_run.bags
    distances = np.array([[np.median(cdist(query, other).min(axis=1)) for other in bags] for query in bags])
    assert selection_run.result.tables["table_2"]["KFV"].tolist() == pytest.approx(
        compute_knn_f1(selection_run, distances)
    )


def test_selection_writes_files_and_resumes_from_checkpoints(selection_run, monkeypatch):
    output_directory = selection_run.result.output_directory
    assert "reduced budget" in (output_directory / "report.html").read_text()
    for name in ("selection_table_4.csv", "selection_table_4.tex", "figures/selection_table_4.svg"):
        assert (output_directory / name).exists()
    monkeypatch.setattr(selection_trials, "fit_code", None)  # any search would now fail
    resumed = compare(*selection_run.inputs, output_directory, **SELECTION_OPTIONS)
    pd.testing.assert_frame_equal(resumed.tables["repeats"], selection_run.result.tables["repeats"])


def test_noise_scores_chance_and_signed_rank_tests_match_scipy(tmp_path):
    inputs = create_cohort(patient_count=200, signal=0.0, slides_per_patient=1).write(tmp_path)
    tables = compare(*inputs, tmp_path / "output", only="selection", repeats=8, **SMALL_BUDGETS).tables
    assert tables["difficulty"].loc[0, ["MFV", "EFV", "FFV"]].tolist() == pytest.approx([0.5] * 3, abs=0.1)
    best_f1 = tables["figure_4"].groupby("front")["macro_f1"].max()
    assert best_f1["fine, validation"] > best_f1["fine, test"] + 0.1, "the search overfits only its validation set"
    f1 = tables["repeats"].pivot(index=["diagnosis", "repeat"], columns="method", values="f1")
    for test in tables["wilcoxon"].itertuples():
        method, reference = test.comparison.split(" against ")
        differences = (f1.loc[test.diagnosis, method] - f1.loc[test.diagnosis, reference]).round(12)
        assert test.p == pytest.approx(wilcoxon(differences).pvalue)
        assert test.outcome == ("tie" if test.p >= 0.05 else "win" if differences.median() > 0 else "loss")
    assert tables["wins"]["tie"].sum() == (tables["wilcoxon"]["p"] >= 0.05).sum()


def test_cluster_gives_the_same_scores(tmp_path, monkeypatch):
    from distributed import LocalCluster

    inputs, options = create_cohort().write(tmp_path), {"only": "selection", "repeats": 2} | SMALL_BUDGETS
    local = compare(*inputs, tmp_path / "local", **options)
    monkeypatch.setattr(selection_trials, "fit_code", None)  # only the worker process can search
    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        remote = compare(*inputs, tmp_path / "remote", scheduler=cluster.scheduler_address, **options)
    pd.testing.assert_series_equal(remote.tables["repeats"]["f1"], local.tables["repeats"]["f1"])


@pytest.fixture(scope="module")
def oken_result(tmp_path_factory):
    """OKEN's experiments on bags. In both cohorts, the ten test slides alternate between classes 0 and 1."""
    directory = tmp_path_factory.mktemp("oken")
    synthetic = create_cohort(patient_count=30, slides_per_patient=1)
    synthetic.sheet["split"] = ["test"] * 10 + ["train"] * 20
    bag_directory, sheet = synthetic.write_bags(directory)
    external = create_cohort(patient_count=10, slides_per_patient=1, prefix="x", seed=3).write_bags(
        directory / "external"
    )
    names = "grid", "heads", "backbones", "vim4path", "outside", "inference", "generation_time", "regression"
    options = {"folds": "split", "vim": bag_directory, "outside": external, "generations": 300, "epochs": 2}
    return compare(bag_directory, sheet, directory / "output", only=names, **options)


def test_oken_experiments_name_their_missing_requirements(oken_result):
    assert oken_result.states["backbones"] == oken_result.states["regression"] == "skipped: needs slides as INPUT"
    assert oken_result.states["outside"] == "done; Aug skipped: needs augmented views (--views)"
    assert oken_result.tables["vim4path"]["variant"].tolist() == ["OKEN", "Vim4Path, Vim"]


def test_oken_recovers_the_planted_signal(oken_result):
    auroc = oken_result.tables["heads"].set_index("variant")["auc"]
    assert len(auroc) == 12 and auroc["logistic"] > 0.9
    grid = oken_result.tables["grid"]
    assert len(grid) == 192
    silhouettes = grid.groupby("generations")[["training_silhouette", "held_out_silhouette"]].mean()
    assert silhouettes["training_silhouette"].is_monotonic_increasing
    assert silhouettes["held_out_silhouette"].iloc[-1] > silhouettes["held_out_silhouette"].iloc[0]


@pytest.mark.parametrize(
    ("table_name", "variant", "split_name"),
    [
        ("heads", Variant("logistic", "logistic"), "split"),
        ("heads", Variant("gcnn", "gcnn"), "split"),
        ("outside", Variant("PCA", "cnn1d", method="pca"), EXTERNAL_SPLIT_NAME),
    ],
)
def test_oken_scores_match_scikit_learn(oken_result, table_name, variant, split_name):
    probabilities = load_checkpoint(oken_result, variant.get_trial_key("all", split_name))["p"]
    targets, decisions = np.arange(10) % 2, probabilities.argmax(axis=1)
    scores = oken_result.tables[table_name].set_index("variant").loc[variant.name]
    assert scores["accuracy"] == pytest.approx(accuracy_score(targets, decisions))
    assert scores["macro_f1"] == pytest.approx(f1_score(targets, decisions, average="macro"))
    assert scores["auc"] == pytest.approx(roc_auc_score(targets, probabilities[:, 1]))
    assert scores["f1_low"] <= scores["macro_f1"] <= scores["f1_high"]


def test_regression_recovers_a_planted_effect(rng):
    slide_count = 2000
    cases = SimpleNamespace(slide_ids=np.arange(slide_count).astype(str), targets=np.zeros(slide_count, int))
    features = SimpleNamespace(has_tiles=True, spec=SimpleNamespace(encoder=None, mpp=None))
    variants, checkpoints = list_variants(features)["regression"], {}
    for variant in variants:
        is_error = rng.random(slide_count) > expit(1.0 if variant.name == "OKEN" else 0.0)
        arrays = {"p": np.eye(2)[is_error.astype(int)], "training_s": np.array(0.0), "answer_s": np.empty(0)}
        checkpoints[variant.get_trial_key("all", "0")] = arrays
    all_rows = np.ones(slide_count, bool)
    table = tabulate_regression(variants, {"all": cases}, {"all": [Split("0", *[all_rows] * 3)]}, checkpoints)
    assert table["log_odds"].tolist() == pytest.approx([0, 1, 0], abs=0.15)


@pytest.mark.parametrize(
    ("generations", "repeats", "max_tiles", "is_full"),
    [
        (None, None, None, True),
        (None, 40, None, True),
        (100, None, None, False),
        (None, 5, None, False),
        (None, None, 8, False),
    ],
)
def test_only_the_papers_budget_is_called_full(generations, repeats, max_tiles, is_full):
    budget = FULL_BUDGET.with_overrides(TrainingOptions(generations=generations), repeats, max_tiles)
    assert (budget.describe(has_slides=True)[0] == "The papers' full budgets.") == is_full


def test_latex_escapes_text():
    table = pd.DataFrame({"name": [r"\input{x} 5%"], "f1": [0.5]})
    assert r"\textbackslash{}input\{x\} 5\% & 0.500" in format_latex(table)
