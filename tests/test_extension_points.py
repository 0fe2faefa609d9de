"""A task, a pooling and a head that are defined outside the package work once they are registered."""

import sys
from dataclasses import dataclass, replace
from types import ModuleType

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.neighbors import NearestCentroid
from synthetic_inputs import SMALL_BUDGETS, create_unbalanced_cohort, load_labelled_cases, read_bag_features

from evoslide import EvoslideError, Model, fit
from evoslide.data.loader import CaseLoader
from evoslide.evaluation.schemes import create_grouped_schemes
from evoslide.evaluation.study import run_study
from evoslide.evaluation.tables import scores_to_json, tabulate_comparison, tabulate_predictions
from evoslide.heads.head import HEADS, HeadSpec
from evoslide.inference.answers import answer_queries
from evoslide.inference.evidence import compute_tile_evidence
from evoslide.inference.model_file import ModelMetadata
from evoslide.pooling.pooling import Pooling
from evoslide.pooling.registry import POOLINGS
from evoslide.retrieval.search_space import SearchOptions
from evoslide.tasks.registry import TASKS
from evoslide.tasks.task import LinearModel, Task
from evoslide.training.config import ExecutionContext, TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.train import train

FEATURE_COUNT = 12
MARKER_FEATURE = FEATURE_COUNT - 1  # is high in the tiles that carry the signal


@dataclass(frozen=True)
class ToyRegression(Task):
    """A continuous target, stratified at its training median."""

    kind = "toy-regression"
    primary_metric = "r2"
    stratum_names = ("low", "high")
    output_names = ("value",)

    median: float

    @classmethod
    def from_values(cls, target, values):
        return cls(target, float(np.median(values.astype(float))))

    @classmethod
    def validate_values(cls, values, description):
        values.astype(float)

    def encode_targets(self, values):
        return values.astype(float)

    def get_strata(self, targets):
        return (targets > self.median).astype(np.int64)

    def fit_directions(self, sample):
        return Ridge().fit(sample.rows, sample.targets).coef_[None, None].astype(np.float32)

    def fit_linear_model(self, rows, targets, weights, inverse_penalty):
        ridge = Ridge(1 / inverse_penalty).fit(rows, targets, weights / weights.mean())
        return LinearModel(ridge.coef_[None], np.array([ridge.intercept_]))

    def compute_predictions(self, outputs):
        return outputs

    def compute_losses(self, targets, predictions):
        return (predictions[:, 0] - targets) ** 2 / targets.var()

    def compute_training_loss(self, targets, outputs, weights):
        residuals = outputs[:, 0] - targets
        return weights @ residuals**2 / 2, (weights * residuals)[:, None]

    def compute_decisions(self, predictions):
        return predictions[:, 0]

    def compute_metrics(self, targets, predictions):
        return {"r2": self.compute_primary_metric(targets, predictions.values[:, 0])}

    def compute_primary_metric(self, targets, decisions):
        return float(1 - np.mean((targets - decisions) ** 2) / targets.var())

    def predict_baselines(self, train_targets, test_count, train_sites, test_sites):
        return {"training_mean": np.full((test_count, 1), train_targets.mean())}

    def tabulate_predictions(self, targets, predictions):
        return {"label": targets, "predicted": predictions.values[:, 0]}

    def tabulate_figures(self, targets, predictions):
        return {}

    def to_json(self):
        return {"target": self.target, "median": self.median}

    @classmethod
    def from_json(cls, stored):
        return cls(stored["target"], stored["median"])


@dataclass(frozen=True, eq=False)
class ToyAttention(Pooling):
    """A softmax of the marker feature, with a scale that is fitted to the training slides."""

    name = "toy-attention"

    scale: float

    @classmethod
    def fit(cls, data, seed):
        return cls(float(1 / data.features.means[:, MARKER_FEATURE].mean()))

    def compute_logits(self, tiles, slide_mean):
        return self.scale * (tiles - slide_mean)[:, MARKER_FEATURE]

    def to_arrays(self):
        return {"scale": np.array(self.scale)}

    @classmethod
    def from_arrays(cls, arrays):
        return cls(arrays["scale"].item())


@pytest.fixture(autouse=True)
def register_extensions(monkeypatch):
    monkeypatch.setitem(TASKS, ToyRegression.kind, ToyRegression)
    monkeypatch.setitem(POOLINGS, ToyAttention.name, ToyAttention)


@pytest.fixture(scope="module")
def bag_inputs(tmp_path_factory):
    """Write bags in which 2 of 16 tiles carry a skewed continuous value, and 1 is NaN. Return their directory.

    The sheet regression.csv holds that value, and classification.csv holds three unbalanced ranges of it.
    """
    directory, rng = tmp_path_factory.mktemp("extensions"), np.random.default_rng(0)
    (directory / "bags").mkdir()
    sheet = create_unbalanced_cohort().sheet.drop(columns="hospital")
    patient_indices, patient_ids = pd.factorize(sheet["patient_id"])
    values = rng.gamma(2, 1, len(patient_ids))[patient_indices]
    for slide_id, value in zip(sheet["slide_id"], values, strict=True):
        tiles = rng.normal(size=(16, FEATURE_COUNT)).astype(np.float32)
        tiles[:2, 0] = value + rng.normal(0, 0.4, 2)
        tiles[:2, MARKER_FEATURE] += 8
        tiles[2] = np.nan
        with h5py.File(directory / "bags" / f"{slide_id}.h5", "w") as file:
            file["features"] = rng.permutation(tiles)
            file["coords"] = 256 * np.column_stack(np.divmod(rng.permutation(16), 4))
    sheet.assign(label=values).to_csv(directory / "regression.csv", index=False)
    ranges = pd.qcut(values, [0, 0.5, 0.8, 1], labels=["low", "middle", "high"])
    sheet.assign(label=ranges).to_csv(directory / "classification.csv", index=False)
    return directory


@pytest.fixture
def regression_cases(bag_inputs, monkeypatch):
    monkeypatch.setattr(CaseLoader, "task_type", ToyRegression)
    return load_labelled_cases(bag_inputs / "bags", bag_inputs / "regression.csv")


@pytest.fixture
def classification_cases(bag_inputs):
    return load_labelled_cases(bag_inputs / "bags", bag_inputs / "classification.csv")


def create_config(pooling, method="project", **options):
    options = TrainingOptions(method=method, **SMALL_BUDGETS, **options)
    return replace(TrainingConfig.from_options(options, FEATURE_COUNT), poolings=(pooling,))


def cross_validate(cases, config):
    schemes = create_grouped_schemes(cases, seed=0, organ="all")
    return run_study({"all": cases}, {"all": schemes}, config, 0, ExecutionContext())


def test_new_task_and_pooling_are_cross_validated_and_compared(regression_cases):
    results = cross_validate(regression_cases, create_config(ToyAttention.name)).results
    predictions, comparison = tabulate_predictions(results), tabulate_comparison(results)
    rows = comparison.set_index("method")
    model_r2 = r2_score(predictions["label"], predictions["predicted"])

    assert sorted(predictions["slide_id"]) == regression_cases.slide_ids.tolist()
    assert rows.loc["evoslide", "r2"] == pytest.approx(model_r2)
    assert 0.7 < rows.loc["evoslide", "r2_low"] < model_r2 < rows.loc["evoslide", "r2_high"]
    assert rows.loc["training_mean", "r2"] < 0
    assert rows.loc["full_logistic", "gain_low"] > 0.2  # the baselines' means dilute the two informative tiles
    assert "full_knn" not in rows.index
    assert scores_to_json(results, comparison)["patient"]["overall"]["evoslide"]["r2"] == pytest.approx(model_r2)


def test_new_task_learns_its_pooling(regression_cases):
    config = TrainingConfig.from_options(TrainingOptions(method="project", pooling="attention"), FEATURE_COUNT)
    [direction] = train(regression_cases, config, seed=0).predictor.pooling.matrix
    assert direction[MARKER_FEATURE] > 0


def test_new_task_and_pooling_survive_saving_and_loading(regression_cases, tmp_path):
    predictor = train(regression_cases, create_config(ToyAttention.name, method="auto"), seed=0).predictor
    Model.from_predictors({"all": predictor}, regression_cases, ModelMetadata()).save(tmp_path / "model.evoslide")

    model = Model.load(tmp_path / "model.evoslide")
    answers = answer_queries(model, "all", regression_cases, SearchOptions(top=1))

    assert model.get_predictor().task == predictor.task
    assert model.get_predictor().pooling.scale == predictor.pooling.scale
    predicted = [answer.predicted for answer in answers]
    assert predicted == pytest.approx(predictor.predict(regression_cases.features)[:, 0])
    assert r2_score(regression_cases.targets, predicted) > 0.8
    with pytest.raises(EvoslideError, match="toy-attention pooling"):
        model.predict(regression_cases.features.means)


def test_new_task_predicts_from_slide_vectors_under_mean_pooling(regression_cases, tmp_path):
    predictor = train(regression_cases, create_config("mean", method="full"), seed=0).predictor
    Model.from_predictors({"all": predictor}, regression_cases, ModelMetadata()).save(tmp_path / "model.evoslide")
    predicted = Model.load(tmp_path).predict(regression_cases.features.means)
    assert predicted == pytest.approx(predictor.predict(regression_cases.features)[:, 0])


def test_classification_head_refuses_a_new_task(regression_cases):
    with pytest.raises(EvoslideError, match=f"knn.*{ToyRegression.kind}"):
        train(regression_cases, create_config("mean", head="knn"), seed=0)


def test_pooling_is_fitted_on_training_slides_only(classification_cases, monkeypatch):
    cases, fitted_slides, original_fit = classification_cases, [], ToyAttention.fit

    def record_fit(data, seed):
        features = data.features
        fitted_slides.append({features.get_bag_file(index).path.stem for index in range(len(features))})
        return original_fit(data, seed)

    monkeypatch.setattr(ToyAttention, "fit", staticmethod(record_fit))
    [scheme] = create_grouped_schemes(cases, seed=0, organ="all")
    first, second = scheme.splits[:2]
    train_mask = first.train_mask & ~second.test_mask
    with_validation = replace(first, name="validated", train_mask=train_mask, validation_mask=second.test_mask)
    for split in (first, with_validation):
        fitted_slides.clear()
        schemes = {"all": [replace(scheme, splits=[split])]}
        run_study({"all": cases}, schemes, create_config(ToyAttention.name, method="pca"), 0, ExecutionContext())
        # The final model is trained first, and its last fit is the only one on all slides.
        fold_fits = fitted_slides[fitted_slides.index(set(cases.slide_ids)) + 1 :]
        training_slides = set(cases.slide_ids[split.train_mask])
        assert fold_fits[-1] == training_slides
        assert all(slides <= training_slides for slides in fold_fits)
        if split is first:
            assert [slides < training_slides for slides in fold_fits] == [True, True, True, False]  # 3 inner folds


@pytest.mark.parametrize("pooling", ["mean", ToyAttention.name])
@pytest.mark.parametrize("method", ["project", "select"])
def test_weighted_tile_evidence_equals_the_slide_logit_contrast(classification_cases, pooling, method):
    predictor = train(classification_cases, create_config(pooling, method), seed=0).predictor
    features = classification_cases.features.take(np.arange(0, 40, 8))
    for slide_index, logits in enumerate(np.log(predictor.predict(features))):
        bag_file = features.get_bag_file(slide_index)
        for class_index, logit in enumerate(logits):
            with bag_file.open() as bag:
                evidence = compute_tile_evidence(predictor, bag, class_index)
            contrast = logit - np.delete(logits, class_index).mean()
            assert evidence.weights @ evidence.values == pytest.approx(contrast, abs=1e-3)
        assert len(evidence.weights) == np.isfinite(read_bag_features(bag_file.path)).all(axis=1).sum()
        assert (np.ptp(evidence.weights) > 0.1) == (pooling != "mean")


def test_weighted_tile_evidence_equals_a_regression_prediction(regression_cases):
    predictor = train(regression_cases, create_config(ToyAttention.name), seed=0).predictor
    features = regression_cases.get_case(0).features
    with features.get_bag_file(0).open() as bag:
        evidence = compute_tile_evidence(predictor, bag, 0)
    assert evidence.weights @ evidence.values == pytest.approx(predictor.predict(features).item(), abs=1e-4)


def fit_centroids(name, data):
    labels = np.unique(data.targets)
    return {"centroids": np.stack([data.codes[data.targets == label].mean(axis=0) for label in labels])}


def compute_centroid_logits(name, arrays, codes):
    return -((codes[:, None] - arrays["centroids"]) ** 2).sum(axis=2)


def test_new_head_needs_one_registry_row(tmp_path, monkeypatch, stub_report):
    module = ModuleType("toy_centroid_head")
    module.fit_head, module.compute_outputs = fit_centroids, compute_centroid_logits
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(HEADS, "centroid", HeadSpec(module.__name__))
    cohort = create_unbalanced_cohort((30, 14, 8))

    study = fit(*cohort.write(tmp_path), tmp_path / "study", method="full", head="centroid", hospital="none")

    new_vectors = create_unbalanced_cohort((30, 14, 8), seed=1).vectors
    expected = NearestCentroid().fit(cohort.vectors, cohort.sheet["label"].to_numpy(str)).predict(new_vectors)
    assert study.model.predict(new_vectors).tolist() == expected.tolist()
