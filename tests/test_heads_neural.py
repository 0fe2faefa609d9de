"""The neural heads on the CPU, including the code paths that a GPU takes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from evoslide.heads import devices, neural
from evoslide.heads.bag_model import BagModel
from evoslide.heads.batches import MAX_MERGED_TILES, Scaler, group_by_length, merge_length_groups
from evoslide.heads.graphs import compute_normalised_adjacency
from evoslide.heads.head import HEADS, Head
from evoslide.heads.inputs import HeadConfig, HeadTrainingData, TileCodes
from evoslide.heads.networks import cnn2d, get_network_class
from evoslide.tasks.classification import Classification
from evoslide.utils import limits
from evoslide.utils.errors import EvoslideError

NEURAL_HEADS = [name for name, spec in HEADS.items() if spec.reads_tiles]
CODE_SIZE = 2


def make_bag(tile_count, label, rng):
    """Return a bag on a jittered grid. If `label` is 1, feature 0 is raised in the first half of the tiles."""
    codes = rng.normal(size=(tile_count, CODE_SIZE)).astype(np.float32)
    codes[: (tile_count + 1) // 2, 0] += 4 * label
    grid = np.column_stack(np.divmod(np.arange(tile_count), 300))
    return TileCodes(codes, grid + rng.random((tile_count, 2)) / 10)


def make_training_data(name, rng, max_epochs, **options):
    """Return 48 training and 12 validation bags of 1 to 23 tiles, in two classes."""
    labels = np.arange(60) % 2
    bags = [make_bag(rng.integers(1, 24), label, rng) for label in labels]
    return HeadTrainingData(
        codes=np.empty(0),
        targets=labels,
        task=Classification("label", ("negative", "positive")),
        seed=1,
        config=HeadConfig(name, batch_size=8, patience=20, max_epochs=max_epochs),
        read_tiles=bags.__getitem__,
        validation_mask=np.arange(60) >= 48,
        **options,
    )


def make_untrained_model(name, device="cpu"):
    network = get_network_class(name).from_generator(CODE_SIZE, 2, np.random.default_rng(0), device)
    scaler = Scaler(np.zeros(CODE_SIZE, np.float32), np.ones(CODE_SIZE, np.float32))
    return BagModel(network, scaler, torch.device(device))


@pytest.fixture
def single_thread():
    with devices.limit_torch_threads():
        yield


@pytest.mark.parametrize("name", NEURAL_HEADS)
def test_network_learns_and_localises_the_signal(name, rng):
    fractions = []
    head = Head.fit(make_training_data(name, rng, 40 if name == "gcnn" else 8, on_progress=fractions.append))
    assert sum(fractions) == pytest.approx(1)

    labels = np.arange(20) % 2
    bags = [make_bag(rng.integers(1, 24), label, rng) for label in labels]
    logits = head.compute_outputs(bags)
    assert (logits.argmax(axis=1) == labels).mean() >= 0.9
    unpadded_logits = np.concatenate([head.compute_outputs([bag]) for bag in bags])
    np.testing.assert_allclose(logits, unpadded_logits, atol=1e-4)

    evidence = head.compute_evidence(make_bag(40, 1, rng), 1)
    assert evidence[:20].mean() > evidence[20:].mean()


@pytest.mark.parametrize("name", NEURAL_HEADS)
def test_bags_of_any_length_are_read_whole(name, rng, single_thread):
    model = make_untrained_model(name)
    assert np.isfinite(model.compute_logits([make_bag(1, 1, rng)])).all()
    bag = make_bag(100_000, 0, rng)
    original_logits = model.compute_logits([bag])
    bag.codes[-20_000:, 0] += 8
    assert np.abs(model.compute_logits([bag]) - original_logits).max() > 1e-3


@pytest.mark.parametrize("name", NEURAL_HEADS)
def test_concurrent_training_is_reproducible_and_preserves_the_global_generator(name, rng):
    data, generator_state = make_training_data(name, rng, 1), torch.get_rng_state()
    expected = neural.fit_head(name, data)
    with ThreadPoolExecutor(2) as pool:
        for arrays in pool.map(neural.fit_head, [name] * 2, [data] * 2):
            np.testing.assert_equal(arrays, expected)
    neural.compute_outputs(name, expected, [make_bag(5, 0, rng)])
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize("name", NEURAL_HEADS)
def test_gpu_code_paths_match_the_cpu_paths(name, rng, monkeypatch, single_thread):
    lengths = [1, 2, 9, 30, 401, 1100, 1301]
    labels = np.arange(len(lengths)) % 2
    bags = [make_bag(length, label, rng) for length, label in zip(lengths, labels, strict=True)]

    def compute_results():
        model = make_untrained_model(name)
        model.accumulate_gradients(bags, labels)
        gradients = [parameter.grad for parameter in model.network.parameters()]
        return model.compute_logits(bags), model.compute_attribution(bags[3], np.array([-1.0, 1.0])), gradients

    expected = compute_results()
    monkeypatch.setattr(devices, "is_cpu", lambda device: False)
    torch.testing.assert_close(compute_results(), expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", NEURAL_HEADS)
def test_training_step_stays_on_its_device(name, rng):
    """A meta tensor raises an error if its value is read, or if it is combined with a CPU tensor."""
    model = make_untrained_model(name, "meta")
    model.accumulate_gradients([make_bag(length, 0, rng) for length in (3, 20, 1100)], np.array([0, 1, 0]))
    assert all(parameter.grad.is_meta for parameter in model.network.parameters())


def test_unavailable_device_is_rejected(rng):
    with pytest.raises(EvoslideError, match=r"device 'cuda:99'\. Available: cpu"):
        Head.fit(make_training_data("mil", rng, 1, device="cuda:99"))


def test_adjacency_connects_nearest_neighbours(rng):
    coords, tile_indices = rng.random((30, 2)), np.arange(30)
    distances = cdist(coords, coords)
    np.fill_diagonal(distances, np.inf)
    neighbours = distances.argmin(axis=1)
    adjacency = np.eye(30)
    adjacency[tile_indices, neighbours] = adjacency[neighbours, tile_indices] = 1
    degrees = adjacency.sum(axis=1)
    expected = adjacency / np.sqrt(np.outer(degrees, degrees))
    np.testing.assert_allclose(compute_normalised_adjacency(coords).toarray(), expected)


def test_groups_limit_padding_and_merged_groups_limit_memory():
    lengths = [2000, 12, 10, 900, 2000, MAX_MERGED_TILES]
    groups = group_by_length(lengths)
    assert groups == [[2, 1], [3], [0], [4], [5]]
    assert merge_length_groups(groups, lengths, 16, lambda min_length, max_length: True) == [[2, 1, 3, 0, 4], [5]]


def test_cnn2d_logits_do_not_depend_on_the_chunk_length(rng, monkeypatch):
    model, bags = make_untrained_model("cnn2d"), [make_bag(45, 1, rng), make_bag(22, 0, rng)]
    expected = model.compute_logits(bags)
    monkeypatch.setattr(cnn2d, "CPU_CHUNK_VALUES", 0)
    monkeypatch.setattr(cnn2d, "MIN_CHUNK_LENGTH", 8)
    np.testing.assert_allclose(model.compute_logits(bags), expected, atol=1e-6)


def test_cnn2d_rejects_a_bag_over_its_limit(rng, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CNN2D_VALUES", 79)
    with pytest.raises(EvoslideError, match="80 values for cnn2d"):
        make_untrained_model("cnn2d").compute_logits([make_bag(40, 0, rng)])


def test_thread_limit_is_restored_on_exit():
    default_count = torch.get_num_threads()
    with devices.limit_torch_threads():
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == default_count


def test_thread_limit_persists_when_another_thread_exits_its_own():
    def get_limited_thread_count(run_inside=lambda: None):
        with devices.limit_torch_threads():
            run_inside()
            return torch.get_num_threads()

    with ThreadPoolExecutor(2) as pool:
        outer = pool.submit(get_limited_thread_count, lambda: pool.submit(get_limited_thread_count).result())
        assert outer.result() == 1
