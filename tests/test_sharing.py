"""A shareable model predicts as the original does, and does not show who was in its training set."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from synthetic_inputs import SMALL_BUDGETS, create_cohort, load_labelled_cases

from evoslide import EvoslideError, Model, export
from evoslide.inference.model_file import ModelMetadata
from evoslide.inference.sharing import compute_required_patients
from evoslide.training.config import TrainingConfig
from evoslide.training.options import TrainingOptions
from evoslide.training.train import train

MAX_MEMBERSHIP_AUROC = 0.6


def train_model(dataset, directory, **options):
    cases = load_labelled_cases(*dataset.write(directory))
    config = TrainingConfig.from_options(TrainingOptions(**{"method": "pca"} | options), cases.features.feature_count)
    return Model.from_predictors({"all": train(cases, config, 0).predictor}, cases, ModelMetadata())


def compute_membership_aurocs(model, members, others):
    """Return the AUROC of the distance to the code's span, and that of the out-of-distribution score."""
    vectors, code = np.concatenate([members, others]), model.get_predictor().code
    centred = vectors - code.mean
    span_distances = np.linalg.norm(centred - centred @ np.linalg.pinv(code.matrix, rtol=1e-5) @ code.matrix, axis=1)
    is_other = np.arange(len(vectors)) >= len(members)
    scores = span_distances, model.detectors["all"].compute_distances(vectors)
    return [roc_auc_score(is_other, score) for score in scores]


@pytest.mark.parametrize(("feature_count", "class_count"), [(24, 2), (192, 2), (64, 3)])
def test_smallest_accepted_cohort_does_not_reveal_membership(tmp_path, feature_count, class_count):
    options = {"feature_count": feature_count, "class_count": class_count, "slides_per_patient": 1, "signal": 1}
    patient_count = compute_required_patients(feature_count, class_count - 1)
    others, aurocs = create_cohort(1000, seed=99, **options).vectors, []
    for seed in range(8):
        dataset = create_cohort(patient_count, seed=seed, **options)
        model = train_model(dataset, tmp_path)
        shared = model.to_shareable()
        assert shared.predict_proba(others) == pytest.approx(model.predict_proba(others), abs=1e-5)
        assert (shared.predict(others) == model.predict(others)).all()
        assert not len(shared.detectors["all"].axes)
        aurocs.append(compute_membership_aurocs(shared, dataset.vectors, others))
    assert np.mean(aurocs, axis=0).max() < MAX_MEMBERSHIP_AUROC
    assert min(compute_membership_aurocs(model, dataset.vectors, others)) > MAX_MEMBERSHIP_AUROC


@pytest.mark.parametrize("patient_count", [60, 200])
def test_shared_model_detects_distant_slides_and_can_be_exported_again(tmp_path, patient_count):
    train_model(create_cohort(patient_count, slides_per_patient=1), tmp_path).save(tmp_path / "model.evoslide")
    export(tmp_path / "model.evoslide", tmp_path / "shared.evoslide", shareable=True)
    shared = Model.load(export(tmp_path / "shared.evoslide", tmp_path / "again.evoslide", shareable=True))
    vectors = create_cohort(300, seed=9).vectors
    assert shared.detectors["all"].detect(vectors).mean() < 0.1
    assert shared.detectors["all"].detect(vectors + 2).mean() > 0.9


@pytest.mark.parametrize(("patient_count", "slide_count"), [(1, 6), (12, 1), (12, 10)])
def test_few_patients_are_refused_whatever_their_slide_count(tmp_path, patient_count, slide_count):
    train_model(create_cohort(patient_count, slides_per_patient=slide_count), tmp_path).save(
        tmp_path / "model.evoslide"
    )
    with pytest.raises(EvoslideError, match=rf"model.evoslide cannot be shared.* {patient_count} training patient"):
        export(tmp_path / "model.evoslide", tmp_path / "shared.evoslide", shareable=True)
    assert not (tmp_path / "shared.evoslide").exists()


@pytest.mark.parametrize(
    "options", [{"head": "tree"}, {"method": "full"}, {"method": "select", **SMALL_BUDGETS}], ids=str
)
def test_other_predictors_keep_their_predictions(tmp_path, options):
    model = train_model(create_cohort(40, feature_count=8, slides_per_patient=1), tmp_path, **options)
    model.to_shareable().save(tmp_path / "shared.evoslide")
    vectors = create_cohort(feature_count=8, seed=9).vectors
    probabilities = Model.load(tmp_path / "shared.evoslide").predict_proba(vectors)
    assert probabilities == pytest.approx(model.predict_proba(vectors), abs=1e-5)
