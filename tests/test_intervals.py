"""Confidence intervals on small and unbalanced samples."""

from importlib import import_module

import numpy as np
import pytest
from scipy.stats import binomtest

from evoslide.evaluation import scores
from evoslide.evaluation.dice import score_dice
from evoslide.evaluation.scores import PredictionSet, bootstrap_primary_metric, compute_paired_intervals
from evoslide.tasks.classification import Classification
from evoslide.tasks.predictions import Predictions

TASK = Classification("label", ("a", "b"))


@pytest.fixture
def coverage(monkeypatch, pytestconfig):
    """Return the coverage benchmark's module, which is outside the installed package."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    return import_module("benchmarks.coverage")


def compute_perfect_intervals(labels, rng):
    """Return the intervals of a method that predicts all `labels`, as compared with itself."""
    predictions = dict.fromkeys(["model", "copy"], Predictions.from_values(np.eye(2)[labels]))
    resampled = bootstrap_primary_metric(TASK, [PredictionSet(labels, np.arange(len(labels)), predictions)], rng)
    return compute_paired_intervals("macro_f1", resampled, "model")["copy"]


@pytest.mark.parametrize("slide_count", [10, 100, 1000])
def test_perfect_score_gets_about_the_exact_binomial_interval(rng, slide_count):
    interval = compute_perfect_intervals(np.arange(slide_count) % 2, rng)
    expected_margin = 1 - binomtest(slide_count, slide_count).proportion_ci().low
    assert 1 - interval["macro_f1_low"] == pytest.approx(expected_margin, rel=0.2)
    assert interval["macro_f1_high"] == 1
    assert (-interval["gain_low"], interval["gain_high"]) == pytest.approx((expected_margin,) * 2, rel=0.2)


def test_rare_class_limits_the_interval_of_a_large_cohort(rng):
    assert compute_perfect_intervals(np.repeat([0, 1], [997, 3]), rng)["macro_f1_low"] < 0.85


def test_cohort_of_one_class_has_an_interval(rng):
    assert 0.6 < compute_perfect_intervals(np.zeros(10, int), rng)["macro_f1_low"] < 0.9


@pytest.mark.parametrize("by_slide", [False, True])
def test_perfect_dice_interval_counts_patients_not_tiles(rng, by_slide):
    slide_indices, is_tumour = np.repeat(np.arange(30), 100), np.arange(3000) % 4 == 0
    result = score_dice(is_tumour, is_tumour, slide_indices // 3, slide_indices if by_slide else None, rng)
    assert result == pytest.approx((1, 0.69, 1), abs=0.04)


@pytest.mark.parametrize(
    ("patient_count", "classes", "accuracy", "max_slide_count"),
    [
        (20, "balanced", "high", 1),
        (20, "5 % class", "moderate", 5),
        (20, "8 classes", "moderate", 5),
        (100, "5 % class", "high", 5),
        (100, "3 classes", "moderate", 1),
        (1000, "5 % class", "moderate", 5),
    ],
)
def test_intervals_cover_the_true_values(rng, monkeypatch, coverage, patient_count, classes, accuracy, max_slide_count):
    monkeypatch.setattr(scores, "RESAMPLE_COUNT", 400)
    scenario = coverage.Scenario(coverage.PREVALENCES[classes], coverage.SEPARATIONS[accuracy], max_slide_count)
    score_coverage, gain_coverage, mean_width = coverage.measure_coverage(scenario, patient_count, 150, rng)
    assert min(score_coverage, gain_coverage) >= coverage.MIN_COVERAGE
    assert mean_width < 4 / np.sqrt(patient_count)


def test_dice_interval_covers_the_true_value_when_failures_are_rare(rng, coverage):
    assert coverage.measure_dice_coverage(20, 0.03, 150, rng) >= coverage.MIN_COVERAGE
