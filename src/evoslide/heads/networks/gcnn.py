"""OKEN's graph convolutional network."""

from torch import Tensor, nn

from evoslide.heads.batches import Batch
from evoslide.heads.networks.base import Network, StoredLayers
from evoslide.heads.networks.operations import aggregate_neighbours


class GraphCnn(Network):
    """Two graph convolutions over the nearest-neighbour graph of the tiles, and a global mean."""

    needs_adjacency = True

    def __init__(self, code_size: int, output_count: int) -> None:
        super().__init__(code_size, output_count)
        self.graph_conv0 = nn.Linear(code_size, 8)
        self.graph_conv1 = nn.Linear(8, 4)
        self.classifier = nn.Linear(4, output_count)

    def get_stored_layers(self) -> StoredLayers:
        return {"graph0": self.graph_conv0, "graph1": self.graph_conv1, "out": self.classifier}

    def forward(self, batch: Batch) -> Tensor:
        assert batch.adjacency is not None
        values = batch.codes.flatten(0, 1)  # (nodes, size)
        for layer in (self.graph_conv0, self.graph_conv1):
            # The bias is added after the aggregation, whose weights do not sum to 1.
            values = (aggregate_neighbours(batch.adjacency, values @ layer.weight.T) + layer.bias).relu()
        mask = batch.mask[..., None]
        values = values.view(*batch.mask.shape, -1) * mask
        return self.classifier(values.sum(1) / mask.sum(1))


NETWORK = GraphCnn
