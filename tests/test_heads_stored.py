"""The arrays of every head in model format 1 must give the outputs that release 0.1.0 computed from them.

stored/heads-1.npz was written by that release, and must never be regenerated. So that the file compresses, each
network parameter is a repetition of its first 37 trained values.
"""

from pathlib import Path

import numpy as np
import pytest

from evoslide.heads.head import HEADS, Head
from evoslide.heads.inputs import TileCodes
from evoslide.utils.arrays import select_prefix
from evoslide.utils.errors import EvoslideError

SLIDE_HEADS = ["logistic", "knn", "tree", "forest", "svm", "xgboost"]
NEURAL_HEADS = ["cnn1d", "cnn2d", "gcnn", "mil", "transmil", "clam"]


@pytest.fixture(scope="module")
def stored():
    with np.load(Path(__file__).parent / "stored" / "heads-1.npz") as file:
        return dict(file)


@pytest.fixture
def bags(stored):
    """Bags of 1, 6, 21 and 1,101 tiles."""
    boundaries = np.cumsum(stored["inputs/lengths"])[:-1]
    codes, coords = np.split(stored["inputs/codes"], boundaries), np.split(stored["inputs/coords"], boundaries)
    return [TileCodes(*arrays) for arrays in zip(codes, coords, strict=True)]


def load_head(name, stored):
    return Head(name, np.arange(3), 3, select_prefix(stored, f"{name}/arrays"))


@pytest.mark.parametrize("name", SLIDE_HEADS + NEURAL_HEADS)
def test_version_1_head_reproduces_its_outputs(name, stored, bags):
    head = load_head(name, stored)
    if HEADS[name].reads_tiles:
        logits, evidence = head.compute_outputs(bags), head.compute_evidence(bags[2], 1)
    else:
        logits, evidence = head.compute_outputs(bags[2].codes), head.compute_evidence(bags[2].codes, 1)
    np.testing.assert_allclose(logits, stored[f"{name}/logits"], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(evidence, stored[f"{name}/evidence"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("key", "replacement", "message"),
    [
        ("net.gate", None, "'gate' is missing"),
        ("net.out", None, "'out' is missing"),
        ("net.extra", np.zeros(1, np.float32), "'extra' is unexpected"),
        ("net.gate.bias", np.zeros(1, np.float32), r"'gate.bias' has shape \(1,\), expected \(64,\)"),
    ],
)
def test_mismatched_parameters_are_rejected(key, replacement, message, stored, bags):
    head = load_head("mil", stored)
    if replacement is None:
        del head.arrays[key]
    else:
        head.arrays[key] = replacement
    with pytest.raises(EvoslideError, match=message):
        head.compute_outputs(bags)
