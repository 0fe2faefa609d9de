"""The choice among candidate codes on inner held-out patients, and temperature scaling."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import log_loss
from synthetic_inputs import SMALL_BUDGETS, create_unbalanced_cohort, load_labelled_cases

from evoslide.tasks.calibration import fit_temperature
from evoslide.tasks.classification import Classification
from evoslide.tasks.predictions import ABSENT_LOGIT, Calibration
from evoslide.training.config import TrainingConfig
from evoslide.training.model_selection import Candidate, compare_candidates
from evoslide.training.options import TrainingOptions
from evoslide.training.train import train

TASK = Classification("label", ("a", "b", "c"))
CLASS_PRIORS = (0.6, 0.3, 0.1)
PROJECTION, SELECTION, LDA = Candidate("project"), Candidate("select"), Candidate("lda")


def draw_labels(rng, count):
    return rng.choice(len(CLASS_PRIORS), count, p=CLASS_PRIORS)


def draw_calibrated_logits(rng, labels, separation):
    """Return the exact log-posteriors (cases, classes) of unit Gaussians whose means are `separation` on each axis."""
    observations = rng.normal(size=(len(labels), 3)) + separation * np.eye(3)[labels]
    return separation * observations + np.log(CLASS_PRIORS)


def choose_among(labels, outputs, groups=None):
    groups = np.arange(len(labels)) if groups is None else groups
    return compare_candidates(SimpleNamespace(task=TASK, targets=labels, strata=labels, groups=groups), outputs)


def train_predictor(cohort, directory, **options):
    cases = load_labelled_cases(*cohort.write(directory))
    config = TrainingConfig.from_options(TrainingOptions(**SMALL_BUDGETS, **options), cases.features.feature_count)
    return train(cases, config, seed=0).predictor


@pytest.mark.parametrize("scale", [1, 0.5, 10])
def test_projection_is_kept_on_a_tie_at_any_logit_scale(rng, scale):
    labels = draw_labels(rng, 600)
    logits = draw_calibrated_logits(rng, labels, 1.5)
    assert choose_among(labels, {PROJECTION: scale * logits, SELECTION: logits}) == PROJECTION


def test_projection_is_rarely_replaced_by_an_equally_good_candidate(rng):
    """Choosing the lowest loss would replace it in two trials of three."""
    choices = []
    for _ in range(100):
        labels = draw_labels(rng, 120)
        outputs = {candidate: draw_calibrated_logits(rng, labels, 1.5) for candidate in (PROJECTION, SELECTION, LDA)}
        choices.append(choose_among(labels, outputs))
    assert choices.count(PROJECTION) >= 88


def test_best_clear_winner_is_chosen(rng):
    labels = draw_labels(rng, 2000)
    outputs = {
        PROJECTION: draw_calibrated_logits(rng, labels, 0.7),
        SELECTION: draw_calibrated_logits(rng, labels, 1.3),
        LDA: 4 * draw_calibrated_logits(rng, labels, 2.0),
    }
    assert choose_among(labels, outputs) == LDA


def test_significant_but_negligible_gain_keeps_the_projection(rng):
    labels = draw_labels(rng, 2000)
    logits = draw_calibrated_logits(rng, labels, 1.5)
    slightly_better = logits + 0.01 * np.eye(3)[labels]
    assert choose_among(labels, {PROJECTION: logits, SELECTION: slightly_better}) == PROJECTION


def test_repeated_slides_of_a_patient_add_no_evidence(rng):
    labels = draw_labels(rng, 60)
    outputs = {
        PROJECTION: draw_calibrated_logits(rng, labels, 1.3),
        SELECTION: draw_calibrated_logits(rng, labels, 1.8),
    }
    patients = np.repeat(np.arange(60), 100)
    repeated_outputs = {candidate: logits[patients] for candidate, logits in outputs.items()}
    assert choose_among(labels[patients], repeated_outputs) == SELECTION  # as if every slide were another patient's
    assert choose_among(labels[patients], repeated_outputs, groups=patients) == PROJECTION


@pytest.mark.parametrize("signal", [0, 8], ids=["noise", "separable"])
def test_auto_trains_the_projection_when_no_method_is_better(tmp_path, signal):
    cohort = create_unbalanced_cohort((50, 22), signal=signal)
    assert train_predictor(cohort, tmp_path).method == "project"


def test_auto_selects_features_when_the_signal_is_sparse(tmp_path):
    cohort = create_unbalanced_cohort((50, 22), feature_count=400, signal=3)
    predictor = train_predictor(cohort, tmp_path)
    assert predictor.method in ("select", "fscore")
    assert {0, 1} & set(predictor.code.support.tolist())


def test_trained_calibration_lowers_the_log_loss_on_new_patients(tmp_path):
    """A projection of 60 features overfits 72 patients, so its uncalibrated head is overconfident."""
    parameters = {"feature_count": 60, "signal": 1}
    predictor = train_predictor(create_unbalanced_cohort((50, 22), **parameters), tmp_path, method="project")
    new_cohort = create_unbalanced_cohort((250, 110), seed=1, **parameters)
    new_cases = load_labelled_cases(*new_cohort.write(tmp_path / "new"))
    logits = replace(predictor, calibration=Calibration()).compute_outputs(new_cases.features)
    calibrated_loss = log_loss(new_cases.targets, predictor.predict(new_cases.features))
    uncalibrated_loss = log_loss(new_cases.targets, softmax(logits, axis=1))
    assert calibrated_loss < 0.8 * uncalibrated_loss


@given(temperature=st.floats(0.3, 30), seed=st.integers(0, 1000))
def test_planted_temperature_is_recovered(temperature, seed):
    rng = np.random.default_rng(seed)
    labels = draw_labels(rng, 4000)
    logits = temperature * draw_calibrated_logits(rng, labels, 1.5)
    assert fit_temperature(labels, logits) == pytest.approx(temperature, rel=0.1)


@pytest.mark.parametrize("case_count", [4, 20, 200])
def test_perfect_predictions_get_the_smoothed_confidence(rng, case_count):
    """The optimum is known: the true class gets 1 - 2/3 of the smoothing, which is 1 / (cases + 2)."""
    labels = draw_labels(rng, case_count)
    logits = 5.0 * np.eye(3)[labels]
    confidence = softmax(logits / fit_temperature(labels, logits), axis=1).max()
    assert 1 - confidence == pytest.approx(2 / 3 / (case_count + 2), rel=0.02)


def test_temperature_ignores_classes_that_are_absent_from_training(rng):
    labels = draw_labels(rng, 200)
    logits = 3 * draw_calibrated_logits(rng, labels, 1.5)
    padded_logits = np.column_stack([logits, np.full(len(labels), ABSENT_LOGIT)])
    all_labels = np.concatenate([labels, np.full(50, 3)])
    all_logits = np.concatenate([padded_logits, padded_logits[:50]])
    assert fit_temperature(all_labels, all_logits) == pytest.approx(fit_temperature(labels, logits))
    assert fit_temperature(all_labels[200:], all_logits[200:]) == 1
