"""The poolings' arithmetic, against SciPy, scikit-learn and torch."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from sklearn.metrics import roc_auc_score

from evoslide.io import bag as bag_module
from evoslide.io.bag import Bag
from evoslide.io.feature_spec import FeatureSpec
from evoslide.io.slide_features import SlideFeatures
from evoslide.io.tile_blocks import TileBlock, build_coreset, iterate_tile_blocks, select_top_tiles
from evoslide.pooling import focal
from evoslide.pooling.focal import FocalPooling
from evoslide.pooling.focal_search import compute_fitness
from evoslide.pooling.packed_tiles import PackedTiles
from evoslide.pooling.pooling import PoolingTrainingData
from evoslide.tasks.classification import Classification

SEEDS = st.integers(0, 2**32 - 1)
FEATURE_COUNT = 8


def create_packed_tiles(rng, slide_count=10):
    """Return packed tiles of ragged slides with unequal masses, and its blocks."""
    blocks = [
        TileBlock(np.arange(size), rng.normal(size=(size, FEATURE_COUNT)).astype(np.float32), rng.uniform(0.1, 3, size))
        for size in rng.integers(1, 9, slide_count)
    ]
    return PackedTiles.from_blocks(blocks, np.zeros((slide_count, FEATURE_COUNT), np.float32)), blocks


def compute_log_mean_exp(block, direction):
    return logsumexp(block.features @ direction, b=block.masses / block.masses.sum())


@given(SEEDS, st.sampled_from([0.1, 1, 100]))
def test_segment_softmax_matches_scipy(seed, scale):
    rng = np.random.default_rng(seed)
    (packed, blocks), direction = create_packed_tiles(rng), scale * rng.normal(size=FEATURE_COUNT)
    weights, log_means = packed.segments.compute_softmax(packed.tiles @ direction)
    expected = np.concatenate([softmax(block.features @ direction + np.log(block.masses)) for block in blocks])
    assert weights == pytest.approx(expected, abs=1e-5)
    assert log_means == pytest.approx([compute_log_mean_exp(block, direction) for block in blocks], abs=1e-4)


@given(SEEDS)
def test_search_fitness_is_the_auroc_of_the_log_mean_exp(seed):
    rng = np.random.default_rng(seed)
    (packed, blocks), directions = create_packed_tiles(rng), rng.normal(size=(3, FEATURE_COUNT))
    is_positive = np.arange(len(blocks)) < 3
    expected = [
        roc_auc_score(is_positive, [compute_log_mean_exp(block, row) for block in blocks]) for row in directions
    ]
    assert compute_fitness(directions @ packed.tiles.T, packed.segments, is_positive) == pytest.approx(expected)


def test_focal_loss_and_gradient_match_torch(rng, monkeypatch):
    packed, blocks = create_packed_tiles(rng)
    is_positive, parameters = np.arange(len(blocks)) < 2, rng.normal(size=FEATURE_COUNT + 1)
    results = []

    def record_loss(compute_loss, start):
        results.append(compute_loss(parameters))
        return start, 0.0

    monkeypatch.setattr(focal, "_minimize_loss", record_loss)
    focal._descend(packed, parameters[:-1], is_positive)

    tensor = torch.tensor(parameters, requires_grad=True)
    scores = [torch.tensor(block.features).double() @ tensor[:-1] for block in blocks]
    log_masses = [torch.tensor(np.log(block.masses / block.masses.sum())) for block in blocks]
    logits = torch.stack([(score + mass).logsumexp(0) for score, mass in zip(scores, log_masses, strict=True)])
    weights = torch.tensor(np.where(is_positive, 10 / 2 / 2, 10 / 8 / 2))
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        logits + tensor[-1], torch.tensor(is_positive).double(), weights, reduction="sum"
    )
    expected = expected + focal.PENALTY / 2 * tensor[:-1].square().sum()
    expected.backward()
    [(loss, gradient)] = results
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert gradient == pytest.approx(tensor.grad.numpy(), abs=1e-4)


@given(SEEDS)
def test_classification_training_loss_matches_torch(seed):
    rng = np.random.default_rng(seed)
    targets, outputs, weights = rng.integers(3, size=7), 5 * rng.normal(size=(7, 3)), rng.random(7)
    loss, gradient = Classification("label", ("a", "b", "c")).compute_training_loss(targets, outputs, weights)
    tensor = torch.tensor(outputs, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(tensor, torch.tensor(targets), reduction="none") @ torch.tensor(
        weights
    )
    expected.backward()
    assert loss == pytest.approx(expected.item())
    assert gradient == pytest.approx(tensor.grad.numpy())


@pytest.mark.parametrize("block_rows", [1, 7, 100])
def test_pooling_does_not_depend_on_block_size_and_skips_non_finite_tiles(rng, monkeypatch, block_rows):
    monkeypatch.setattr(bag_module, "_BLOCK_VALUES", block_rows * FEATURE_COUNT)
    tiles, masses = rng.normal(3, 1, (30, FEATURE_COUNT)).astype(np.float32), rng.uniform(0.1, 1, 30)
    tiles[[0, 11], 2] = np.nan, np.inf
    is_finite = np.isfinite(tiles).all(axis=1)
    pooling = FocalPooling(3 * rng.normal(size=(2, FEATURE_COUNT)).astype(np.float32), np.array([0.5, -1]))
    bag = Bag(Path("bag"), tiles, tile_weights=masses)

    mean = np.average(tiles[is_finite], axis=0, weights=masses[is_finite])
    logits = logsumexp((tiles[is_finite] - mean) @ pooling.matrix.T + pooling.offsets, axis=1)
    expected = np.zeros(30)
    expected[is_finite] = softmax(logits + np.log(masses[is_finite]))
    assert pooling.compute_weights(bag) == pytest.approx(expected, abs=1e-4)
    pooled = pooling._pool_blocks(iterate_tile_blocks(bag), mean)
    assert pooled == pytest.approx(expected[is_finite] @ tiles[is_finite], abs=1e-3)


def test_top_tiles_are_those_of_the_whole_bag(rng, monkeypatch):
    monkeypatch.setattr(bag_module, "_BLOCK_VALUES", 7 * FEATURE_COUNT)
    tiles = rng.normal(size=(50, FEATURE_COUNT)).astype(np.float32)
    top_tiles = select_top_tiles(iterate_tile_blocks(Bag(Path("bag"), tiles)), lambda block: block[:, 0], 10)
    assert top_tiles.rows.tolist() == np.argsort(-tiles[:, 0])[:10].tolist()
    assert (top_tiles.features == tiles[top_tiles.rows]).all()


def test_coreset_keeps_rare_tissue_beside_a_more_extreme_common_artefact(rng):
    tiles = rng.normal(size=(4000, 128)).astype(np.float32)
    tiles[:1000, 0] += 40
    tiles[-3:, 1] += 15
    bag = Bag(Path("bag"), tiles)
    coreset = build_coreset(lambda: iterate_tile_blocks(bag), tiles.mean(axis=0), 64, rng)
    assert len(set(coreset.rows)) == len(coreset) <= 64
    assert coreset.masses.sum() == pytest.approx(4000)
    assert coreset.masses[coreset.rows >= 3997].tolist() == [1, 1, 1]
    assert coreset.masses[coreset.rows < 1000].sum() == pytest.approx(1000, abs=600)


def test_focal_fit_keeps_the_start_that_descends_furthest(rng, monkeypatch):
    """The first start is a rare artefact, which is a local minimum. The lesion raises feature 1."""
    labels, bags = np.arange(60) % 2, rng.normal(size=(60, 40, FEATURE_COUNT)).astype(np.float32)
    bags[:, 0, 0] += 30
    bags[labels == 1, 1, 1] += 8
    store = SimpleNamespace(
        get_coreset=lambda index: TileBlock(np.arange(40), bags[index], np.ones(40)),
        tile_counts=np.full(60, 40),
        coreset_size=40,
    )
    features = SlideFeatures(bags.mean(axis=1), FeatureSpec(FEATURE_COUNT), store.tile_counts, store, np.arange(60))
    data = PoolingTrainingData(features, Classification("label", ("a", "b")), labels, None, np.full(60, -1))
    starts = np.eye(FEATURE_COUNT, dtype=np.float32)[:2] * [[8], [1]]
    monkeypatch.setattr(focal, "search_starts", lambda *arguments: starts)
    monkeypatch.setattr(focal, "MAX_ITERATIONS", 1)  # so that no start can leave its basin
    [direction] = FocalPooling.fit(data, seed=0).matrix
    assert np.abs(direction).argmax() == 1
