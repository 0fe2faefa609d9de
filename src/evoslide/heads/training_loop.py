"""Train a network with Adam on class-balanced batches of whole bags, with early stopping."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evoslide.heads.bag_model import BagModel
from evoslide.heads.batches import Scaler
from evoslide.heads.inputs import HeadTrainingData, TileCodes
from evoslide.heads.networks.base import Network
from evoslide.utils.arrays import Ints
from evoslide.utils.metrics import compute_balanced_weights
from evoslide.utils.workers import raise_if_cancelled

LEARNING_RATE = 1e-3
MIN_LOSS_DECREASE = 1e-3  # of the validation loss, for an epoch to count as an improvement
MIN_STEPS_PER_EPOCH = 8  # so that early stopping does not end after a few steps on a small cohort
MAX_SCALER_BAGS = 256
MAX_VALIDATION_BAGS = 64  # that are in memory at once

type TileReader = Callable[[int], TileCodes]


def train_model(network_class: type[Network], data: HeadTrainingData, device: torch.device) -> BagModel:
    """Train a network on `device`, and return it with the parameters of its best epoch.

    The loss on the cases of `data.validation_mask` selects the epoch; if the mask is empty, the training loss does.
    All randomness comes from one NumPy generator, so every device sees the same initial parameters and batches.
    """
    if data.read_tiles is None or data.validation_mask is None:
        raise ValueError("A neural head needs data.read_tiles and data.validation_mask; got None.")
    read_tiles, config, rng = data.read_tiles, data.config, np.random.default_rng(data.seed)
    train_indices = np.flatnonzero(~data.validation_mask)
    validation_indices = np.flatnonzero(data.validation_mask) if data.validation_mask.any() else train_indices

    scaler = Scaler.fit(map(read_tiles, rng.permutation(train_indices)[:MAX_SCALER_BAGS]))
    # The result is unused, but removing its draws would change the model that a seed gives.
    augment_bag(read_tiles(int(train_indices[0])), rng)
    network = network_class.from_generator(len(scaler.mean), data.task.output_count, rng, device)
    model = BagModel(network, scaler, device)
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)

    step_count = max(MIN_STEPS_PER_EPOCH, math.ceil(len(train_indices) / config.batch_size))
    sampling_weights = compute_balanced_weights(data.targets[train_indices])
    best_state: dict[str, Tensor] = {}
    best_loss, best_epoch = math.inf, 0
    remaining_progress = 1.0
    for epoch in range(config.max_epochs):
        for case_indices in rng.choice(train_indices, (step_count, config.batch_size), p=sampling_weights):
            raise_if_cancelled()
            optimiser.zero_grad()
            bags = [augment_bag(read_tiles(index), rng) for index in case_indices]
            model.accumulate_gradients(bags, data.targets[case_indices])
            optimiser.step()

        loss = _compute_validation_loss(model, read_tiles, validation_indices, data.targets[validation_indices])
        if loss < best_loss - MIN_LOSS_DECREASE or not best_state:
            best_state = {key: tensor.clone() for key, tensor in network.state_dict().items()}
            best_loss, best_epoch = loss, epoch

        # The number of epochs is unknown in advance, so each reports a fixed fraction of the remainder.
        progress = remaining_progress / (2 * config.patience)
        data.on_progress(progress)
        remaining_progress -= progress
        if epoch - best_epoch >= config.patience:
            break

    data.on_progress(remaining_progress)
    network.load_state_dict(best_state)
    return model


def augment_bag(bag: TileCodes, rng: np.random.Generator) -> TileCodes:
    """Return a copy of `bag` in which each tile that has views is replaced by a random one of them."""
    if bag.views is None:
        return bag
    tile_count, view_count, _ = bag.views.shape
    codes = bag.codes.copy()
    codes[bag.view_rows] = bag.views[np.arange(tile_count), rng.integers(view_count, size=tile_count)]
    return replace(bag, codes=codes)


def _compute_validation_loss(model: BagModel, read_tiles: TileReader, case_indices: Ints, targets: Ints) -> float:
    """Return the class-balanced cross-entropy of the cases `case_indices`, whose classes are `targets`."""
    chunks = np.array_split(case_indices, 1 + len(case_indices) // MAX_VALIDATION_BAGS)
    logits = np.concatenate([model.compute_logits([read_tiles(index) for index in chunk.tolist()]) for chunk in chunks])
    losses = F.cross_entropy(torch.from_numpy(logits), torch.from_numpy(targets), reduction="none")
    return float(losses.numpy() @ compute_balanced_weights(targets))
