"""Learned pooling: focal lesions, diffuse signals, the search's ablation, and speed beside attention MIL."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks import pooling_cohorts as cohorts
from benchmarks.measurement import EVOSLIDE_COMMAND, measure_process, print_result
from evoslide import fit
from evoslide.io.bag_file import BagFile
from evoslide.pooling import focal
from evoslide.pooling.focal_search import FocalSearchConfig

TARGET_COHORTS = [("LIHC", "COAD,READ"), ("LUAD,LUSC", "GBM,LGG")]
OTHER_COHORTS = [("PRAD", "LUAD"), ("THCA", "LUSC"), ("GBM,LGG", "LUAD"), ("COAD,READ", "LIHC"), ("STAD,ESCA", "PAAD")]
# Few slides, few positives, similar tissue, and rare tissue that is no lesion.
HARD_COHORTS = [
    ("LIHC", "COAD,READ", {"slide_count": 80}),
    ("STAD,ESCA", "PAAD", {}),
    ("PRAD", "LUAD", {"slide_count": 120, "distractors": "GBM,THCA,LIHC"}),
    ("GBM,LGG", "LUAD", {"positive_stride": 6, "distractors": "THCA,PRAD"}),
    ("THCA", "LUSC", {"distractors": "GBM,ACC,LIHC"}),
    ("LUAD,LUSC", "STAD", {}),
]
MIL_SCRIPT = Path(__file__).with_name("mil_run.py")


def _get_scores(study):
    """Return the overall scores of each method, under the given folds or else the patient folds."""
    schemes = study.metrics["schemes"]
    return (schemes.get("given") or schemes["patient"])["overall"]


def _score_focal_cohort(title, directory, slides, min_auroc=None, min_top_tile_rate=None):
    """Print the cross-validated AUROC, and the top tile's hit rate under a model of the other half of the slides."""
    bag_directory, sheet_path, masks = cohorts.write_cohort(directory, slides)
    scores = _get_scores(fit(bag_directory, sheet_path, directory / "study"))
    label = f"{title}: AUROC (mean pooling {scores['mean_pooling']['auc']:.3f})"
    print_result(label, scores["evoslide"]["auc"], at_least=min_auroc)
    sheet = pd.read_csv(sheet_path)
    sheet[: len(sheet) // 2].to_csv(directory / "half.csv", index=False)
    model = fit(bag_directory, directory / "half.csv", directory / "half").model
    hits = [
        masks[slide_id][model.predict_bag(bag_directory / f"{slide_id}.h5").tile_evidence.argmax()]
        for slide_id in sheet["slide_id"][len(sheet) // 2 :]
        if masks[slide_id].any()
    ]
    print_result("  top tile is the lesion, in held-out positives", np.mean(hits), at_least=min_top_tile_rate)


def bench_focal(data_directory, work_directory):
    """Find one region of another cancer among a slide's 40 or more."""
    for hosts, lesions in TARGET_COHORTS + OTHER_COHORTS:
        slides = cohorts.generate_focal_slides(data_directory, hosts, lesions)
        targets = (0.98, 0.9) if (hosts, lesions) in TARGET_COHORTS else ()
        _score_focal_cohort(f"{lesions} in {hosts}", work_directory / hosts, slides, *targets)


def bench_large_bags(data_directory, work_directory):
    """Find a lesion of 0.2 % in bags of 5,000 tiles, and in bags of very different sizes."""
    for name, tile_counts in {"5,000 tiles": (5000, 5000), "20 to 5,000 tiles": (20, 5000)}.items():
        slides = cohorts.generate_focal_slides(
            data_directory, *TARGET_COHORTS[0], tile_counts=tile_counts, lesion_fraction=0.002
        )
        _score_focal_cohort(name, work_directory / name, slides)


def bench_pasted(data_directory, work_directory):
    """Find a focus of 2.5 % of the tissue in 60 pasted slides, from pixels."""
    slide_directory, sheet_path, centres = cohorts.write_pasted_slides(data_directory, work_directory, 60)
    study = fit(slide_directory, sheet_path, work_directory / "study")
    scores = _get_scores(study)
    print_result(f"AUROC (mean pooling {scores['mean_pooling']['auc']:.3f})", scores["evoslide"]["auc"])
    bag_directory, half_path = study.output_directory / "features", work_directory / "half.csv"
    pd.read_csv(sheet_path)[:40].to_csv(half_path, index=False)
    model, hits = fit(bag_directory, half_path, work_directory / "half").model, []
    for slide_id, centre in list(centres.items())[20:]:
        with BagFile(bag_directory / f"{slide_id}.h5").open() as bag:
            layout = bag.get_tile_layout()
        corner = layout.coords[model.predict_bag(bag.path).tile_evidence.argmax()]
        hits.append(np.linalg.norm(centre - np.clip(centre, corner, corner + layout.side)) < cohorts.FOCUS_RADIUS)
    print_result("  top tile touches the focus, in held-out positives", np.mean(hits))


def bench_diffuse(data_directory, work_directory):
    """Score the six organs and the published lung splits from bags."""
    tcga_directory = data_directory / "tcga"
    bag_directory = cohorts.write_bags(work_directory / "bags", cohorts.load_regions(data_directory).items())
    for column, min_macro_f1 in (("patient_fold", 92.6), ("hospital_fold", 87.8)):
        scores = _get_scores(fit(bag_directory, tcga_directory / "cohort.csv", work_directory / column, folds=column))
        label = f"{column}: macro-F1 (mean pooling {100 * scores['mean_pooling']['macro_f1']:.2f})"
        print_result(label, 100 * scores["evoslide"]["macro_f1"], at_least=min_macro_f1)
    inputs = tcga_directory / "lung_bags", tcga_directory / "lung_published_folds.csv"
    scores = _get_scores(fit(*inputs, work_directory / "lung", folds="fold_*", allow_overlap=True))
    label = f"lung, published splits: AUROC (mean pooling {scores['mean_pooling']['auc']:.4f})"
    print_result(label, scores["evoslide"]["auc"], at_least=0.95)


def bench_biomarkers(data_directory, work_directory):
    """Compare the default with mean pooling on the eight biomarkers."""
    bag_directory = cohorts.write_bags(work_directory / "bags", cohorts.load_regions(data_directory).items())
    differences = []
    for path in sorted((data_directory / "tcga").glob("biomarkers_*.csv")):
        for column in pd.read_csv(path).filter(like="_fold"):
            target, output_directory = column.removesuffix("_fold"), work_directory / f"{path.stem}_{column}"
            scores = _get_scores(fit(bag_directory, path, output_directory, label=target, folds=column))
            aurocs = [scores[method]["patient_auc"] for method in ("evoslide", "mean_pooling")]
            print_result(f"{path.stem} {target}: AUROC (mean pooling {aurocs[1]:.3f})", aurocs[0])
            differences.append(aurocs[0] - aurocs[1])
    print_result("mean difference from mean pooling", np.mean(differences), at_least=-0.005)


def bench_search(data_directory, work_directory):
    """Score focal pooling on hard cohorts, with and without the evolutionary search and the gradient descent."""

    def start_at_zero(packed, *arguments):
        return np.zeros((1, packed.tiles.shape[1]), np.float32)

    pooling = focal.FocalPooling
    variants = {
        "descent from zero": [(focal, "search_starts", start_at_zero)],
        "descent from class differences": [(pooling, "search_config", FocalSearchConfig(0, 0))],
        "the starts, without descent": [
            (focal, "_minimize_loss", lambda compute_loss, start: (start, compute_loss(start)[0]))
        ],
        "evolution, then descent": [],
    }
    inputs = []
    for index, (hosts, lesions, options) in enumerate(HARD_COHORTS):
        slides = cohorts.generate_focal_slides(data_directory, hosts, lesions, **options)
        inputs.append(cohorts.write_cohort(work_directory / str(index), slides)[:2])
    for title, patches in variants.items():
        with ExitStack() as stack:
            for arguments in patches:
                stack.enter_context(patch.object(*arguments))
            studies = (fit(*paths, work_directory / "study", pooling="focal", overwrite=True) for paths in inputs)
            aurocs = [_get_scores(study)["evoslide"]["auc"] for study in studies]
        print_result(f"{title}: mean AUROC", np.mean(aurocs))
        print("    " + " ".join(f"{auroc:.3f}" for auroc in aurocs))


def _time_fit(directory, *shape, max_megabytes=None):
    """Time the default `fit` of a random cohort of `shape`. Return its inputs, seconds and AUROC."""
    inputs = cohorts.write_cohort(directory, cohorts.generate_random_slides(*shape))[:2]
    seconds, megabytes, _ = measure_process(*EVOSLIDE_COMMAND, "fit", *inputs, "-o", directory / "study")
    predictions = pd.read_csv(directory / "study/predictions.csv").groupby("fold")
    auroc = np.mean([roc_auc_score(rows["label"] == "positive", rows["p_positive"]) for _, rows in predictions])
    print_result("fit of {:,} bags of {:,} tiles by {:,} features".format(*shape), seconds, unit="s")
    print_result("  AUROC", auroc)
    print_result("  peak memory", megabytes, at_most=max_megabytes, unit="MB")
    return inputs, seconds, auroc


def _compare_with_mil(directory, slide_count, min_ratio=None):
    inputs, seconds, auroc = _time_fit(directory, slide_count, 3000, 512, max_megabytes=2000)
    mil_seconds, _, output = measure_process(sys.executable, MIL_SCRIPT, *inputs)
    print_result("five folds of gated-attention MIL", mil_seconds, unit="s")
    print_result("  AUROC", np.mean(json.loads(output)), at_most=auroc)
    print_result("speed-up", mil_seconds / seconds, at_least=min_ratio, unit="x")


def bench_speed(data_directory, work_directory):
    """Time the whole default `fit` of 1,000 bags beside five folds of attention MIL that holds them in memory."""
    _compare_with_mil(work_directory, 1000, min_ratio=5)


def bench_sizes(data_directory, work_directory):
    """Time 100 bags beside attention MIL, and bags of 100,000 tiles."""
    _compare_with_mil(work_directory / "few", 100)
    _time_fit(work_directory / "long", 20, 100_000, 512, max_megabytes=2000)
