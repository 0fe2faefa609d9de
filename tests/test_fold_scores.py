"""AUROC within folds, patient scores, and the report's description of the final model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from synthetic_inputs import SMALL_BUDGETS, create_unbalanced_cohort, load_labelled_cases

from evoslide import fit
from evoslide.evaluation.schemes import create_grouped_schemes
from evoslide.evaluation.scores import PredictionSet, compute_scores
from evoslide.evaluation.study import run_study
from evoslide.evaluation.tables import tabulate_comparison
from evoslide.report.methods_text import describe_methods
from evoslide.report.tables import create_method_table
from evoslide.report.verdict import summarize_study
from evoslide.tasks.classification import Classification
from evoslide.tasks.predictions import Predictions
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.options import TrainingOptions

TASK = Classification("label", ("a", "b"))


def create_predictions(probabilities, folds):
    values = np.column_stack([np.subtract(1, probabilities), probabilities])
    return Predictions(values, values, np.asarray(folds))


def test_auroc_is_the_weighted_mean_of_folds_and_the_area_of_the_figure(rng):
    folds = np.repeat([0, 1, 2, 3], [300, 60, 12, 30])
    labels = (rng.random(len(folds)) < np.array([0.1, 0.6, 0.5, 0])[folds]).astype(int)
    probabilities = (0.1 * labels + 0.4 * rng.random(len(folds)) + np.array([0.4, 0, 0.2, 0.5])[folds]).round(1)
    masks = [folds == fold for fold in range(3)]
    areas = [roc_auc_score(labels[mask], probabilities[mask]) for mask in masks]
    expected = np.average(areas, weights=[labels[mask].var() * mask.sum() for mask in masks])
    predictions = create_predictions(probabilities, folds)

    assert roc_auc_score(labels, probabilities) < 0.5 < expected
    assert TASK.compute_metrics(labels, predictions)["auc"] == pytest.approx(expected)
    for name, curve in pd.DataFrame(TASK.tabulate_figures(labels, predictions)["roc"]).groupby("class"):
        assert TASK.compute_details(labels, predictions)["classes"][name]["auc"] == pytest.approx(expected)
        assert np.trapezoid(curve["true_positive"], curve["false_positive"]) == pytest.approx(expected)


def test_folds_of_one_class_have_no_auroc():
    labels, predictions = np.array([0, 0, 1]), create_predictions([0.2, 0.3, 0.1], [0, 0, 1])
    assert np.isnan(TASK.compute_metrics(labels, predictions)["auc"])
    assert "roc" not in TASK.tabulate_figures(labels, predictions)


def test_constant_baselines_get_an_auroc_of_one_half(tmp_path, stub_report):
    study = fit(*create_unbalanced_cohort((41, 13, 7)).write(tmp_path), tmp_path / "study", method="lda")
    for scheme, method in (("patient", "majority"), ("hospital", "majority"), ("hospital", "hospital")):
        scores = study.metrics["schemes"][scheme]["overall"][method]
        assert (scores["auc"], scores["patient_auc"]) == pytest.approx((0.5, 0.5), abs=1e-12)


def test_patient_prediction_does_not_use_the_label():
    """Grouping the first patient's slides by label would make every patient correct."""
    labels, patients = np.array([0, 1, 1, 0, 1]), np.array([0, 0, 0, 1, 2])
    predictions = create_predictions([0.1, 0.9, 0.8, 0.2, 0.7], np.zeros(5, int))
    scores = compute_scores(TASK, [PredictionSet(labels, patients, {"model": predictions})], "model")
    assert (scores["accuracy"], scores["patient_accuracy"]) == (1, 0.75)


def test_patient_decisions_follow_the_decision_rule():
    folds = np.zeros(3, int)
    decision_scores = create_predictions([0.4, 0.9, 0.2], folds).values
    predictions = replace(create_predictions([0.1, 0.6, 0.05], folds), decision_scores=decision_scores)
    prediction_set = PredictionSet(np.array([1, 1, 0]), np.array([0, 0, 1]), {"model": predictions})
    assert compute_scores(TASK, [prediction_set], "model")["patient_accuracy"] == 1


@pytest.fixture(scope="module")
def study_inputs(tmp_path_factory):
    """Return the arguments of `describe_methods` for a small study of the projection."""
    cases = load_labelled_cases(*create_unbalanced_cohort().write(tmp_path_factory.mktemp("cohort")))
    options = TrainingOptions(**SMALL_BUDGETS, method="project")
    config = TrainingConfig.from_options(options, cases.features.feature_count)
    schemes = {"all": create_grouped_schemes(cases, 0, "all")[:1]}
    return options, config, 0, {"all": cases}, run_study({"all": cases}, schemes, config, 0, ExecutionContext())


def test_verdict_and_table_give_the_final_code_size(study_inputs):
    *_, study = study_inputs
    [result] = study.results
    assert result.final_code_size == study.final_trainings["all"].predictor.code.size == 16
    assert "Each fold" not in summarize_study([result], tabulate_comparison([result]))[0]

    results = [replace(result, final_code_size=2)]
    comparison = tabulate_comparison(results)
    verdict = summarize_study(results, comparison)[0]
    assert verdict.startswith("The 2-dimensional slide code")
    assert verdict.endswith("Each fold chose its own code, of dimension 16.")
    assert create_method_table(comparison, "patient").rows[0][1] == "2"
    assert comparison.loc[0, ["code_size", "fold_code_size"]].tolist() == [2, 16]


@pytest.mark.parametrize("evolved", [False, True])
def test_methods_say_evolved_only_if_the_final_model_is(study_inputs, evolved):
    *arguments, study = study_inputs
    training = study.final_trainings["all"]
    code_fit = replace(training.code_fit, projection=replace(training.code_fit.projection, evolved=evolved))
    study = replace(study, final_trainings={"all": replace(training, code_fit=code_fit)})
    assert ("the evolved projection" in " ".join(describe_methods(*arguments, study))) == evolved


def test_unknown_sites_are_no_site(tmp_path, stub_report):
    """The site is blank exactly for the rare class, so a site of blanks would predict the label."""
    cohort = create_unbalanced_cohort((60, 30, 10))
    cohort.sheet.loc[cohort.sheet["label"] == "c2", "hospital"] = ""
    inputs = cohort.write(tmp_path)
    entry = fit(*inputs, tmp_path / "study", method="lda").metrics["schemes"]["patient"]["organs"]["all"]
    known_sites = cohort.sheet["hospital"][cohort.sheet["hospital"] != ""]
    assert entry["largest_hospital_share"] == pytest.approx(known_sites.value_counts(normalize=True).max())

    cases = load_labelled_cases(*inputs)
    baselines = cases.task.predict_baselines(cases.targets, 1, cases.sites, np.array([-1]))
    assert baselines["hospital"] == pytest.approx(baselines["majority"])
