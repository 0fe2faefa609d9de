"""OKEN's two-dimensional convolutional network."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evoslide.heads import devices
from evoslide.heads.batches import Batch
from evoslide.heads.networks.base import Network, StoredLayers
from evoslide.heads.networks.operations import convolve
from evoslide.utils import limits

CPU_CHUNK_VALUES = 24_576  # of a bag that are convolved at once, so that the activations fit in the cache
# Chunk lengths and the overlap are even, so that chunks align with the pooling windows.
MIN_CHUNK_LENGTH = 32
CHUNK_OVERLAP = 4  # tiles on each side of a chunk that cover the receptive field


class Cnn2d(Network):
    """Two convolutions over the bag as a (tiles, code size) image, with max pooling between, and a global mean."""

    def __init__(self, code_size: int, output_count: int) -> None:
        super().__init__(code_size, output_count)
        self.conv0 = nn.Conv2d(1, 32, 3, padding=1)
        self.conv1 = nn.Conv2d(32, 64, 3, padding=1)
        self.classifier = nn.Linear(64, output_count)

    def get_stored_layers(self) -> StoredLayers:
        return {"conv0": self.conv0, "conv1": self.conv1, "out": self.classifier}

    def forward(self, batch: Batch) -> Tensor:
        _, length, code_size = batch.codes.shape
        limits.require_within(
            "A bag", length * code_size, limits.MAX_CNN2D_VALUES, "values for cnn2d", "Use a code, or another head."
        )
        is_cpu = devices.is_cpu(batch.codes.device)
        chunk_length = max(MIN_CHUNK_LENGTH, CPU_CHUNK_VALUES // code_size) if is_cpu else length
        chunk_length += chunk_length % 2
        chunk_sums = [self._sum_chunk(batch, start, chunk_length) for start in range(0, length, chunk_length)]
        pooled_lengths = batch.mask[:, ::2].sum(1, keepdim=True)
        return self.classifier(torch.stack(chunk_sums).sum(0) / pooled_lengths)

    def _sum_chunk(self, batch: Batch, start: int, chunk_length: int) -> Tensor:
        """Return the last activations (bags, channels), summed over `chunk_length` tiles from index `start`."""
        window = slice(max(0, start - CHUNK_OVERLAP), min(start + chunk_length + CHUNK_OVERLAP, batch.mask.shape[1]))
        values = batch.codes[:, window, :, None].permute(0, 3, 1, 2)  # (bags, 1, tiles, code size), channels last
        mask = batch.mask[:, None, window, None]
        has_padding = batch.min_length < window.stop

        values = convolve(self.conv0, values)
        if has_padding:
            values.mul_(mask)
        values = F.max_pool2d(values, 2, ceil_mode=True).relu_()  # the two commute, and pooling leaves fewer values
        values = convolve(self.conv1, values)
        if has_padding:
            values.mul_(mask[:, :, ::2])
        row_means = values.relu_().mean(3)  # (bags, channels, pooled tiles)

        first_row = (start - window.start) // 2
        return row_means[..., first_row : first_row + chunk_length // 2].sum(2)


NETWORK = Cnn2d
