"""The neural heads on CUDA, compared with the CPU. This file needs no conftest.py and no imaging library."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

from evoslide.heads import neural
from evoslide.heads.bag_model import BagModel
from evoslide.heads.head import HEADS
from evoslide.heads.inputs import HeadConfig, HeadTrainingData, TileCodes
from evoslide.tasks.classification import Classification

DEVICE = "cuda"
NEURAL_HEADS = [name for name, spec in HEADS.items() if spec.reads_tiles]

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.parametrize("name", NEURAL_HEADS),
]


def make_bags(lengths, seed=0):
    """Return bags with 16 features, and their labels. Each of the three classes has one raised feature."""
    rng = np.random.default_rng(seed)
    labels = np.arange(len(lengths)) % 3
    bags = [
        TileCodes((rng.normal(size=(length, 16)) + np.eye(16)[label]).astype(np.float32), rng.random((length, 2)))
        for length, label in zip(lengths, labels, strict=True)
    ]
    return bags, labels


def train(name, device):
    """Train for 16 steps on ragged bags, some of over 1,024 tiles, and return the head's arrays."""
    bags, labels = make_bags([1, 1100, 1301, 300, *range(2, 80, 3)])
    data = HeadTrainingData(
        codes=np.empty(0),
        targets=labels,
        task=Classification("label", ("a", "b", "c")),
        config=HeadConfig(name, batch_size=8, max_epochs=2),
        read_tiles=bags.__getitem__,
        validation_mask=np.arange(len(bags)) >= 24,
        device=device,
    )
    return neural.fit_head(name, data)


train_once = cache(train)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_gradient(name, device, bags, labels):
    """Return the gradient of the loss at the CPU-trained parameters, as one vector."""
    model = BagModel.from_arrays(name, train_once(name, "cpu"), torch.device(device))
    model.network.requires_grad_()
    model.accumulate_gradients(bags, labels)
    return torch.cat([parameter.grad.flatten() for parameter in model.network.parameters()]).cpu().numpy()


def test_logits_match_the_cpu(name):
    arrays = train_once(name, "cpu")
    bags, _ = make_bags([1, 2, 17, 50, 1024, 1025, 20_001], seed=1)
    expected = neural.compute_outputs(name, arrays, bags)
    np.testing.assert_allclose(neural.compute_outputs(name, arrays, bags, DEVICE), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [1, 51, 10_000])
def test_attribution_matches_the_cpu(name, length):
    arrays, contrast = train_once(name, "cpu"), np.array([-0.5, 1, -0.5])
    [bag], _ = make_bags([length], seed=2)
    expected = neural.compute_attribution(name, arrays, bag, contrast)
    actual = neural.compute_attribution(name, arrays, bag, contrast, DEVICE)
    # Rounding can flip a ReLU or a pooling maximum, which changes the gradient of a few tiles.
    assert compute_relative_error(actual, expected) < 5e-3


def test_gradient_matches_the_cpu(name):
    bags, labels = make_bags([1, 9, 40, 500, 1100, 3001], seed=3)
    expected = compute_gradient(name, "cpu", bags, labels)
    assert compute_relative_error(compute_gradient(name, DEVICE, bags, labels), expected) < 1e-3


def test_short_training_matches_the_cpu(name):
    # Logits are compared, since Adam amplifies rounding errors in parameters that have no effect on them.
    bags, _ = make_bags([20, 50, 200, 1500], seed=4)
    expected = neural.compute_outputs(name, train_once(name, "cpu"), bags)
    actual = neural.compute_outputs(name, train_once(name, DEVICE), bags)
    assert compute_relative_error(actual, expected) < 1e-2


def test_concurrent_training_is_bitwise_reproducible(name):
    expected = train_once(name, DEVICE)
    with ThreadPoolExecutor(3) as pool:
        for arrays in pool.map(train, [name] * 3, [DEVICE, DEVICE, f"{DEVICE}:0"]):
            np.testing.assert_equal(arrays, expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_gradient_accumulation_does_not_synchronise(name):
    model = BagModel.from_arrays(name, train_once(name, "cpu"), torch.device(DEVICE))
    model.network.requires_grad_()
    bags, labels = make_bags([3, 50, 1100, 2000])
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.accumulate_gradients(bags, labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
