"""OKEN's one-dimensional convolutional network."""

from torch import Tensor, nn
from torch.nn import functional as F

from evoslide.heads.batches import Batch
from evoslide.heads.networks.base import Network, StoredLayers
from evoslide.heads.networks.operations import convolve


class Cnn1d(Network):
    """Four convolutions along the tile sequence, with max pooling after the second, and a global mean."""

    def __init__(self, code_size: int, output_count: int) -> None:
        super().__init__(code_size, output_count)
        self.conv0 = nn.Conv1d(code_size, 32, 3, padding=1)
        self.conv1 = nn.Conv1d(32, 128, 3, padding=1)
        self.conv2 = nn.Conv1d(128, 128, 3, padding=1)
        self.conv3 = nn.Conv1d(128, 64, 3, padding=1)
        self.classifier = nn.Linear(64, output_count)

    def get_stored_layers(self) -> StoredLayers:
        return {
            "conv0": self.conv0,
            "conv1": self.conv1,
            "conv2": self.conv2,
            "conv3": self.conv3,
            "out": self.classifier,
        }

    def forward(self, batch: Batch) -> Tensor:
        values = batch.codes.transpose(1, 2)  # (bags, channels, tiles)
        mask = batch.mask[:, None].float()
        for layer in (self.conv0, self.conv1):
            values = convolve(layer, values).relu() * mask
        values, mask = F.max_pool1d(values, 2, ceil_mode=True), mask[..., ::2]
        for layer in (self.conv2, self.conv3):
            values = convolve(layer, values).relu() * mask
        return self.classifier(values.sum(2) / mask.sum(2))


NETWORK = Cnn1d
