"""An encoder as one torch module: normalisation, backbone and pooling."""

from typing import Any

import torch
from torch import Tensor, nn

from evoslide.encoders.catalogue import EncoderSpec
from evoslide.utils.seeds import compute_digest


class Network(nn.Module):
    """Wraps a timm or transformers `backbone`, frozen and in evaluation mode."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, spec: EncoderSpec) -> None:
        super().__init__()
        self.backbone = backbone
        self.spec = spec
        for name, values in zip(("mean", "std"), spec.statistics, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None])
        self.eval().requires_grad_(False)

    def forward(self, tiles: Tensor) -> Tensor:
        """Map uint8 RGB tiles (tiles, height, width, 3) to features (tiles, features)."""
        images = (tiles.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
        if self.spec.architecture is None:
            return self._run_transformers_model(images)
        if self.spec.pooling.startswith("cls"):
            return self._pool_tokens(self.backbone.forward_features(images), self.backbone.num_prefix_tokens)
        return torch.as_tensor(self.backbone(images))

    def _run_transformers_model(self, images: Tensor) -> Tensor:
        pooling, inputs = self.spec.pooling, {"pixel_values": images}
        if pooling == "unmasked cls":  # ViT-MAE sorts its patches by this noise, which is otherwise random
            patch_indices = torch.arange(self.backbone.embeddings.patch_embeddings.num_patches, device=images.device)
            inputs["noise"] = patch_indices.expand(images.shape[0], -1)
        outputs = self.backbone(**inputs, return_dict=True)
        if pooling == "projection":
            return torch.as_tensor(outputs.image_embeds)
        if pooling == "pooler":
            return torch.as_tensor(outputs.pooler_output)
        hidden_state: Tensor = outputs.last_hidden_state
        if hidden_state.dim() == 4:  # a CNN's feature map
            return hidden_state.mean((2, 3))
        if pooling == "token mean":
            return hidden_state.mean(1)
        return self._pool_tokens(hidden_state, 1 + getattr(self.backbone.config, "num_register_tokens", 0))

    def _pool_tokens(self, tokens: Tensor, prefix_count: int) -> Tensor:
        """Pool (tiles, tokens, channels), of which the first `prefix_count` are class and register tokens."""
        if self.spec.pooling == "cls+mean":
            return torch.cat([tokens[:, 0], tokens[:, prefix_count:].mean(1)], 1)
        return tokens[:, 0]

    def compute_weights_digest(self) -> str:
        """Return a digest of the backbone's floating-point tensors. Bags and models record it."""
        tensors = [tensor for _, tensor in sorted(self.backbone.state_dict().items()) if tensor.is_floating_point()]
        return compute_digest(*(compute_digest(tensor.float().numpy()) for tensor in tensors))[:16]
