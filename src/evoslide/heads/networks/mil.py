"""Multiple instance learning with gated attention (Ilse et al., 2018)."""

import math

from torch import Tensor, nn

from evoslide.heads.batches import Batch
from evoslide.heads.networks.base import Network, StoredLayers


class GatedAttentionMil(Network):
    """A linear classifier on the attention-weighted mean of the tiles' hidden vectors."""

    def __init__(self, code_size: int, output_count: int, hidden_size: int = 128) -> None:
        super().__init__(code_size, output_count)
        self.embedding = nn.Linear(code_size, hidden_size)
        self.attention_content = nn.Linear(hidden_size, hidden_size // 2)
        self.attention_gate = nn.Linear(hidden_size, hidden_size // 2)
        self.attention_score = nn.Linear(hidden_size // 2, 1)
        self.classifier = nn.Linear(hidden_size, output_count)

    def get_stored_layers(self) -> StoredLayers:
        return {
            "hidden": self.embedding,
            "content": self.attention_content,
            "gate": self.attention_gate,
            "score": self.attention_score,
            "out": self.classifier,
        }

    def forward(self, batch: Batch) -> Tensor:
        return self.classify_bags(*self.score_tiles(batch))

    def score_tiles(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the hidden vectors (bags, tiles, hidden size) and attention scores (bags, tiles), -inf at padding."""
        hidden = self.embedding(batch.codes).relu()
        gated = self.attention_content(hidden).tanh() * self.attention_gate(hidden).sigmoid()
        scores = self.attention_score(gated)[..., 0]
        return hidden, scores.masked_fill(~batch.mask, -math.inf)

    def classify_bags(self, hidden: Tensor, scores: Tensor) -> Tensor:
        """Pool the results of `score_tiles`, and return the logits (bags, outputs)."""
        pooled = scores.softmax(1)[:, None] @ hidden
        return self.classifier(pooled[:, 0])


NETWORK = GatedAttentionMil
