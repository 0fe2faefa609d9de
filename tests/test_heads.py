"""The heads on slide codes, compared with the libraries that they are fitted with."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from evoslide.heads.head import Head
from evoslide.heads.inputs import HeadConfig, HeadTrainingData
from evoslide.tasks.classification import Classification
from evoslide.utils.metrics import softmax

REFERENCE_MODELS = {
    "logistic": make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)),
    "knn": KNeighborsClassifier(3),
    "tree": DecisionTreeClassifier(random_state=0),
    "forest": RandomForestClassifier(random_state=0),
    "svm": SVC(break_ties=True),
    "xgboost": XGBClassifier(base_score=0.5, n_jobs=1),
}


def make_task(class_count):
    return Classification("label", tuple(map(str, range(class_count))))


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_predictions_match_the_reference_library(name, class_count, rng):
    labels = np.arange(200) % class_count
    codes = (rng.normal(size=(200, 4)) + np.eye(4)[labels]).astype(np.float32)
    train_codes, train_labels, test_codes = codes[:120], labels[:120], codes[120:]
    config = HeadConfig(name, class_balance=0.0)
    head = Head.fit(HeadTrainingData(train_codes, train_labels, make_task(class_count), config=config))
    probabilities = softmax(head.compute_outputs(test_codes))

    reference = REFERENCE_MODELS[name].fit(train_codes, train_labels)
    if name == "svm":  # SVC has no probabilities by default
        np.testing.assert_array_equal(probabilities.argmax(axis=1), reference.predict(test_codes))
    else:
        np.testing.assert_allclose(probabilities, reference.predict_proba(test_codes), atol=2e-3)


def test_class_absent_from_training_has_zero_probability(rng):
    codes, labels = rng.normal(size=(20, 2)), np.resize([0, 2], 20)
    head = Head.fit(HeadTrainingData(codes, labels, make_task(3)))
    probabilities = softmax(head.compute_outputs(codes))
    assert not probabilities[:, 1].any()
