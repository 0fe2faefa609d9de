"""Learned pooling, from bags to predictions, evidence, search and the report."""

import json
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from synthetic_inputs import SMALL_BUDGETS, create_cohort, load_labelled_cases

from evoslide import EvoslideError, Model, compare, fit, query
from evoslide.inference.bag_prediction import predict_bag
from evoslide.io import bag_store
from evoslide.io.bag_file import BagFile
from evoslide.training.config import TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.train import train

FEATURE_COUNT = 24
LESION_FEATURES = {"positive": 3, "other": 9}  # each class's lesion raises one feature


@dataclass
class BagCohort:
    labels: np.ndarray
    bags: list
    lesion_rows: list

    def write(self, directory):
        (directory / "bags").mkdir(parents=True)
        slide_ids = [f"s{index:03d}" for index in range(len(self.bags))]
        for slide_id, tiles in zip(slide_ids, self.bags, strict=True):
            with h5py.File(directory / "bags" / f"{slide_id}.h5", "w") as file:
                file["features"] = tiles
                file["coords"] = 256 * np.column_stack(np.divmod(np.arange(len(tiles)), 8))
        sheet = pd.DataFrame({"slide_id": slide_ids, "patient_id": slide_ids, "label": self.labels})
        sheet.to_csv(directory / "sheet.csv", index=False)
        return directory / "bags", directory / "sheet.csv"


def create_bag_cohort(counts=(70, 30), shift=8.0, sizes=None, mean_shift=0.0, seed=0):
    """Return noisy bags with a slide effect and rare artefacts, and one lesion tile in each that is not negative.

    `sizes` maps a label to its range of tile counts, and `mean_shift` is a signal in every tile.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(["negative", *LESION_FEATURES][: len(counts)], counts))
    bags, lesion_rows = [], []
    for label in labels:
        tile_count = rng.integers(*(sizes or {}).get(label, (20, 80)))
        tiles = rng.normal(size=(tile_count, FEATURE_COUNT)) + 0.6 * rng.normal(size=FEATURE_COUNT)
        artefact_row, lesion_row = rng.permutation(tile_count)[:2]
        tiles[artefact_row, rng.integers(15, 20)] += 12 * rng.integers(2)
        if label != "negative":
            tiles[lesion_row, LESION_FEATURES[label]] += shift
            tiles[:, 0] += mean_shift
        bags.append(tiles.astype(np.float32))
        lesion_rows.append(lesion_row)
    return BagCohort(labels, bags, lesion_rows)


def train_predictor(cohort, directory, **options):
    options = TrainingOptions(**{"method": "lda"} | options)
    cases = load_labelled_cases(*cohort.write(directory / "train"))
    return train(cases, TrainingConfig.from_options(options, FEATURE_COUNT), seed=0).predictor


def compute_auroc(predictor, cohort, directory):
    cases = load_labelled_cases(*cohort.write(directory / "test"))
    return roc_auc_score(cases.labels == "positive", predictor.predict(cases.features)[:, -1])


@pytest.fixture(scope="module")
def focal_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("focal")
    return fit(*create_bag_cohort().write(directory), directory / "study", method="project")


def test_default_finds_a_focal_lesion_and_reports_the_choice(focal_study):
    [organ] = focal_study.metrics["schemes"]["patient"]["organs"].values()
    assert organ["chosen_poolings"] == ["focal"] * 5
    assert organ["methods"]["evoslide"]["auc"] > 0.98
    assert organ["methods"]["mean_pooling"]["auc"] < 0.7
    assert any("focal pooling in 5 of 5 folds" in sentence for sentence in focal_study.metrics["verdict"])
    assert "Training on all slides gave focal pooling" in focal_study.report.read_text()
    assert focal_study.model.get_pooling() == "focal"


def test_top_tile_is_the_lesion_and_evidence_is_exact(focal_study):
    model, cohort = focal_study.model, create_bag_cohort((5, 20), shift=10, seed=1)
    for label, tiles, lesion_row in zip(cohort.labels, cohort.bags, cohort.lesion_rows, strict=True):
        result = model.predict_bag(tiles)
        log_odds = np.log(result.probabilities["positive"] / result.probabilities["negative"])
        assert (result.predicted, result.explained) == (label, "positive")
        assert result.tile_weights @ result.tile_evidence == pytest.approx(log_odds, abs=1e-3)
        assert result.code == pytest.approx(result.tile_weights @ model.transform(tiles), abs=1e-4)
        assert len(result.code) == 16
        assert label == "negative" or result.tile_evidence.argmax() == lesion_row


def test_prediction_ignores_tile_order_repetition_and_non_finite_tiles(focal_study, rng):
    model, [tiles] = focal_study.model, create_bag_cohort((0, 1), shift=3, seed=2).bags
    expected, order = model.predict_bag(tiles), rng.permutation(len(tiles))
    shuffled = model.predict_bag(np.vstack([np.full(FEATURE_COUNT, np.nan), tiles[order]]))
    assert shuffled.tile_evidence == pytest.approx([0, *expected.tile_evidence[order]], abs=1e-4)
    for result in (shuffled, model.predict_bag(np.tile(tiles, (40, 1)))):
        assert result.probabilities == pytest.approx(expected.probabilities, abs=1e-4)


def test_predict_bag_equals_query_and_search_finds_the_same_finding(tmp_path, stub_report):
    study = fit(*create_bag_cohort((50, 25, 25)).write(tmp_path), tmp_path / "study", method="project")
    cohort = create_bag_cohort((4, 4, 4), shift=10, seed=1)
    bag_directory, _ = cohort.write(tmp_path / "new")
    for answer, label in zip(query(study.output_directory, bag_directory).answers, cohort.labels, strict=True):
        result = study.model.predict_bag(bag_directory / f"{answer.slide_id}.h5")
        assert result.probabilities == pytest.approx(answer.probabilities, abs=1e-4)
        assert answer.predicted == label
        assert [neighbour.label for neighbour in answer.neighbours[:3]] == [label] * 3


def test_slide_vectors_are_refused_with_the_remedy(focal_study, tmp_path):
    vector = np.zeros(FEATURE_COUNT, np.float32)
    np.save(tmp_path / "slide.npy", vector)
    for call in (focal_study.model.predict_proba, focal_study.model.predict, focal_study.model.predict_bag):
        with pytest.raises(EvoslideError, match=r"predict_bag.*--pooling mean"):
            call(vector)
    with pytest.raises(EvoslideError, match="--pooling mean"):
        query(focal_study.output_directory, tmp_path / "slide.npy")
    with pytest.raises(EvoslideError, match="--pooling focal needs tiles"):
        fit(*create_cohort().write(tmp_path), tmp_path / "study", pooling="focal")


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (np.zeros((5, 3)), {}, "width 3 against 24"),
        (np.zeros((0, FEATURE_COUNT)), {}, "no tiles"),
        (np.full((2, FEATURE_COUNT), np.nan), {}, "NaN"),
        ([[1, 2], [3]], {}, "array of numbers"),
        (Path("slide.svs"), {}, "use query"),
        (Path("absent.h5"), {}, "absent.h5"),
        (np.zeros((5, FEATURE_COUNT)), {"coords": np.zeros((4, 2))}, r"\(5, 2\)"),
        (np.zeros((5, FEATURE_COUNT)), {"explain": "tumour"}, "negative, positive"),
    ],
)
def test_predict_bag_names_the_cause_of_bad_input(focal_study, features, options, message):
    with pytest.raises(EvoslideError, match=message):
        focal_study.model.predict_bag(features, **options)


def test_predict_bag_takes_a_tensor_and_a_file_that_is_open(focal_study, tmp_path):
    cohort, model = create_bag_cohort((0, 1), shift=4, seed=1), focal_study.model
    path, expected = cohort.write(tmp_path)[0] / "s000.h5", model.predict_bag(cohort.bags[0]).probabilities
    assert model.predict_bag(torch.tensor(cohort.bags[0], requires_grad=True)).probabilities == expected
    with h5py.File(path):
        assert model.predict_bag(path).probabilities == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("fault", ["stray label", "corrupt tile", "opposite corrupt tile"])
def test_one_faulty_slide_does_not_hide_the_lesion(tmp_path, fault):
    cohort = create_bag_cohort((40, 40))
    if fault == "stray label":
        cohort.labels[0] = "other"
    else:
        cohort.bags[0][0] *= 1e4 if fault == "corrupt tile" else -1e4
    predictor = train_predictor(cohort, tmp_path, method="project")
    assert compute_auroc(predictor, create_bag_cohort(seed=1), tmp_path) > 0.95


def test_query_page_and_geojson_show_the_weights(focal_study, tmp_path):
    cohort = create_bag_cohort((0, 1), seed=3)
    bag_directory, _ = cohort.write(tmp_path)
    query(focal_study.output_directory, bag_directory, output=tmp_path / "pages")
    tiles = json.loads((tmp_path / "pages/s000.evidence.geojson").read_text())["features"]
    weights = np.array([tile["properties"]["measurements"]["Pooling weight"] for tile in tiles])
    assert weights.sum() == pytest.approx(1, abs=1e-3)
    corner = tiles[weights.argmax()]["geometry"]["coordinates"][0][0]
    assert corner == (256 * np.array(divmod(cohort.lesion_rows[0], 8))).tolist()
    assert "focal pooling" in (tmp_path / "pages/s000.html").read_text()


def test_shareable_model_keeps_its_pooling(tmp_path, stub_report):
    study = fit(*create_bag_cohort((140, 60)).write(tmp_path), tmp_path / "study", method="lda")
    study.model.to_shareable().save(tmp_path / "shared.evoslide")
    [tiles] = create_bag_cohort((0, 1), shift=4, seed=1).bags
    shared = Model.load(tmp_path / "shared.evoslide")
    assert shared.get_pooling() == "focal"
    assert shared.predict_bag(tiles).probabilities == pytest.approx(study.model.predict_bag(tiles).probabilities, 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "select", **SMALL_BUDGETS},
        {"method": "project", "head": "mil"},
        {"method": "project", "head": "gcnn"},
    ],
)
def test_selection_and_neural_heads_see_the_lesion(tmp_path, options):
    predictor = train_predictor(create_bag_cohort(), tmp_path, epochs=25, **options)
    cohort = create_bag_cohort(seed=1)
    assert compute_auroc(predictor, cohort, tmp_path) > 0.95
    hits = []
    for index in np.flatnonzero(cohort.labels == "positive"):
        with BagFile(tmp_path / f"test/bags/s{index:03d}.h5").open() as bag:
            hits.append(predict_bag(predictor, bag, None).tile_evidence.argmax() == cohort.lesion_rows[index])
    assert np.mean(hits) >= 0.9


def test_lesion_outside_the_coresets_is_found_without_a_tile_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(bag_store, "TILE_BUDGET_VALUES", 1)
    sizes = dict.fromkeys(["negative", "positive"], (300, 600))
    predictor = train_predictor(create_bag_cohort(sizes=sizes, shift=7), tmp_path)
    assert compute_auroc(predictor, create_bag_cohort(sizes=sizes, shift=7, seed=1), tmp_path) > 0.95


@pytest.mark.parametrize(("mean_shift", "seed"), [(0, 0), (0, 1), (1, 2), (5, 3)])
def test_mean_is_kept_for_noise_and_for_a_uniform_signal(tmp_path, mean_shift, seed):
    cohort = create_bag_cohort(shift=0, mean_shift=mean_shift, seed=seed)
    assert train_predictor(cohort, tmp_path).pooling.name == "mean"


@pytest.mark.parametrize("pooling", ["auto", "focal"])
def test_slide_size_is_not_a_feature(tmp_path, pooling):
    sizes = {"negative": (5, 12), "positive": (200, 400)}
    predictor = train_predictor(create_bag_cohort((60, 60), shift=0, sizes=sizes), tmp_path, pooling=pooling)
    assert compute_auroc(predictor, create_bag_cohort((100, 100), shift=0, sizes=sizes, seed=1), tmp_path) < 0.62


def test_lesion_is_found_when_slide_size_is_confounded_and_then_reversed(tmp_path):
    small, large = (10, 30), (100, 300)
    predictor = train_predictor(create_bag_cohort((60, 60), sizes={"negative": small, "positive": large}), tmp_path)
    reversed_cohort = create_bag_cohort(sizes={"negative": large, "positive": small}, seed=1)
    assert compute_auroc(predictor, reversed_cohort, tmp_path) > 0.95


def test_attention_learns_which_tissue_is_informative(tmp_path):
    """Feature 0 carries the class in tumour, which feature 1 marks, and a slide-level nuisance in other tissue."""

    def create_cohort_with_tumour(seed):
        cohort, rng = create_bag_cohort((130, 70), shift=0, seed=seed), np.random.default_rng(seed)
        for label, tiles in zip(cohort.labels, cohort.bags, strict=True):
            is_tumour = rng.random(len(tiles)) < rng.uniform(0.2, 0.7)
            tiles[:, 1:9] += 4 * is_tumour[:, None]
            tiles[:, 0] += np.where(is_tumour, 3 * (label == "positive"), 2 * rng.normal())
        return cohort

    aurocs = {}
    for pooling in ("mean", "attention"):
        predictor = train_predictor(create_cohort_with_tumour(0), tmp_path / pooling, pooling=pooling)
        aurocs[pooling] = compute_auroc(predictor, create_cohort_with_tumour(1), tmp_path / pooling)
    assert aurocs["attention"] > aurocs["mean"] + 0.1


def test_result_does_not_depend_on_jobs(tmp_path, stub_report):
    inputs = create_bag_cohort((30, 20)).write(tmp_path)
    for jobs in (1, 3):
        fit(*inputs, tmp_path / str(jobs), method="lda", jobs=jobs)
    assert (tmp_path / "1/predictions.csv").read_bytes() == (tmp_path / "3/predictions.csv").read_bytes()


def test_compare_tabulates_each_pooling_beside_attention_mil(tmp_path):
    bag_directory, sheet_path = create_bag_cohort((50, 40)).write(tmp_path)
    sheet = pd.read_csv(sheet_path)
    sheet.assign(split=np.where(sheet.index < 65, "train", "test")).to_csv(sheet_path, index=False)
    result = compare(bag_directory, sheet_path, tmp_path / "out", only=["pooling"], folds="split", epochs=2)
    aurocs = result.tables["pooling"].set_index("variant")["auc"]
    assert aurocs.index.tolist() == ["mean", "focal", "attention", "auto", "Gated-attention MIL, all features"]
    assert min(aurocs["focal"], aurocs["auto"]) > 0.95 > aurocs["mean"]
    assert (tmp_path / "out/evoslide_pooling.csv").exists()
