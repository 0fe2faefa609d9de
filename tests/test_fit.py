"""`fit` and `evaluate`: scores without leakage, and the study directory."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score
from synthetic_inputs import SMALL_BUDGETS, create_cohort, create_unbalanced_cohort

from evoslide import EvoslideError, Model, add, evaluate, fit, remove
from evoslide.evaluation import fold as fold_module
from evoslide.evaluation import study as study_module

pytestmark = pytest.mark.usefixtures("stub_report")

METHODS_AND_PRESETS = [
    ("auto", "default"),
    ("select", "default"),
    ("project", "default"),
    ("select", "paper"),
    ("project", "paper"),
]
# Each scenario has whether the inputs are bags, and the options of `fit`.
LEAKAGE_SCENARIOS = {
    f"{method}-{preset}": (False, {"method": method, "preset": preset}) for method, preset in METHODS_AND_PRESETS
} | {
    "bags-tile-scatter": (True, {"method": "project"}),
    "bags-tile-head": (True, {"method": "project", "head": "mil", "epochs": 2}),
    "bags-paper-tile-pool": (True, {"method": "project", "preset": "paper", "epochs": 2}),
}


def read_predictions(study_directory, filename="predictions.csv"):
    return pd.read_csv(study_directory / filename, dtype={"fold": str})


def read_metrics(study_directory):
    return json.loads((study_directory / "metrics.json").read_text())


def compute_macro_f1(predictions):
    return f1_score(predictions["label"], predictions["predicted"], average="macro")


@pytest.mark.parametrize(
    ("scheme", "filename", "group_column"),
    [("patient", "predictions.csv", "patient_id"), ("hospital", "predictions_hospital.csv", "hospital")],
)
def test_metrics_match_sklearn_on_the_written_predictions(vector_study, scheme, filename, group_column):
    metrics = read_metrics(vector_study / "study")
    predictions = read_predictions(vector_study / "study", filename).merge(pd.read_csv(vector_study / "sheet.csv"))
    scores = metrics["schemes"][scheme]["overall"]["evoslide"]
    class_aurocs = []
    for name in predictions["label"].unique():
        folds = [(fold["label"] == name, fold[f"p_{name}"]) for _, fold in predictions.groupby("fold")]
        weights = [is_positive.var(ddof=0) * len(is_positive) for is_positive, _ in folds]
        class_aurocs.append(np.average([roc_auc_score(*fold) for fold in folds], weights=weights))

    assert len(predictions) == 180
    assert (predictions.groupby(group_column)["fold"].nunique() == 1).all()
    assert scores["macro_f1"] == pytest.approx(compute_macro_f1(predictions))
    assert scores["auc"] == pytest.approx(np.mean(class_aurocs))
    assert 0.75 < scores["macro_f1_low"] < scores["macro_f1"] < scores["macro_f1_high"]
    assert len(metrics["schemes"][scheme]["overall"]) == 9  # the model and its baselines
    assert metrics["leading_scheme"] == "hospital"


@pytest.mark.parametrize(("method", "preset"), METHODS_AND_PRESETS)
def test_noise_with_near_duplicate_slides_scores_at_chance(tmp_path, method, preset):
    inputs = create_cohort(patient_count=120, slides_per_patient=3, signal=0, feature_count=100).write(tmp_path)
    study = fit(*inputs, tmp_path / "study", method=method, preset=preset, hospital="none", **SMALL_BUDGETS)
    for name, scores in study.metrics["schemes"]["patient"]["overall"].items():
        assert scores["accuracy"] < 0.64, name


@dataclass
class RecordedFold:
    fitted_state: dict  # the predictor's arrays and header entry
    probabilities: dict  # (test cases, classes) by method, including the baselines
    table: pd.DataFrame  # predictions.csv without the labels


def fit_and_record_fold(inputs, study_directory, options):
    """Run `fit` on the one split in the sheet's column `split`, and return that fold's state and predictions."""
    original_train, original_run_fold = fold_module.train, study_module.run_fold
    fitted_state, probabilities = {}, {}

    def record_train(*arguments):
        training = original_train(*arguments)
        fitted_state.update(training.predictor.to_arrays() | training.predictor.to_json())
        return training

    def record_run_fold(*arguments):
        fold = original_run_fold(*arguments)
        probabilities.update({name: result.predictions.values for name, result in fold.methods.items()})
        return fold

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(fold_module, "train", record_train)
        monkeypatch.setattr(study_module, "run_fold", record_run_fold)
        fit(*inputs, study_directory, folds="split", **SMALL_BUDGETS, **options)
    assert fitted_state and probabilities
    return RecordedFold(fitted_state, probabilities, read_predictions(study_directory).drop(columns="label"))


@pytest.mark.parametrize("scenario", LEAKAGE_SCENARIOS)
def test_held_out_labels_and_features_do_not_affect_training(tmp_path, rng, scenario):
    """All held-out labels are swapped, and the features of the first held-out slides are replaced."""
    uses_bags, options = LEAKAGE_SCENARIOS[scenario]
    dataset, perturbed_count = create_unbalanced_cohort(), 10
    is_held_out = pd.factorize(dataset.sheet["patient_id"])[0] < 12
    dataset.sheet["split"] = np.where(is_held_out, "test", "train")
    write_inputs = dataset.write_bags if uses_bags else dataset.write
    before = fit_and_record_fold(write_inputs(tmp_path / "before"), tmp_path / "before-study", options)

    dataset.sheet.loc[is_held_out, "label"] = dataset.sheet["label"].map({"c0": "c1", "c1": "c0"})
    dataset.vectors[:perturbed_count] = rng.normal(5, 10, dataset.vectors[:perturbed_count].shape)
    after = fit_and_record_fold(write_inputs(tmp_path / "after"), tmp_path / "after-study", options)

    np.testing.assert_equal(after.fitted_state, before.fitted_state)
    pd.testing.assert_frame_equal(after.table[perturbed_count:], before.table[perturbed_count:])
    for method, expected in before.probabilities.items():
        np.testing.assert_array_equal(after.probabilities[method][perturbed_count:], expected[perturbed_count:], method)
    assert not after.table.equals(before.table)  # the perturbation did reach the model's input


@pytest.mark.parametrize("options", [{}, {"method": "project", "head": "mil", "epochs": 2}])
def test_results_do_not_depend_on_jobs_or_row_order(tmp_path, options):
    dataset = create_cohort(signal=1)
    bag_directory, sheet_path = dataset.write_bags(tmp_path)
    fit(bag_directory, sheet_path, tmp_path / "serial", jobs=1, hospital="none", **SMALL_BUDGETS, **options)
    dataset.sheet.sample(frac=1, random_state=0).to_csv(sheet_path, index=False)
    fit(bag_directory, sheet_path, tmp_path / "parallel", jobs=4, hospital="none", **SMALL_BUDGETS, **options)
    for filename in ("predictions.csv", "model.evoslide"):
        assert (tmp_path / "serial" / filename).read_bytes() == (tmp_path / "parallel" / filename).read_bytes()


def test_given_splits_are_scored_separately_and_patient_overlap_is_refused(tmp_path, run_cli):
    dataset, study_directory = create_cohort(), tmp_path / "study"
    for fold in range(2):
        dataset.sheet[f"fold_{fold}"] = np.roll(["test"] * 21 + ["val"] * 11 + ["train"] * 48, 8 * fold)
    arguments = "fit", *dataset.write(tmp_path), "-o", study_directory, "--folds", "fold_*", "--method", "project"
    assert "--allow-overlap" in run_cli(*arguments, exit_status=2).stderr
    assert "inflates" in run_cli(*arguments, "--allow-overlap").stderr

    predictions = read_predictions(study_directory)
    fold_scores = [compute_macro_f1(rows) for _, rows in predictions.groupby("fold")]
    scores = read_metrics(study_directory)["schemes"]["given"]["overall"]["evoslide"]
    assert predictions["fold"].value_counts().to_dict() == {"fold_0": 21, "fold_1": 21}
    assert scores["macro_f1"] == pytest.approx(np.mean(fold_scores))


def test_duplicates_share_a_fold_and_rare_classes_get_a_warning(tmp_path):
    dataset = create_cohort(patient_count=60, slides_per_patient=1)
    dataset.sheet["label"] = ["a"] * 50 + ["b"] * 8 + ["c"] * 2
    dataset.vectors[1:10] = dataset.vectors[0]
    study = fit(*dataset.write(tmp_path), tmp_path / "study", method="project")

    folds = read_predictions(study.output_directory).sort_values("slide_id")["fold"]
    warnings = " ".join(study.metrics["doubts"])
    assert folds.head(10).nunique() == 1
    assert "9 duplicate slides" in warnings
    assert "c (2 patients)" in warnings


def test_site_confounded_with_class_gets_a_warning(tmp_path):
    dataset = create_cohort()
    dataset.sheet["hospital"] = dataset.sheet["label"]
    metrics = fit(*dataset.write(tmp_path), tmp_path / "study", method="project").metrics
    assert metrics["leading_scheme"] == "patient"
    assert "cannot be told apart" in " ".join(metrics["doubts"])


def test_organ_with_one_class_is_searchable_but_not_scored(tmp_path, run_cli):
    dataset, study_directory = create_cohort(), tmp_path / "study"
    dataset.sheet["organ"] = np.where(np.arange(80) < 60, "lung", "skin")
    dataset.sheet.loc[60:, "label"] = "naevus"
    vectors_path, sheet_path = dataset.write(tmp_path)
    fit(vectors_path, sheet_path, study_directory, method="select", **SMALL_BUDGETS)

    assert set(read_predictions(study_directory)["organ"]) == {"lung"}
    assert "--organ" in run_cli("query", study_directory, vectors_path, exit_status=2).stderr
    skin_answer = json.loads(run_cli("query", study_directory, vectors_path, "--sheet", sheet_path, "--json").stdout)[
        -1
    ]
    assert skin_answer["probabilities"] == {"naevus": 1}
    assert {neighbour["label"] for neighbour in skin_answer["neighbours"]} == {"naevus"}


def test_unmet_requirements_are_refused_before_any_output(tmp_path, run_cli):
    dataset, study_directory = create_cohort(), tmp_path / "study"
    vector_inputs, bag_inputs = dataset.write(tmp_path), dataset.write_bags(tmp_path, coords=False)
    assert "needs tiles" in run_cli("fit", *vector_inputs, "-o", study_directory, "--head", "mil", exit_status=2).stderr
    assert "coordinates" in run_cli("fit", *bag_inputs, "-o", study_directory, "--head", "gcnn", exit_status=2).stderr
    assert "--method" in run_cli("fit", *bag_inputs, "-o", study_directory, "--preset", "paper", exit_status=2).stderr
    assert not study_directory.exists()


def test_interrupted_study_resumes_from_its_checkpoints(tmp_path, monkeypatch):
    inputs, original_train, call_count = create_cohort().write(tmp_path), fold_module.train, 0
    fold_count = 5 + 3  # grouped by patient, and by site

    def interrupt_fourth_fold(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 4:
            raise KeyboardInterrupt
        return original_train(*arguments)

    fit(*inputs, tmp_path / "clean", method="project")
    monkeypatch.setattr(fold_module, "train", interrupt_fourth_fold)
    with pytest.raises(KeyboardInterrupt):
        fit(*inputs, tmp_path / "study", method="project", jobs=1)
    fit(*inputs, tmp_path / "study", method="project")

    assert call_count == fold_count + 1
    assert (tmp_path / "study/metrics.json").read_bytes() == (tmp_path / "clean/metrics.json").read_bytes()


def test_replacing_a_different_study_requires_overwrite(vector_study, tmp_path):
    study_directory = shutil.copytree(vector_study / "study", tmp_path / "study")
    inputs = vector_study / "vectors.npz", vector_study / "sheet.csv"
    add(study_directory, *create_cohort(patient_count=1, slides_per_patient=1, prefix="new-", seed=5).write(tmp_path))
    remove(study_directory, ["s000"])
    edited_model = (study_directory / "model.evoslide").read_bytes()

    (study_directory / "report.html").unlink()
    fit(*inputs, study_directory, method="project")  # completes the same study
    with pytest.raises(EvoslideError, match=r"--overwrite.*new-s000.*1 removal"):
        fit(*inputs, study_directory, method="project", seed=1)
    assert (study_directory / "model.evoslide").read_bytes() == edited_model

    replacement = fit(*inputs, study_directory, method="project", size=3, overwrite=True)
    assert replacement.model.transform(np.zeros(24)).shape == (1, 3)


def test_user_files_in_the_output_directory_are_not_overwritten(tmp_path):
    inputs = create_cohort().write(tmp_path, "cohort")  # the sheet is cohort.csv, which a study also writes
    with pytest.raises(EvoslideError, match="is an input"):
        fit(*inputs, tmp_path, overwrite=True)
    with pytest.raises(EvoslideError, match="already has cohort"):
        fit(*create_cohort().write(tmp_path), tmp_path)


def test_external_validation_counts_unseen_labels_as_errors(vector_study, tmp_path):
    external = create_cohort(patient_count=30, class_count=3, seed=1, prefix="x")
    external.sheet.loc[:3, "label"] = "never seen"
    result = evaluate(vector_study / "study", *external.write(tmp_path), tmp_path / "output")

    scores, predictions = result.metrics["organs"]["all"], read_predictions(result.output_directory)
    assert scores["unseen_labels"] == {"never seen": 4}
    assert scores["accuracy"] == pytest.approx((predictions["label"] == predictions["predicted"]).mean())
    assert scores["known_labels"]["accuracy"] > 0.8
    assert (predictions["predicted"] == Model.load(vector_study / "study").predict(external.vectors)).all()


@pytest.mark.parametrize("shared", ["slide_id", "patient_id", "vector"])
def test_external_cohort_that_overlaps_training_is_refused(vector_study, tmp_path, shared):
    external, training = create_cohort(seed=1, prefix="x"), create_cohort(patient_count=90, class_count=3)
    if shared == "vector":
        external.vectors[0] = training.vectors[0]
    else:
        external.sheet.loc[0, shared] = training.sheet.loc[0, shared]
    with pytest.raises(EvoslideError, match="overlaps the training set in 1 slide"):
        evaluate(vector_study / "study", *external.write(tmp_path), tmp_path / "output")


def test_external_cohort_with_another_feature_count_is_refused(vector_study, tmp_path):
    external = create_cohort(seed=1, prefix="x", feature_count=25)
    with pytest.raises(EvoslideError, match="extraction settings"):
        evaluate(vector_study / "study", *external.write(tmp_path), tmp_path / "output")
