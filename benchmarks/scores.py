"""Held-out scores on TCGA, against the project's targets."""

import time

import numpy as np
import pandas as pd

from benchmarks.measurement import benchmark_command, print_result
from evoslide import fit
from evoslide.heads.head import HEADS
from evoslide.inference.out_of_distribution import OutOfDistributionDetector
from evoslide.io.vector_table import read_npz

FOLD_COLUMNS = ("patient_fold", "hospital_fold")
CALIBRATION_SLOPE_TARGET = (0.8, 1.25)


def _get_tcga_paths(data_directory):
    """Return the paths of the six-organ cohort's slide vectors and sheet."""
    return data_directory / "tcga/means.npz", data_directory / "tcga/cohort.csv"


def _fit_tcga(data_directory, work_directory, min_macro_f1s=(None, None), **options):
    """Fit with `options` on each of `FOLD_COLUMNS`, and print the macro-F1 in percent against `min_macro_f1s`.

    Returns, for each column, the organs' entries in metrics.json, by organ.
    """
    inputs, organ_metrics_by_column = _get_tcga_paths(data_directory), []
    for column, min_macro_f1 in zip(FOLD_COLUMNS, min_macro_f1s, strict=True):
        study = fit(*inputs, work_directory / column, folds=column, overwrite=True, **options)
        scheme = study.metrics["schemes"]["given"]
        scores = scheme["overall"]["evoslide"]
        label = f"{column}, {scores['code_size']:.1f} dimensions: macro-F1"
        print_result(label, 100 * scores["macro_f1"], at_least=min_macro_f1)
        organ_metrics_by_column.append(scheme["organs"])
    return organ_metrics_by_column


def _get_retrieval_scores(organ_metrics, space, metric):
    """Return each organ's retrieval `metric` in `space`, which is "code" or "full"."""
    return np.array([entry["search"][space][metric] for entry in organ_metrics.values()])


def _show_calibration(column, organ_metrics, min_slope=None, max_slope=None):
    """Print each organ's calibration slope. An organ whose classes are separated has none."""
    scores = {organ: entry["methods"]["evoslide"] for organ, entry in organ_metrics.items()}
    slopes = {organ: entry["calibration_slope"] for organ, entry in scores.items() if entry["calibration_slope"]}
    slopes["mean of organs"] = np.mean(list(slopes.values()))
    for organ, slope in slopes.items():
        target = {"at_least": min_slope} if slope < 1 else {"at_most": max_slope}
        print_result(f"{column}, {organ}: calibration slope", slope, **target)
    print_result(f"{column}: highest calibration error", max(entry["calibration_error"] for entry in scores.values()))


def bench_default(data_directory, work_directory):
    """Score the default `fit`, its calibration, and its code's retrieval relative to that of the full vector."""
    organ_metrics, site_organ_metrics = _fit_tcga(data_directory, work_directory, (92.5, 88.0))
    _show_calibration("patient_fold", organ_metrics, *CALIBRATION_SLOPE_TARGET)
    _show_calibration("hospital_fold", site_organ_metrics)
    for metric, min_ratio in (("same_patient_recall_10", 0.9), ("precision_10", 1)):
        code_scores = _get_retrieval_scores(organ_metrics, "code", metric)
        full_scores = _get_retrieval_scores(organ_metrics, "full", metric)
        print_result(f"mean {metric}, code / full vector", code_scores.mean() / full_scores.mean(), at_least=min_ratio)
        print_result("  in the worst organ", (code_scores / full_scores).min(), at_least=min_ratio)


def bench_project(data_directory, work_directory):
    """Score the projection, with and without evolution."""
    for organ_metrics in _fit_tcga(data_directory, work_directory, (92.0, 87.0), method="project"):
        kept_fraction = np.mean([entry["evolution_kept"] for entry in organ_metrics.values()])
        print_result("  fraction of folds that kept the evolved matrix", kept_fraction)
    no_evolution = {"generations": 1, "mutation": 0.0, "population": 2}
    ablations = {
        "initialisation only": no_evolution,
        "one dimension": {"size": 1},
        "one dimension, initialisation only": {"size": 1} | no_evolution,
    }
    for title, options in ablations.items():
        print(f"  {title}")
        _fit_tcga(data_directory, work_directory, method="project", **options)


def bench_select(data_directory, work_directory):
    """Score feature selection, and how well its code predicts the site."""
    organ_metrics, _ = _fit_tcga(data_directory, work_directory, (89.9, 84.5), method="select")
    for space in ("code", "full"):
        site_accuracies = _get_retrieval_scores(organ_metrics, space, "hospital_accuracy")
        print_result(f"site predictability, {space} vector", site_accuracies.mean())


def bench_paper(data_directory, work_directory):
    """Score both methods under the paper preset. Selection gets a tenth of the paper's evaluations."""
    for options in ({"method": "select", "evaluations": 51_200}, {"method": "project"}):
        print(f"  {options}")
        _fit_tcga(data_directory, work_directory, preset="paper", **options)


def _compute_lung_auroc(data_directory, output_directory, **options):
    """Fit with `options` on the lung bags, and return the mean AUROC of the published folds."""
    inputs = data_directory / "tcga/lung_bags", data_directory / "tcga/lung_published_folds.csv"
    study = fit(*inputs, output_directory, folds="fold_*", allow_overlap=True, **options)
    return study.metrics["schemes"]["given"]["overall"]["evoslide"]["auc"]


def bench_lung(data_directory, work_directory):
    """Score each method on the lung bags."""
    for method, min_auroc in (("auto", 0.952), ("select", None), ("project", None)):
        auroc = _compute_lung_auroc(data_directory, work_directory / method, method=method)
        print_result(f"AUROC, {method}", auroc, at_least=min_auroc)


def bench_heads(data_directory, work_directory):
    """Score each head on the lung bags, which have no tile coordinates."""
    aurocs = []
    for name, spec in HEADS.items():
        if spec.needs_coords:
            continue
        start_time = time.perf_counter()
        aurocs.append(_compute_lung_auroc(data_directory, work_directory / name, method="project", head=name))
        print_result(
            f"AUROC, {name} ({time.perf_counter() - start_time:.0f} s for 11 trainings and the report)", aurocs[-1]
        )
    print_result("best AUROC", max(aurocs), at_least=0.928)


def bench_unfamiliar(data_directory, work_directory):
    """Measure the out-of-distribution rate of each organ's held-out slides, and of the other organs' slides."""
    vectors_path, sheet_path = _get_tcga_paths(data_directory)
    sheet = pd.read_csv(sheet_path)
    slide_ids, vectors = read_npz(vectors_path)
    vectors = vectors[pd.Index(slide_ids).get_indexer(sheet["slide_id"])]
    test_mask = sheet["patient_fold"] == sheet["patient_fold"].min()
    for organ in sheet["organ"].unique():
        organ_mask = sheet["organ"] == organ
        train_mask = organ_mask & ~test_mask
        patient_indices, _ = pd.factorize(sheet["patient_id"][train_mask])
        detector = OutOfDistributionDetector.fit(vectors[train_mask], patient_indices)
        false_alarm_rate = detector.detect(vectors[organ_mask & test_mask]).mean()
        print_result(f"{organ}: out-of-distribution rate of held-out slides", false_alarm_rate, at_most=0.1)
        print_result("  of other organs' slides", detector.detect(vectors[~organ_mask]).mean(), at_least=0.5)


def bench_time(data_directory, work_directory):
    """Time the default `fit` of the whole cohort as a process."""
    benchmark_command("default fit of six organs", "fit", *_get_tcga_paths(data_directory), "-o", work_directory)
