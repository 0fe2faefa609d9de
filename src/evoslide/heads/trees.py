"""A decision tree, a random forest and XGBoost, each with its library's defaults.

All three are stored as one table of nodes, so prediction needs only NumPy.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evoslide.heads.inputs import HeadTrainingData
from evoslide.utils import extras
from evoslide.utils.arrays import ArrayDict, Floats, Ints

MAX_TRAVERSALS = 2**18  # pairs of a case and a tree that are in memory at once
PROBABILITY_OFFSET = 1e-4  # keeps the logit of a class with probability 0 finite


@dataclass(frozen=True)
class Tree:
    """A binary tree whose root is node 0. A case goes to the right child if its feature exceeds the threshold."""

    children: Ints  # (2, nodes): left and right, -1 at a leaf
    features: Ints  # (nodes,)
    thresholds: Floats  # (nodes,)
    values: Floats  # (nodes, classes): a leaf's term in the sum over trees


def fit_head(name: str, data: HeadTrainingData) -> ArrayDict:
    """Fit the head `name` ("tree", "forest" or "xgboost"), and concatenate its trees into one table of nodes."""
    trees = list(_fit_xgboost_trees(data) if name == "xgboost" else _fit_sklearn_trees(name, data))
    node_counts = [len(tree.features) for tree in trees]
    roots = np.cumsum([0, *node_counts[:-1]])
    children = np.concatenate([tree.children + root for tree, root in zip(trees, roots, strict=True)], axis=1)
    is_leaf = np.concatenate([tree.children[0] < 0 for tree in trees])
    children[:, is_leaf] = np.flatnonzero(is_leaf)  # a leaf is its own child, so traversal needs no mask
    features = np.concatenate([tree.features for tree in trees])
    return {
        "roots": roots,
        "children": children.astype(np.int32),
        "features": np.maximum(features, 0).astype(np.int32),  # scikit-learn's are negative at leaves
        "thresholds": np.concatenate([tree.thresholds for tree in trees]),
        "values": np.concatenate([tree.values for tree in trees]).astype(np.float32),
    }


def compute_outputs(name: str, arrays: ArrayDict, codes: Floats) -> Floats:
    """Map `codes` (cases, code size) to logits (cases, classes)."""
    chunk_count = 1 + len(codes) * len(arrays["roots"]) // MAX_TRAVERSALS
    chunk_sums = [
        arrays["values"][_find_leaves(arrays, chunk)].sum(axis=1, dtype=np.float64)
        for chunk in np.array_split(codes.astype(np.float32), chunk_count)
    ]
    sums = np.concatenate(chunk_sums)
    # XGBoost's leaves sum to logits, and scikit-learn's to probabilities.
    return sums if name == "xgboost" else np.log(sums + PROBABILITY_OFFSET)


def _find_leaves(arrays: ArrayDict, codes: Floats) -> Ints:
    """Return the index of the leaf that each case reaches in each tree: (cases, trees)."""
    nodes = np.tile(arrays["roots"], (len(codes), 1))
    while True:
        feature_values = np.take_along_axis(codes, arrays["features"][nodes], axis=1)
        goes_right = feature_values > arrays["thresholds"][nodes]
        next_nodes = arrays["children"][goes_right.astype(np.intp), nodes]
        if np.array_equal(next_nodes, nodes):
            return nodes
        nodes = next_nodes


def _fit_sklearn_trees(name: str, data: HeadTrainingData) -> Iterator[Tree]:
    """Fit a decision tree or a random forest, and yield trees whose leaves sum to class probabilities."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.tree import DecisionTreeClassifier

    if name == "tree":
        estimators = [DecisionTreeClassifier(random_state=data.seed).fit(data.codes, data.targets)]
    else:
        estimators = RandomForestClassifier(random_state=data.seed).fit(data.codes, data.targets).estimators_
    for estimator in estimators:
        tree = estimator.tree_
        children = np.stack([tree.children_left, tree.children_right])
        yield Tree(children, tree.feature, tree.threshold, tree.value[:, 0] / len(estimators))


def _fit_xgboost_trees(data: HeadTrainingData) -> Iterator[Tree]:
    """Fit XGBoost, and yield trees whose leaves sum to logits. Each tree contributes to one class."""
    model = extras.import_optional("xgboost").XGBClassifier(n_jobs=1, random_state=data.seed % 2**31, base_score=0.5)
    booster = model.fit(data.codes, data.targets).get_booster()
    serialised = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    class_count = data.task.output_count
    for tree, output_index in zip(serialised["trees"], serialised["tree_info"], strict=True):
        class_index = 1 if class_count == 2 else output_index  # a binary model's only output is the logit of class 1
        conditions = np.array(tree["split_conditions"], np.float32)  # a split's threshold, or a leaf's value
        yield Tree(
            children=np.array([tree["left_children"], tree["right_children"]]),
            features=np.array(tree["split_indices"]),
            thresholds=np.nextafter(conditions, np.float32(-np.inf)),  # XGBoost sends an equal value to the right
            values=np.outer(conditions, np.eye(class_count)[class_index]),
        )
