"""Operations that have one implementation for the CPU and another for a GPU.

PyTorch's CUDA kernels for these operations give gradients that differ between runs, or synchronise with the host.
The switches that control them are process-wide, and would also affect an encoder in another thread. So the GPU
implementations are built from operations that are deterministic under the default settings.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evoslide.heads import devices
from evoslide.heads.batches import Adjacency


def convolve(layer: nn.Conv1d | nn.Conv2d, values: Tensor) -> Tensor:
    """Apply `layer`, which must have stride 1 and preserve the spatial shape, to `values` (bags, channels, ...)."""
    if not devices.is_cpu(values.device):
        return _convolve_by_matmul(layer, values)
    if isinstance(layer, nn.Conv2d):  # the CPU kernels are faster with channels last
        return F.conv2d(
            values, layer.weight.contiguous(memory_format=torch.channels_last), layer.bias, 1, layer.padding
        )
    return layer(values)


def _convolve_by_matmul(layer: nn.Conv1d | nn.Conv2d, values: Tensor) -> Tensor:
    """Convolve as a matrix product over patches. cuDNN would round to TF32, and plan again for each bag length."""
    patches = F.pad(values, [size // 2 for size in reversed(layer.kernel_size) for _side in range(2)])
    for axis, size in enumerate(layer.kernel_size, start=2):
        patches = patches.unfold(axis, size, 1)
    channel_axis = values.ndim - 1
    patches = patches.movedim(1, channel_axis).flatten(channel_axis)  # (bags, ..., channels * kernel elements)
    return F.linear(patches, layer.weight.flatten(1), layer.bias).movedim(channel_axis, 1)


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor | None) -> Tensor:
    """Compute scaled dot-product attention over tensors of shape (bags, heads, tokens, head size).

    `key_mask` (bags, 1, 1, keys) is False at padding.
    """
    # Only the backward pass of the fused GPU kernel is nondeterministic.
    if devices.is_cpu(queries.device) or not queries.requires_grad:
        return F.scaled_dot_product_attention(queries, keys, values, key_mask)
    scores = (queries / math.sqrt(queries.shape[-1])) @ keys.mT
    if key_mask is not None:
        scores = scores.masked_fill(~key_mask, -math.inf)
    return scores.softmax(-1) @ values


def pool_tokens(tokens: Tensor, output_length: int) -> Tensor:
    """Average neighbouring `tokens` (bags, length, size) down to (bags, output_length, size)."""
    channels_first = tokens.transpose(1, 2)
    if not devices.is_cpu(tokens.device):
        # CUDA's channels-last kernel needs shared memory in proportion to the length, and fails on long bags.
        channels_first = channels_first.contiguous()
    return F.adaptive_avg_pool1d(channels_first, output_length).transpose(1, 2)


def aggregate_neighbours(adjacency: Adjacency, values: Tensor) -> Tensor:
    """Multiply the matrix `adjacency` by `values` (nodes, size)."""
    node_count = len(values)
    if devices.is_cpu(values.device):
        shape = (node_count, node_count)
        matrix = torch.sparse_coo_tensor(adjacency.indices, adjacency.weights, shape, check_invariants=False)
        return torch.sparse.mm(matrix, values)
    rows, columns = adjacency.indices
    row_offsets = torch.searchsorted(rows, torch.arange(node_count + 1, device=values.device))
    return _SymmetricSparseProduct.apply(values, row_offsets, columns, adjacency.weights)


class _SymmetricSparseProduct(torch.autograd.Function):
    """The product with a symmetric CSR matrix. Its gradient is the same product, so it needs no atomic additions."""

    @staticmethod
    def forward(context: Any, values: Tensor, row_offsets: Tensor, columns: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(row_offsets, columns, weights)
        return _multiply_csr(values, row_offsets, columns, weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _multiply_csr(gradient, *context.saved_tensors), None, None, None


def _multiply_csr(values: Tensor, row_offsets: Tensor, columns: Tensor, weights: Tensor) -> Tensor:
    terms = values.index_select(0, columns) * weights[:, None]
    # `unsafe` skips a validation of the offsets that would synchronise with the host.
    return torch.segment_reduce(terms, "sum", offsets=row_offsets, unsafe=True, initial=0)
