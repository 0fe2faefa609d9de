"""Standardise bags of tile codes, group them by length and pad them into batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from evoslide.heads.devices import transfer_arrays
from evoslide.heads.graphs import compute_normalised_adjacency
from evoslide.heads.inputs import TileCodes
from evoslide.utils.arrays import ArrayDict, Floats, Ints

SCALER_TILES_PER_BAG = 64
MIN_STD = 1e-20  # a feature that varies less is centred and not scaled

# Bags are grouped for speed on one CPU core. Changing these limits changes the rounding of trained weights.
MAX_GROUPED_LENGTH = 1024  # a longer bag is a group by itself
MAX_GROUP_TILES = 8192  # a group that exceeds this takes no more bags
PADDING_ALLOWANCE = 256  # tiles of padding that cost less than another forward pass

# Limits on a padded batch after groups are merged for a GPU. They bound its activations to about 1 GB.
MAX_MERGED_TILES = 2**17
MAX_MERGED_VALUES = 2**21


@dataclass(frozen=True)
class Scaler:
    """The standardisation of tile codes."""

    mean: Floats  # (code size,)
    std: Floats  # (code size,)

    @classmethod
    def fit(cls, bags: Iterable[TileCodes]) -> Self:
        """Estimate the statistics from at most `SCALER_TILES_PER_BAG` evenly spaced tiles of each bag."""
        codes = np.concatenate([bag.codes[:: 1 + len(bag.codes) // SCALER_TILES_PER_BAG] for bag in bags])
        std = codes.std(axis=0)
        return cls(codes.mean(axis=0), np.where(std > MIN_STD, std, np.float32(1)))

    def transform(self, codes: Floats) -> Floats:
        """Standardise `codes` (tiles, code size)."""
        return (codes - self.mean) / self.std


@dataclass(frozen=True)
class Adjacency:
    """A batch's symmetric, block-diagonal adjacency matrix. Its nodes are the flattened (bags, tiles) axes."""

    indices: Tensor  # (2, edges): rows and columns, sorted by row
    weights: Tensor  # (edges,)


@dataclass(frozen=True)
class Batch:
    """Bags that are padded at the end to one length, on one device."""

    codes: Tensor  # (bags, tiles, code size): standardised, and 0 at padding
    mask: Tensor  # (bags, tiles): False at padding
    min_length: int  # of the shortest bag; reading it from `mask` would synchronise with the device
    adjacency: Adjacency | None = None
    targets: Tensor | None = None  # (bags,), in training


def collate_bags(
    bags: Sequence[TileCodes],
    scaler: Scaler,
    device: torch.device,
    with_adjacency: bool = False,
    targets: Ints | None = None,
) -> Batch:
    """Standardise and pad `bags`, and send them to `device` in one transfer with their `targets` (bags,)."""
    lengths = [len(bag.codes) for bag in bags]
    padded_length = max(lengths)
    codes = np.zeros((len(bags), padded_length, len(scaler.mean)), np.float32)
    for index, bag in enumerate(bags):
        codes[index, : lengths[index]] = scaler.transform(bag.codes)

    arrays: ArrayDict = {"codes": codes, "mask": np.arange(padded_length) < np.array(lengths)[:, None]}
    if with_adjacency:
        arrays["edge_indices"], arrays["edge_weights"] = _concatenate_graphs(bags, padded_length)
    if targets is not None:
        arrays["targets"] = targets
    tensors = transfer_arrays(arrays, device)
    adjacency = Adjacency(tensors["edge_indices"], tensors["edge_weights"]) if with_adjacency else None
    return Batch(tensors["codes"], tensors["mask"], min(lengths), adjacency, tensors.get("targets"))


def _concatenate_graphs(bags: Sequence[TileCodes], padded_length: int) -> tuple[Ints, Floats]:
    """Return the edge indices (2, edges) and weights (edges,) of the bags' graphs. Each graph is cached in its bag."""
    indices, weights = [], []
    for bag_index, bag in enumerate(bags):
        if "graph" not in bag.cache:
            adjacency = compute_normalised_adjacency(np.asarray(bag.coords))
            bag.cache["graph"] = np.stack(adjacency.coords, dtype=np.int64), adjacency.data.astype(np.float32)
        bag_indices, bag_weights = bag.cache["graph"]
        indices.append(bag_indices + bag_index * padded_length)
        weights.append(bag_weights)
    return np.concatenate(indices, axis=1), np.concatenate(weights)


def group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Partition the indices of `lengths` into groups that need little padding, in ascending order of length."""
    groups: list[list[int]] = []
    tile_count = 0  # in the last group, without padding
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        length = lengths[index]
        fits_last_group = (
            len(groups) > 0
            and length <= MAX_GROUPED_LENGTH
            and tile_count <= MAX_GROUP_TILES
            and length * len(groups[-1]) <= 2 * tile_count + PADDING_ALLOWANCE
        )
        if not fits_last_group:
            groups.append([])
            tile_count = 0
        groups[-1].append(index)
        tile_count += length
    return groups


def merge_length_groups(
    groups: Sequence[list[int]], lengths: Sequence[int], code_size: int, can_merge: Callable[[int, int], bool]
) -> list[list[int]]:
    """Merge consecutive `groups` of `group_by_length`, since on a GPU padding costs less than kernel launches.

    `can_merge(min_length, max_length)` returns whether the network accepts a merged group with those bag lengths.
    """
    max_tiles = min(MAX_MERGED_TILES, MAX_MERGED_VALUES // code_size)
    merged = list(groups[:1])
    for group in groups[1:]:
        candidate = merged[-1] + group
        min_length, max_length = lengths[candidate[0]], lengths[candidate[-1]]
        if len(candidate) * max_length <= max_tiles and can_merge(min_length, max_length):
            merged[-1] = candidate
        else:
            merged.append(group)
    return merged
