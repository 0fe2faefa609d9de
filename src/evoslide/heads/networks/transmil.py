"""OKEN's transformer over tiles."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evoslide.heads.batches import Batch
from evoslide.heads.networks.base import Network, StoredLayers
from evoslide.heads.networks.operations import compute_attention, pool_tokens

HIDDEN_SIZE = 64
ATTENTION_HEAD_COUNT = 4
MAX_KEYS = 1024  # in a longer bag, the keys are means of neighbouring tiles, so the cost is linear in its length
POSITION_SCALE = 0.1


class TransformerBlock(nn.Module):
    """A pre-norm transformer block. With `class_token_only`, it computes the output of the first token alone."""

    def __init__(self, class_token_only: bool) -> None:
        super().__init__()
        self.class_token_only = class_token_only
        self.attention_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.query = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.key_value = nn.Linear(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        self.attention_output = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.mlp_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.mlp_input = nn.Linear(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        self.mlp_output = nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE)

    def get_stored_layers(self, block_index: int) -> StoredLayers:
        """Return the layers by their names in model files, in the order of initialisation."""
        return {
            f"norm{block_index}": self.attention_norm,
            f"query{block_index}": self.query,
            f"pair{block_index}": self.key_value,
            f"merge{block_index}": self.attention_output,
            f"between{block_index}": self.mlp_norm,
            f"widen{block_index}": self.mlp_input,
            f"narrow{block_index}": self.mlp_output,
        }

    def forward(self, tokens: Tensor, key_mask: Tensor | None) -> Tensor:
        """Transform `tokens` (bags, 1 + tiles, hidden size). `key_mask` (bags, 1, 1, 1 + tiles) is False at padding."""
        normalised = self.attention_norm(tokens)
        tile_count = tokens.shape[1] - 1
        context = pool_tokens(normalised, MAX_KEYS) if tile_count > MAX_KEYS else normalised
        if self.class_token_only:
            tokens, normalised = tokens[:, :1], normalised[:, :1]

        queries = self.query(normalised)
        keys, values = self.key_value(context).chunk(2, dim=-1)
        attended = compute_attention(_split_heads(queries), _split_heads(keys), _split_heads(values), key_mask)
        tokens = tokens + self.attention_output(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp_output(F.gelu(self.mlp_input(self.mlp_norm(tokens))))


class TransMil(Network):
    """Two transformer blocks over the tiles and a class token, with a sinusoidal encoding of the tile index."""

    def __init__(self, code_size: int, output_count: int) -> None:
        super().__init__(code_size, output_count)
        self.embedding = nn.Linear(code_size, HIDDEN_SIZE)
        self.class_token = nn.Parameter(torch.empty(1, 1, HIDDEN_SIZE))
        self.block0 = TransformerBlock(class_token_only=False)
        self.block1 = TransformerBlock(class_token_only=True)
        self.output_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.classifier = nn.Linear(HIDDEN_SIZE, output_count)

    def get_stored_layers(self) -> StoredLayers:
        return {
            "hidden": self.embedding,
            "token": self.class_token,
            **self.block0.get_stored_layers(0),
            **self.block1.get_stored_layers(1),
            "last": self.output_norm,
            "out": self.classifier,
        }

    def can_merge(self, min_length: int, max_length: int) -> bool:
        return max_length <= MAX_KEYS

    def forward(self, batch: Batch) -> Tensor:
        bag_count, length = batch.mask.shape
        key_mask = None
        if length <= MAX_KEYS:
            key_mask = F.pad(batch.mask, (1, 0), value=True)[:, None, None]
        elif batch.min_length < length:  # pooled keys would include the padding
            raise ValueError(
                f"A batch of over {MAX_KEYS} tiles must not be padded; got {batch.min_length} to {length}."
            )

        tokens = self.embedding(batch.codes) + POSITION_SCALE * _encode_positions(length, batch.codes.device)
        tokens = torch.cat([self.class_token.expand(bag_count, 1, HIDDEN_SIZE), tokens], 1)
        for block in (self.block0, self.block1):
            tokens = block(tokens, key_mask)
        return self.classifier(self.output_norm(tokens[:, 0]))


def _encode_positions(length: int, device: torch.device) -> Tensor:
    """Return the sinusoidal encoding (length, hidden size) of the indices below `length`."""
    wavelengths = 10_000 ** (torch.arange(0, HIDDEN_SIZE, 2, device=device) / HIDDEN_SIZE)
    angles = torch.arange(length, device=device)[:, None] / wavelengths
    return torch.cat([angles.sin(), angles.cos()], 1)


def _split_heads(tokens: Tensor) -> Tensor:
    """Reshape (bags, tokens, hidden size) to (bags, heads, tokens, head size)."""
    return tokens.unflatten(2, (ATTENTION_HEAD_COUNT, -1)).transpose(1, 2)


NETWORK = TransMil
