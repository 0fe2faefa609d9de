"""Single-branch CLAM for subtyping (Lu et al., 2021)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evoslide.heads.batches import Batch
from evoslide.heads.networks.base import StoredLayers
from evoslide.heads.networks.mil import GatedAttentionMil

HIDDEN_SIZE = 256
INSTANCE_COUNT = 8  # tiles that are taken from each end of a bag's attention ranking
INSTANCE_LOSS_WEIGHT = 0.3 / 0.7  # relative to the bag loss


class Clam(GatedAttentionMil):
    """Gated attention with an auxiliary loss on the tiles that have the highest and the lowest attention."""

    def __init__(self, code_size: int, output_count: int) -> None:
        super().__init__(code_size, output_count, HIDDEN_SIZE)
        self.instance_classifier = nn.Linear(HIDDEN_SIZE, output_count)

    def get_stored_layers(self) -> StoredLayers:
        return super().get_stored_layers() | {"instances": self.instance_classifier}

    def can_merge(self, min_length: int, max_length: int) -> bool:
        # The instance loss is a mean over the batch's instances, and a shorter bag has fewer of them.
        return min_length >= 2 * INSTANCE_COUNT

    def compute_loss(self, batch: Batch) -> Tensor:
        assert batch.targets is not None
        hidden, scores = self.score_tiles(batch)
        logits = self.classify_bags(hidden, scores)
        instance_loss = self._compute_instance_loss(hidden, scores, batch.mask, batch.targets)
        return F.cross_entropy(logits, batch.targets) + instance_loss

    def _compute_instance_loss(self, hidden: Tensor, scores: Tensor, mask: Tensor, targets: Tensor) -> Tensor:
        """Return the weighted smooth top-1 SVM loss of the instance classifier.

        A bag's top tiles are positive examples of its class and negative examples of every other class. Its bottom
        tiles are negative examples of its class.
        """
        count = min(INSTANCE_COUNT, scores.shape[1])
        top_indices = scores.topk(count).indices
        bottom_indices = (-scores).masked_fill(~mask, -math.inf).topk(count).indices
        instance_indices = torch.cat([top_indices, bottom_indices], 1)
        margins = self.instance_classifier(hidden.take_along_dim(instance_indices[..., None], 1))

        # These masks broadcast to the shape of `margins`: (bags, instances, classes).
        positions = torch.arange(2 * count, device=mask.device)[:, None]
        is_top = positions < count
        is_bag_class = torch.arange(margins.shape[2], device=mask.device) == targets[:, None, None]
        is_within_half = positions % count < mask.sum(1)[:, None, None] // 2  # no tile is both top and bottom
        is_included = is_within_half & (is_bag_class | is_top)

        losses = F.softplus(1 - torch.where(is_bag_class & is_top, margins, -margins))
        return INSTANCE_LOSS_WEIGHT * (losses * is_included).sum() / is_included.sum().clamp(min=1)


NETWORK = Clam
