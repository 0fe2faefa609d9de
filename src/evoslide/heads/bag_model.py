"""A network with its input standardisation: the path from bags of tile codes to logits and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from evoslide.heads import devices
from evoslide.heads.batches import Batch, Scaler, collate_bags, group_by_length, merge_length_groups
from evoslide.heads.inputs import TileCodes
from evoslide.heads.networks import get_network_class
from evoslide.heads.networks.base import Network
from evoslide.utils.arrays import ArrayDict, Floats, Ints

# Array names in model files.
MEAN_KEY = "centre"
STD_KEY = "spread"
PARAMETER_PREFIX = "net."


@dataclass(frozen=True)
class BagModel:
    """A `network` on `device`, and the `scaler` of its inputs. Call its methods inside `devices.use_device`."""

    network: Network
    scaler: Scaler
    device: torch.device

    @classmethod
    def from_arrays(cls, head_name: str, arrays: ArrayDict, device: torch.device) -> Self:
        """Load the result of `to_arrays` onto `device` for inference, with frozen parameters."""
        scaler = Scaler(arrays[MEAN_KEY], arrays[STD_KEY])
        parameters = {
            key.removeprefix(PARAMETER_PREFIX): array for key, array in arrays.items() if key not in (MEAN_KEY, STD_KEY)
        }
        network = get_network_class(head_name).from_arrays(len(scaler.mean), parameters, device)
        return cls(network.requires_grad_(False), scaler, device)

    def to_arrays(self) -> ArrayDict:
        """Return the scaler and the parameters under their names in model files."""
        parameters = {PARAMETER_PREFIX + name: array for name, array in self.network.to_arrays().items()}
        return {MEAN_KEY: self.scaler.mean, STD_KEY: self.scaler.std, **parameters}

    def compute_logits(self, bags: Sequence[TileCodes]) -> Floats:
        """Return the logits (bags, outputs) in float64, with one transfer from the device."""
        groups = self._group_bags(bags)
        with torch.no_grad():
            group_logits = [self.network(self._collate([bags[index] for index in group])) for group in groups]
        grouped_logits = torch.cat(group_logits).cpu().numpy()
        logits = np.empty(grouped_logits.shape)
        logits[np.concatenate(groups)] = grouped_logits
        return logits

    def compute_attribution(self, bag: TileCodes, contrast: Floats) -> Floats:
        """Return each tile's gradient times input (tiles,) for the logits weighted by `contrast` (outputs,).

        The values are multiplied by the tile count, so their mean is the first-order effect of the whole bag.
        """
        batch = self._collate([bag])
        codes = batch.codes.detach().requires_grad_()
        output_weights = torch.tensor(contrast, dtype=torch.float32, device=self.device)
        with torch.enable_grad():
            logits = self.network(replace(batch, codes=codes))[0]
            [gradient] = torch.autograd.grad(logits @ output_weights, codes)
        return (gradient * batch.codes).sum(2)[0].cpu().numpy() * len(bag.codes)

    def accumulate_gradients(self, bags: Sequence[TileCodes], targets: Ints) -> None:
        """Add the gradient of the mean loss over `bags` to the parameters, without waiting for the device."""
        for group in self._group_bags(bags):
            loss = self.network.compute_loss(self._collate([bags[index] for index in group], targets[group]))
            (loss * len(group) / len(bags)).backward()

    def _group_bags(self, bags: Sequence[TileCodes]) -> list[list[int]]:
        """Partition the indices of `bags` into the batches of one forward pass each."""
        lengths = [len(bag.codes) for bag in bags]
        groups = group_by_length(lengths)
        if devices.is_cpu(self.device):
            return groups
        return merge_length_groups(groups, lengths, len(self.scaler.mean), self.network.can_merge)

    def _collate(self, bags: Sequence[TileCodes], targets: Ints | None = None) -> Batch:
        return collate_bags(bags, self.scaler, self.device, self.network.needs_adjacency, targets)
