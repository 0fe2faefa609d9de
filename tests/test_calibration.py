"""Calibrated probabilities, the decision rule that is kept apart from them, and the calibration metrics."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from synthetic_inputs import SMALL_BUDGETS, create_unbalanced_cohort, load_labelled_cases

from evoslide import evaluate, fit
from evoslide.heads.inputs import TileCodes
from evoslide.tasks.calibration import fit_calibration
from evoslide.tasks.classification import Classification
from evoslide.tasks.predictions import ABSENT_LOGIT, Calibration, Predictions
from evoslide.training.config import TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.predictor import Predictor
from evoslide.training.train import train

BINARY_TASK = Classification("label", ("common", "rare"))


def train_predictor(cases, **options):
    options = TrainingOptions(**SMALL_BUDGETS, **{"method": "lda"} | options)
    return train(cases, TrainingConfig.from_options(options, cases.features.feature_count), seed=0).predictor


def load_rare_cohort(directory, seed=0, patient_count=800):
    class_sizes = patient_count * 19 // 20, patient_count // 20
    return load_labelled_cases(*create_unbalanced_cohort(class_sizes, 8, 1.2, seed).write(directory))


@pytest.fixture(scope="module")
def train_cases(tmp_path_factory):
    return load_rare_cohort(tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="module")
def new_cases(tmp_path_factory):
    return load_rare_cohort(tmp_path_factory.mktemp("new"), seed=1)


@pytest.mark.parametrize("head", ["logistic", "knn", "tree", "forest", "svm"])
def test_rare_class_gets_its_prevalence_and_decisions_do_not_change(train_cases, new_cases, head):
    predictor = train_predictor(train_cases, head=head)
    probabilities = predictor.predict(new_cases.features)
    raw_outputs = replace(predictor, calibration=Calibration()).compute_outputs(new_cases.features)
    assert probabilities[:, 1].mean() == pytest.approx(0.05, abs=0.02)
    np.testing.assert_array_equal(predictor.decide(probabilities), raw_outputs.argmax(axis=1))


def test_class_balanced_network_is_calibrated(tmp_path):
    cases = load_labelled_cases(*create_unbalanced_cohort((285, 15), 8, 1.0).write_bags(tmp_path, max_tile_count=4))
    predictor = train_predictor(cases, head="mil", epochs=3)
    assert replace(predictor, calibration=Calibration()).predict(cases.features)[:, 1].mean() > 0.2
    assert predictor.predict(cases.features)[:, 1].mean() == pytest.approx(0.05, abs=0.025)


def test_paper_preset_is_not_calibrated(train_cases):
    assert train_predictor(train_cases, preset="paper", method="fscore", head="logistic").calibration == Calibration()


def test_offsets_are_stored_and_optional(train_cases):
    predictor, features = train_predictor(train_cases), train_cases.features
    stored, arrays = predictor.to_json(), predictor.to_arrays()
    np.testing.assert_array_equal(Predictor.from_stored(stored, arrays).predict(features), predictor.predict(features))
    del arrays["offsets"]
    older = Predictor.from_stored(stored, arrays)
    np.testing.assert_array_equal(older.predict(features).argmax(axis=1), predictor.decide(predictor.predict(features)))


def test_study_and_external_validation_score_decisions(tmp_path, stub_report, monkeypatch):
    monkeypatch.setattr("evoslide.commands.evaluate.write_external_report", lambda *arguments: None)
    cohort = create_unbalanced_cohort((570, 30), 8, 1.2)
    cohort.sheet = cohort.sheet.drop(columns="hospital")
    study = fit(*cohort.write(tmp_path), tmp_path / "study", method="lda")
    external = create_unbalanced_cohort((570, 30), 8, 1.2, seed=1)
    external.sheet[["slide_id", "patient_id"]] = "new" + external.sheet[["slide_id", "patient_id"]]
    validation = evaluate(tmp_path / "study", *external.write(tmp_path, "external"), tmp_path / "validation")

    methods = study.metrics["schemes"]["patient"]["overall"]
    for name, scores in (("study", methods["evoslide"]), ("validation", validation.metrics["organs"]["all"])):
        table = pd.read_csv(tmp_path / name / "predictions.csv")
        assert (table["predicted"] == "c1").sum() > 1.5 * (table["p_c1"] > 0.5).sum()
        assert table["p_c1"].mean() == pytest.approx(0.05, abs=0.015)
        assert scores["macro_f1"] == pytest.approx(f1_score(table["label"], table["predicted"], average="macro"))
        assert scores["accuracy"] == pytest.approx((table["label"] == table["predicted"]).mean())
    predicted = table.set_index("slide_id").loc[external.sheet["slide_id"], "predicted"]
    assert predicted.tolist() == study.model.predict(external.vectors).tolist()
    assert max(scores["calibration_error"] for scores in methods.values()) < 0.04


def test_calibration_matches_the_training_prevalence_not_that_of_the_holdout(rng):
    labels, prevalences = np.repeat([0, 1, 2], 300), np.array([0.8, 0.15, 0.05])
    logits = 1.5 * (1.5 * np.eye(3)[labels] + rng.normal(size=(900, 3)))  # calibrated for equal prevalences
    calibration = fit_calibration(labels, 3 * logits, np.arange(900), prevalences)
    assert calibration.temperature == pytest.approx(3, rel=0.15)
    probabilities = softmax(calibration.apply(3 * logits), axis=1)
    assert np.average(probabilities, axis=0, weights=prevalences[labels]) == pytest.approx(prevalences, abs=1e-4)


def test_classes_without_held_out_or_training_cases(rng):
    labels = rng.integers(2, size=200)
    logits = np.column_stack([np.eye(3)[labels] + rng.normal(size=(200, 3)), np.full(200, ABSENT_LOGIT)])
    calibration = fit_calibration(labels, logits, np.arange(200), np.array([0.49, 0.49, 0.02, 0]))
    means = softmax(calibration.apply(logits), axis=1).mean(axis=0)
    assert means[2] == pytest.approx(0.02, abs=0.003)
    assert means[3] == 0


def test_overconfidence_between_two_classes_only_is_calibrated(rng):
    labels, task = rng.integers(3, size=6000), Classification("label", ("a", "b", "c", "absent"))
    means = np.array([[0.3, 0], [-0.3, 0], [0, 2]])
    true_logits = (means[labels] + rng.normal(size=(6000, 2))) @ means.T - (means**2).sum(axis=1) / 2
    logits = true_logits + np.outer(true_logits @ [1, -1, 0], [1.5, -1.5, 0])
    logits = np.column_stack([logits, np.full(6000, ABSENT_LOGIT)])
    calibration = task.fit_calibration(labels[:3000], logits[:3000], np.arange(3000), labels, None)

    probabilities = task.compute_predictions(calibration.apply(logits))

    assert np.abs(probabilities[3000:, :3] - softmax(true_logits[3000:], axis=1)).mean() < 0.015
    decisions = task.compute_decisions(task.compute_decision_scores(probabilities, calibration))
    np.testing.assert_array_equal(decisions, logits.argmax(axis=1))


def test_three_class_calibration_is_stored_and_keeps_evidence_exact(tmp_path):
    cases = load_labelled_cases(*create_unbalanced_cohort((60, 30, 10)).write(tmp_path))
    original = train_predictor(cases)
    predictor = Predictor.from_stored(original.to_json(), original.to_arrays())
    assert predictor.calibration.matrix is not None
    expected = np.log(original.predict(cases.features)) @ [-0.5, -0.5, 1]
    evidence = predictor.compute_evidence(
        TileCodes(predictor.code.transform(cases.features.means)), np.ones(len(cases)), 2
    )
    assert evidence == pytest.approx(expected, abs=1e-5)


def test_offsets_break_no_tie(rng):
    for offsets in rng.normal(size=(50, 2)):
        calibration = Calibration(1.7, offsets)
        probabilities = BINARY_TASK.compute_predictions(calibration.apply(np.full((1, 2), 0.3)))
        assert BINARY_TASK.compute_decisions(BINARY_TASK.compute_decision_scores(probabilities, calibration)) == [0]


@pytest.mark.parametrize("class_count", [2, 12])
def test_calibration_error_shows_a_tripled_rare_class(rng, class_count):
    task = Classification("label", tuple(map(str, range(class_count))))
    prevalences = np.append(np.full(class_count - 1, 0.95 / (class_count - 1)), 0.05)
    labels = rng.choice(class_count, 5000, p=prevalences)
    tripled = np.append(prevalences[:-1] * 0.85 / 0.95, 0.15)
    for probabilities, expected in ((prevalences, 0), (tripled, 0.1)):
        predictions = Predictions.from_values(np.tile(probabilities, (5000, 1)))
        assert task.compute_metrics(labels, predictions)["calibration_error"] == pytest.approx(expected, abs=0.015)
    curve = pd.DataFrame(task.tabulate_figures(labels, predictions)["calibration"]).iloc[-1]
    assert (curve["confidence"], curve["share_right"]) == pytest.approx((0.15, 0.05), abs=0.01)


@pytest.mark.parametrize("scale", [0.5, 1, 3, -1])
def test_calibration_slope_matches_logistic_regression(rng, scale):
    log_odds = rng.normal(-2, 1.5, 2000)
    labels, rare = (rng.random(2000) < expit(log_odds)).astype(int), expit(scale * log_odds + 1)
    expected = LogisticRegression(alpha=0, tol=1e-8).fit(logit(rare)[:, None], labels).coef_.item()
    metrics = BINARY_TASK.compute_metrics(labels, Predictions.from_values(np.column_stack([1 - rare, rare])))
    assert metrics["calibration_slope"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("rare", [[0.2, 0.2, 0.2, 0.2], [0.1, 0.2, 0.3, 0.4]], ids=["constant", "separated"])
def test_undefined_calibration_slope_is_nan(rare):
    predictions = Predictions.from_values(np.column_stack([np.subtract(1, rare), rare]))
    assert np.isnan(BINARY_TASK.compute_metrics(np.array([0, 0, 1, 1]), predictions)["calibration_slope"])
