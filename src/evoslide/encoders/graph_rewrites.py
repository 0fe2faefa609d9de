"""Rewrites of timm models that compute the same features with fewer operations."""

from typing import Any

import torch
from timm.models.densenet import DenseBlock, DenseTransition
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn


class _IncrementalDenseBlock(nn.ModuleDict):
    """A dense block that concatenates two tensors for each layer, where timm's concatenates up to 24."""

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.values():
            features = torch.cat([features, layer([features])], 1)
        return features


def apply_rewrites(backbone: Any, pooling: str) -> None:
    """Rewrite `backbone` in place. Its tensors keep their names, so the digest of the weights is unchanged."""
    for name, module in list(backbone.named_modules()):
        if type(module) is DenseBlock:
            backbone.set_submodule(name, _IncrementalDenseBlock(dict(module.items())))
        elif type(module) is DenseTransition and type(module.pool) is nn.AvgPool2d:
            _move_convolution_last(module)
    if pooling == "cls" and type(backbone) is VisionTransformer and type(backbone.blocks[-1]) is Block:
        _skip_patch_tokens(backbone.blocks[-1])


def _move_convolution_last(transition: Any) -> None:
    """Pool before the 1x1 convolution: the two commute, and pooling leaves a quarter of the pixels."""
    convolution = transition.conv
    del transition.conv
    transition.conv = convolution


def _skip_patch_tokens(last_block: Any) -> None:
    """After the last attention, compute only the class token. Its updates are broadcast to the unused tokens."""
    last_block.attn.proj.register_forward_pre_hook(_select_class_token)
    last_block.norm2.register_forward_pre_hook(_select_class_token)


def _select_class_token(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][:, :1]
